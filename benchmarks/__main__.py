"""Runs the suite beside its peers and the floor, and prints the ratios."""

import os
import sys
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated

import msgspec
import typer

# Where these are set, they hold NumPy's BLAS to an older processor's kernels.
for _variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_variable, None)

try:
    import torch
except ImportError:
    sys.exit("the benchmarks need the torch extra: install gemmgen[torch]")

from benchmarks import contractions, layer, report  # noqa: E402
from benchmarks.everyday_sweep import everyday_draws  # noqa: E402
from benchmarks.host import host_rows  # noqa: E402
from benchmarks.measure import Method, NoPeerError, WrongResultError, compile_ahead, measure  # noqa: E402
from benchmarks.result import Pair, Result, Run  # noqa: E402
from benchmarks.suite import Row, everyday_rows, rows  # noqa: E402
from benchmarks.sweep import random_rows  # noqa: E402
from benchmarks.timing import ROUNDS  # noqa: E402
from gemmgen import Error  # noqa: E402
from gemmgen.runtime.cpu_threads import thread_count  # noqa: E402
from gemmgen.targets.chip import host_chip  # noqa: E402

_SWEEPS = {"sweep": random_rows, "everyday-sweep": everyday_draws}


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Else all but sweeps and jax.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Run the CPU's rows, card or not.")] = False,
    every_config: Annotated[bool, typer.Option("--every-config", help="Time each one.")] = False,
    triton: Annotated[bool, typer.Option(help="Tune a Triton peer for each row.")] = True,
    batch_invariant: Annotated[bool, typer.Option(help="Time each row so, too.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="Of three calls each.")] = ROUNDS,
    seed: Annotated[int, typer.Option(help="Of the sweeps' shapes.")] = 0,
    save: Annotated[Path | None, typer.Option(help="Write the rows' results as JSON.")] = None,
) -> None:
    """Time families or rows against their peers and the floor. Above 1, gemmgen is the faster."""
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    kind, asked = "gpu" if device == "cuda" else "cpu", set(names or ())
    suite = rows(kind)
    listed = [*suite, *everyday_rows(kind)]
    if any(x.startswith("draw-") for x in asked):
        listed += [x for x in everyday_draws(device, seed) if x.name in asked]
    cases = layer.CASES if device == "cuda" else ()
    contracted = contractions.families()
    known = {x for row in listed for x in (row.family, row.name)}.union(*(x.names for x in cases))
    known |= {*contracted, *(x.name for each in contracted.values() for x in each)}
    for name in asked - {*_SWEEPS, "host", "scaling", "jax", *known}:
        sys.exit(f"the suite has no family or row called {name!r} for {device}")
    host = f"{host_chip().name}, {thread_count()} threads"
    machine = (
        f"{torch.cuda.get_device_name() if device == 'cuda' else host}; torch {torch.__version__}"
    )
    print(machine)
    report.print_heading()
    method = Method(device, every_config, triton, rounds, batch_invariant)
    chosen = [x for x in listed if not asked or {x.family, x.name} & asked]
    sweeps = {name: draw(device, seed) for name, draw in _SWEEPS.items() if name in asked}
    compile_ahead([row for each in (chosen, *sweeps.values()) for row in each], device)
    failures: list[str] = []
    run = Run(machine, device, _run(chosen, method, failures))
    for name, drawn in sweeps.items():
        run.sweeps[name] = _run(sorted(drawn, key=lambda row: row.family), method, failures)
        report.print_sweep(run.sweeps[name])
    _run_layers([x for x in cases if not asked or x.names & asked], method, failures)
    for family, each in contracted.items():
        wanted = [x for x in each if not asked or {family, x.name} & asked]
        pairs = report.print_pairs(_contractions(family, wanted, method, failures))
        report.print_mean(family, pairs)
        run.pairs += pairs
    if "host" in asked or not asked:
        run.pairs += report.print_pairs(Pair("host", *x) for x in host_rows(device))
    if "scaling" in asked or not asked:
        report.print_scaling([x for x in suite if "-" not in x.family], device)
    if "jax" in asked:
        # No other row needs JAX, which takes most of a card's memory for itself.
        from benchmarks.jax_rows import jax_rows

        run.pairs += report.print_pairs(jax_rows([x for x in suite if x.family == "experts"]))
    if save:
        save.write_bytes(msgspec.json.encode(run))
    if failures:
        sys.exit("\n".join(failures))


def _run(chosen: list[Row], method: Method, failures: list[str]) -> list[Result]:
    """A row that fails goes to the `failures`, so that a sweep shows them all."""
    every = []
    for family, members in groupby(chosen, key=lambda row: row.family):
        results = []
        for row in members:
            try:
                results.append(measure(row, method))
            except (WrongResultError, Error) as error:
                failures.append(f"{row.name}: {error}" + f": {row.spelled()}" * row.is_everyday)
                print(failures[-1], file=sys.stderr)
            except NoPeerError as error:
                print(error, file=sys.stderr)
            else:
                report.print_row(results[-1], method.every_config)
        if results:
            report.print_family(family, results)
        every += results
    return every


def _run_layers(cases: list[layer.Case], method: Method, failures: list[str]) -> None:
    layer.compile_ahead(cases, method.device)
    for case in cases:
        try:
            report.print_layer_row(layer.timed(case, method.device, method.rounds))
        except (WrongResultError, Error) as error:
            failures.append(f"{case.name}: {error}")
            print(failures[-1], file=sys.stderr)


def _contractions(
    family: str, cases: list[contractions.Case], method: Method, failures: list[str]
) -> Iterator[Pair]:
    contractions.compile_ahead(cases, method.device)
    for case in cases:
        try:
            seconds = contractions.timed(case, method.device, method.rounds)
            yield Pair.against_the_fastest(family, case.name, seconds)
        except (WrongResultError, Error) as error:
            failures.append(f"{case.name}: {error}")
            print(failures[-1], file=sys.stderr)


if __name__ == "__main__":
    typer.run(main)
