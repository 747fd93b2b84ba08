"""Times candidates on this machine, fits the estimates' costs to them, and writes their file."""

import re
import sys
import time
import zlib
from itertools import groupby
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Option

from benchmarks import regression
from benchmarks.result import Sample, Timings
from gemmgen.targets.chip import chip_named
from gemmgen.targets.costs import FOLDER, Costs, costs_for
from gemmgen.targets.heuristics.choose import Machine, rank


def main(
    timings: Annotated[
        list[Path] | None, Option(help="Read this JSON file, or if there is none, time into it.")
    ] = None,
    output: Annotated[Path | None, Option(help="Else the machine's own in targets/costs.")] = None,
    fit: Annotated[bool, Option(help="Without it, only time.")] = True,
    problems: Annotated[int, Option(min=1, help="The most to time.")] = 240,
    candidates: Annotated[int, Option(min=2, help="The most to time for each problem.")] = 10,
    seconds: Annotated[float, Option(help="Start on no more problems after so long.")] = 240,
    seed: Annotated[int, Option(min=0, help="Of the problems. Use a new one for each file.")] = 0,
    held_out: Annotated[float, Option(min=0, max=0.9, help="The share left unfitted.")] = 0.25,
    cpu: Annotated[bool, Option("--cpu", help="Time the CPU, even if there is a GPU.")] = False,
) -> None:
    """Fit the costs of this machine, or of the one that the timings were made on."""
    files = [_read(x) for x in timings or () if x.exists()]
    missing = [x for x in timings or () if not x.exists()]
    if len(missing) > 1 or (missing and files):
        sys.exit(f"there is no {missing[0]}; to time into it, give it alone")
    files = files or [_time(next(iter(missing), None), cpu, problems, candidates, seconds, seed)]
    if len({(x.target, x.capacity, x.card) for x in files}) > 1:
        sys.exit("the timings were made on different machines")
    if fit:
        machine = Machine(chip_named(files[0].target), files[0].capacity, files[0].card)
        samples = [x for file in files for x in file.samples if _offers_a_choice(x, machine)]
        _fit(samples, machine, held_out, output or FOLDER / file_name(machine.card))


def file_name(card: str) -> str:
    words = [x for x in re.findall(r"\w+", card) if x not in ("NVIDIA", "AMD")]
    return f"{'-'.join(words) or 'cpu'}.toml"


def _offers_a_choice(sample: Sample, machine: Machine) -> bool:
    """A tile may have been dropped since it was timed."""
    return sum(str(x.config) in sample.seconds for x in rank(sample.problem, machine, None)) > 1


def _read(path: Path) -> Timings:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Timings)
    except msgspec.DecodeError as error:
        sys.exit(f"{path} does not hold timings: {error}")


def _time(
    path: Path | None, cpu: bool, problems: int, candidates: int, seconds: float, seed: int
) -> Timings:
    start, samples = time.monotonic(), list[Sample]()
    # Only timing needs PyTorch.
    from benchmarks.samples import timed_samples

    for machine, more in timed_samples(cpu, problems, candidates, seed):
        samples += more
        found = Timings(machine.chip.name, machine.capacity, machine.card, samples)
        if path:
            path.write_bytes(msgspec.json.encode(found))
        spent, count = time.monotonic() - start, sum(len(x.seconds) for x in samples)
        print(f"{spent:4.0f} s: {len(samples)} problems, {count} timings", flush=True)
        if spent > seconds:
            break
    return found


def _fit(samples: list[Sample], machine: Machine, held_out: float, path: Path) -> None:
    parts: dict[str, list[Sample]] = {"fitted": [], "held out": []}
    for x in samples:
        # By name, so that a problem that several files have is on one side.
        parts["held out" if zlib.crc32(x.name.encode()) < held_out * 2**32 else "fitted"].append(x)
    if not parts["fitted"]:
        sys.exit("no problem is left to fit; time more of them")
    start = costs_for(machine.chip, machine.card)
    costs = regression.fit(parts["fitted"], machine, start)
    print(f"{'problems':>14}  costs   mean regret  worst regret  mean error  choice not timed")
    for name, part in parts.items():
        for when, each in (("before", start), ("after", costs)) if part else ():
            figures = "{:11.1%}{:14.1%}{:12.1%}{:18}".format(*regression.score(part, machine, each))
            print(f"{len(part):5} {name:8}  {when:6}  {figures}")
    source = f"{len(parts['fitted'])} problems, timed on {machine.card or machine.chip.name}"
    path.write_text(f"# Fitted by `python -m benchmarks.fit` to {source}.\n{_toml(costs)}")
    print(f"wrote {path}")


def _toml(costs: Costs) -> str:
    tables = groupby(regression.flattened(costs).items(), key=lambda x: x[0][0])
    return "".join(
        f"\n[{table}]\n" * bool(table) + "".join(f"{name} = {x:g}\n" for (_, name), x in entries)
        for table, entries in tables
    )


if __name__ == "__main__":
    typer.run(main)
