"""Writes a saved run's figures into a page's tables."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median

import msgspec
import typer

from benchmarks.report import CLIFF, WORST_ROWS
from benchmarks.result import Pair, Result, Run

_HEADINGS = "Row", "gemmgen", "Peer", "Speed", "Of floor", "Fastest peer"
_ALIGNMENTS = "---", "--:", "--:", "--:", "--:", "---"
_MARKED_TABLE = re.compile(r"^(<!-- (\w+): ([\w -]+) -->\n)(?:\|.*\n)*", re.MULTILINE)
_WITH_NO_MEAN = "host", "jax"

Line = tuple[str, ...]


def rewritten(page: str, run: Run) -> str:
    """A table follows a comment such as `<!-- cuda: tiny tiny-last -->`, which names a device and
    some families. It is left as it is unless the run has them all."""

    def table(found: re.Match[str]) -> str:
        families = [_lines(run, x) for x in found[3].split()]
        if found[2] != run.device or not all(families):
            return found[0]
        return found[1] + _table([x for lines in families for x in lines])

    return _MARKED_TABLE.sub(table, page)


def _lines(run: Run, family: str) -> list[Line]:
    if swept := run.sweeps.get(family):
        return _of_a_sweep(swept)
    results = [x for x in run.results if x.row.family == family]
    pairs = [x for x in run.pairs if x.family == family]
    lines = [*(_of_a_result(x, x.row.name) for x in results), *map(_of_a_pair, pairs)]
    if lines and family not in _WITH_NO_MEAN:
        speeds = [x.speed for x in results] + [x.speed for x in pairs]
        share = geometric_mean(x.floor / x.seconds for x in results) if results else 0
        lines.append(_summary(f"**{family}**, geometric mean", geometric_mean(speeds), share))
    return lines


def _of_a_sweep(results: Sequence[Result]) -> list[Line]:
    speeds, worst = [x.speed for x in results], sorted(results, key=lambda x: x.speed)[:WORST_ROWS]
    cliffs = sum(x < CLIFF for x in speeds)
    return [
        _summary(f"The geometric mean of {len(speeds)}", geometric_mean(speeds)),
        _summary(f"The median; {cliffs} under {CLIFF}", median(speeds)),
        *(
            _of_a_result(x, f"`{x.row.spelled()}`" if x.row.is_everyday else x.row.name)
            for x in worst
        ),
    ]


def _of_a_result(result: Result, name: str) -> Line:
    peer = result.fastest_peer
    line = _of_a_pair(Pair("", name, result.seconds, result.peers[peer], peer))
    return *line[:4], f"{result.floor / result.seconds:.2f}", peer


def _of_a_pair(pair: Pair) -> Line:
    own, other = (f"{x * 1e6:.1f}" for x in (pair.seconds, pair.peer_seconds))
    return pair.name, own, other, f"{pair.speed:.2f}", "", pair.peer


def _summary(name: str, speed: float, share: float = 0) -> Line:
    return name, "", "", f"**{speed:.2f}**", f"**{share:.2f}**" if share else "", ""


def _table(lines: Sequence[Line]) -> str:
    """With no column that says the same of every row."""
    kept = [i for i in range(len(_HEADINGS)) if i < 4 or len({x[i] for x in lines} - {""}) > 1]
    head, *body = ("| " + " | ".join(x[i] for i in kept) + " |\n" for x in (_HEADINGS, *lines))
    return "".join([head, "|" + "|".join(_ALIGNMENTS[i] for i in kept) + "|\n", *body])


def main(saved: Path, page: Path) -> None:
    """Write what `python -m benchmarks --save` wrote into the page's marked tables."""
    run = msgspec.json.decode(saved.read_bytes(), type=Run)
    page.write_text(rewritten(page.read_text(encoding="utf-8"), run), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
