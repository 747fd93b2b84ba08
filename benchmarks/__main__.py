"""Runs the suite beside its peers and the floor, and prints the ratios."""

import os
import sys
from functools import partial
from itertools import groupby, product
from statistics import geometric_mean
from typing import Annotated

import typer

# Where these are set, they hold NumPy's BLAS to an older processor's kernels.
for _variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_variable, None)

try:
    import torch
except ImportError:
    sys.exit("the benchmarks need the torch extra: install gemmgen[torch]")

from benchmarks.host import host_rows  # noqa: E402
from benchmarks.layer import layer_steps  # noqa: E402
from benchmarks.measure import NoPeerError, Result, WrongResultError, measure  # noqa: E402
from benchmarks.suite import rows  # noqa: E402
from gemmgen.runtime.cpu import thread_count  # noqa: E402
from gemmgen.targets.chip import host_chip  # noqa: E402

_COLUMNS = "{:<14}{:<22}{:>11}{:>11}{:>11}{:>9}{:>9}  {}"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Families or rows; else all.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Run the CPU's rows, card or not.")] = False,
    every_config: Annotated[bool, typer.Option("--every-config", help="Time each one.")] = False,
) -> None:
    """Speed against the fastest peer and against the floor. Above 1, gemmgen is the faster."""
    device = "cuda" if torch.cuda.is_available() and not cpu else "cpu"
    suite = rows("gpu" if device == "cuda" else "cpu")
    others = {"host": partial(_print_host, device)}
    others |= {"layer": partial(_print_layer)} if device == "cuda" else {}
    for name in set(names or ()) - {*others, *(x for row in suite for x in (row.family, row.name))}:
        sys.exit(f"the suite has no family or row called {name!r} for {device}")
    host = f"{host_chip().name}, {thread_count()} threads"
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else host}; torch {torch.__version__}"
    )
    print(
        _COLUMNS.format(
            "family", "row", "gemmgen us", "peer us", "floor us", "vs peer", "vs floor", "peer"
        )
    )
    chosen = (row for row in suite if not names or {row.family, row.name} & set(names))
    for family, members in groupby(chosen, key=lambda row: row.family):
        results = []
        for row in members:
            try:
                results.append(measure(row, device, every_config))
            except WrongResultError as error:
                sys.exit(str(error))
            except NoPeerError as error:
                print(error, file=sys.stderr)
            else:
                _print_row(results[-1], every_config)
        if results:
            _print_family(family, results)
    for name in (x for x in others if not names or x in names):
        others[name]()


def _print_host(device: str) -> None:
    for row, seconds in host_rows(device):
        for name in ("gemm", "plan"):
            times = (f"{seconds[x] * 1e6:.1f}" for x in (name, "peer"))
            ratio, peer = (
                seconds["peer"] / seconds[name],
                "torch.bmm" if device == "cuda" else "numpy",
            )
            print(_COLUMNS.format("host", f"{row}, {name}", *times, "", f"{ratio:.2f}", "", peer))


def _print_layer() -> None:
    steps = list(layer_steps().items())
    for (row, ours), (peer, theirs) in product(steps[:2], steps[2:]):
        said = f"{peer}; peak MiB {ours.peak_bytes / 2**20:.1f} and {theirs.peak_bytes / 2**20:.1f}"
        for suffix, own, other in zip(("", ", graph"), ours, theirs, strict=False):
            figures = f"{own * 1e6:.1f}", f"{other * 1e6:.1f}", "", f"{other / own:.2f}", ""
            print(_COLUMNS.format("layer", row + suffix, *figures, said))


def _print_row(result: Result, every_config: bool) -> None:
    row, peer = result.row, result.fastest_peer
    others = result.peers[peer], result.floor
    times = (f"{x * 1e6:.1f}" for x in (result.seconds, *others))
    ratios = (f"{x / result.seconds:.2f}" for x in others)
    print(_COLUMNS.format(row.family, row.name, *times, *ratios, peer))
    for name, seconds in (result.asides | (result.configs if every_config else {})).items():
        print(
            _COLUMNS.format(
                "", "", f"{seconds * 1e6:.1f}", "", "", f"{others[0] / seconds:.2f}", "", name
            )
        )


def _print_family(family: str, run: list[Result]) -> None:
    means = {"the fastest peer": [x.peers[x.fastest_peer] / x.seconds for x in run]}
    for peer in run[0].peers:
        if len(run[0].peers) > 1 and all(peer in x.peers for x in run):
            means[peer] = [x.peers[peer] / x.seconds for x in run]
    shown = ", ".join(f"{geometric_mean(ratios):.2f} of {name}" for name, ratios in means.items())
    print(f"{family}: geometric mean of {len(run)} rows: {shown}\n")


if __name__ == "__main__":
    typer.run(main)
