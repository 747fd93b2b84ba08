"""The sizes that stand for a Sketch's ranges."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise, product
from math import gcd, prod
from typing import NamedTuple

from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.gpu.geometry import LINE
from gemmgen.targets.heuristics.cells import rounded

# The least sizes have cells of their own, so there may be more than are wanted.
_WANTED_CELLS, _MOST_CELLS = 256, 4096
# Any three ranges are within this, and four of up to 2**18.
_MOST_SCALES = 2**17


class Cell(NamedTuple):
    """The sizes above the cell before, up to its `corner`. The `samples` lie near that, those with
    the most factors of 2 first."""

    corner: dict[str, int]
    samples: list[dict[str, int]]


def cells(ranges: Mapping[str, range], is_whole: bool = False) -> list[Cell]:
    """Cuts the ranges into Cells, the last with the largest sizes. With no range, there is one.

    If it `is_whole`, a lone range is cut as ordinary calls cut it, and sampled at each alignment.
    """
    each = int(_WANTED_CELLS ** (1 / max(len(ranges), 1)))
    axes = [
        list(_along(sizes, _bands(sizes) if is_whole else _powers(sizes, each)))
        for sizes in ranges.values()
    ]
    scales = prod(x[-1].bit_length() - x[0].bit_length() + 1 for x in ranges.values())
    _check_count(ranges, scales, _MOST_SCALES, "span {} combinations of powers of two")
    _check_count(ranges, prod(map(len, axes)), _MOST_CELLS, "need kernels chosen at {} sizes")
    found = []
    for choice in product(*axes):
        picks = [_each_alignment(x) if is_whole else _extremes(x) for x in choice]
        samples = [dict(zip(ranges, x, strict=True)) for x in zip(*picks, strict=True)]
        found.append(Cell({x: y[-1] for x, y in zip(ranges, choice, strict=True)}, samples or [{}]))
    return found


def _check_count(ranges: Mapping[str, range], count: int, most: int, what: str) -> None:
    if count > most:
        raise ArgumentError(
            f"{', '.join(map(str, ranges.values()))} together {what.format(count)},"
            f" and the limit is {most}; narrow the ranges, or give a dimension one size"
        )


def _powers(sizes: range, most: int) -> list[int]:
    """Powers of two within the range, at which about `most` cells end, as tiles do."""
    powers = [1 << x for x in range(sizes[-1].bit_length()) if sizes[0] <= 1 << x < sizes[-1]]
    return powers[:: -(len(powers) // max(most - 1, 1) + 1)]


def _bands(sizes: range) -> Iterator[int]:
    end = rounded(sizes[0])
    while end < sizes[-1]:
        yield end
        end = rounded(end + 1)


def _along(sizes: range, ends: Iterable[int]) -> Iterator[range]:
    # A size of 0 or 1, or with a gate 2, can change which axis has the unit stride.
    bounds = {*ends, sizes[-1], *(x for x in sizes[:2] if x <= 2)}
    stops = sorted({(bound - sizes.start) // sizes.step + 1 for bound in bounds})
    return (sizes[first:stop] for first, stop in pairwise([0, *stops]))


def _extremes(sizes: range) -> list[int]:
    near = sizes[::-1][:WIDEST_ACCESS]
    return [max(near, key=_alignment), near[0], min(near, key=_alignment)]


def _each_alignment(sizes: range) -> list[int]:
    largest = {gcd(x, LINE): x for x in sizes[-LINE:]}
    return [largest[x] for x in sorted(largest, reverse=True)]


def _alignment(size: int) -> int:
    return gcd(size, WIDEST_ACCESS)
