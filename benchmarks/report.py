"""The benchmark's lines."""

from collections.abc import Iterable
from statistics import geometric_mean, median

from benchmarks import layer
from benchmarks.result import Pair, Result
from benchmarks.scaling import tenfold_growth
from benchmarks.suite import Row

_COLUMNS = "{:<14}{:<24}{:>11}{:>11}{:>11}{:>9}{:>9}{:>7}  {}"
WORST_ROWS = 5
CLIFF = 0.8


def print_heading() -> None:
    times, ratios = ("gemmgen us", "peer us", "floor us"), ("vs peer", "vs floor", "error")
    print(_COLUMNS.format("family", "row", *times, *ratios, "peer"))


def print_row(result: Result, every_config: bool = False) -> None:
    row, peer = result.row, result.fastest_peer
    others = result.peers[peer], result.floor
    times = (f"{x * 1e6:.1f}" for x in (result.seconds, *others))
    shares = result.speed, result.floor / result.seconds, result.error
    ratios = ("" if x is None else f"{x:.2f}" for x in shares)
    remark = f"{peer}: {row.spelled()}" if row.is_everyday else peer
    print(_COLUMNS.format(row.family, row.name, *times, *ratios, remark), flush=True)
    slower = {name: x for name, x in result.peers.items() if row.quantized and name != peer}
    for name, seconds in (
        slower | result.asides | (result.configs if every_config else {})
    ).items():
        _print_pair("", "", seconds, others[0], name)


def print_family(family: str, run: list[Result]) -> None:
    means = {"the fastest peer": [x.speed for x in run]}
    for peer in run[0].peers:
        if len(run[0].peers) > 1 and all(peer in x.peers for x in run):
            means[peer] = [x.peers[peer] / x.seconds for x in run]
    means["the floor"] = [x.floor / x.seconds for x in run]
    shown = ", ".join(f"{geometric_mean(ratios):.2f} of {name}" for name, ratios in means.items())
    print(f"{family}: geometric mean of {len(run)} rows: {shown}\n")


def print_sweep(run: list[Result]) -> None:
    speeds = [x.speed for x in run]
    cliffs = sum(x < CLIFF for x in speeds)
    print(
        f"sweep: {len(run)} rows, geometric mean {geometric_mean(speeds):.2f},"
        f" median {median(speeds):.2f}, {cliffs} under {CLIFF}. The worst:"
    )
    for result in sorted(run, key=lambda x: x.speed)[: max(cliffs, WORST_ROWS)]:
        print_row(result, every_config=True)


def print_scaling(rows: list[Row], device: str) -> None:
    for name, (small, large) in tenfold_growth(rows, device):
        print(
            f"scaling: {name} takes {large.seconds / small.seconds:.1f} times as long with ten"
            f" times the batch, and {large.cold / small.cold:.1f} from cold caches; workspace"
            f" {small.workspace_bytes} and {large.workspace_bytes} bytes"
        )


def print_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    """Each as soon as it is timed."""
    printed = []
    for x in pairs:
        _print_pair(x.family, x.name, x.seconds, x.peer_seconds, x.peer)
        printed.append(x)
    return printed


def print_mean(family: str, pairs: list[Pair]) -> None:
    if speeds := [x.speed for x in pairs]:
        print(f"{family}: geometric mean of {len(speeds)} rows: {geometric_mean(speeds):.2f}\n")


def print_layer_row(timed: layer.Timed) -> None:
    """A line for gemmgen against each other contender, or against itself if it is alone."""
    case, seconds, kept, peak = timed
    for name in list(seconds)[1:] or seconds:
        remark = name
        for what, sizes in (("at the peak", peak), ("kept", kept)):
            shown = [f"{sizes[x] / 2**20:.1f}" for x in ("gemmgen", name) if sizes]
            remark += f"; MiB {what} {' and '.join(shown)}" if sizes else ""
        _print_pair("layer", case.name, seconds["gemmgen"], seconds[name], remark)


def _print_pair(family: str, row: str, own: float, other: float, remark: str) -> None:
    figures = f"{own * 1e6:.1f}", f"{other * 1e6:.1f}", "", f"{other / own:.2f}", "", ""
    print(_COLUMNS.format(family, row, *figures, remark), flush=True)
