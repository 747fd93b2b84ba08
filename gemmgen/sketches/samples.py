"""The sizes that stand for a Sketch's ranges."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import WIDEST_ACCESS

# The least sizes have cells of their own, so there may be more than are wanted.
_WANTED_CELLS, _MOST_CELLS = 256, 4096
# Any three ranges are within this, and four of up to 2**18.
_MOST_SCALES = 2**17


class Cell(NamedTuple):
    """The sizes above the cell before, up to its `corner`. Near that lie the `aligned` ones, with
    the most factors of 2, and the `odd` ones, with the fewest."""

    corner: dict[str, int]
    aligned: dict[str, int]
    odd: dict[str, int]


def cells(ranges: Mapping[str, range]) -> list[Cell]:
    """The last one has the largest sizes. With no range, there is one."""
    each = int(_WANTED_CELLS ** (1 / max(len(ranges), 1)))
    axes = [list(_along(sizes, each)) for sizes in ranges.values()]
    scales = prod(x[-1].bit_length() - x[0].bit_length() + 1 for x in ranges.values())
    _check_count(ranges, scales, _MOST_SCALES, "span {} combinations of powers of two")
    _check_count(ranges, prod(map(len, axes)), _MOST_CELLS, "need kernels chosen at {} sizes")
    return [
        Cell(*({x: sizes[i] for x, sizes in zip(ranges, choice, strict=True)} for i in range(3)))
        for choice in product(*axes)
    ]


def _check_count(ranges: Mapping[str, range], count: int, most: int, what: str) -> None:
    if count > most:
        raise ArgumentError(
            f"{', '.join(map(str, ranges.values()))} together {what.format(count)},"
            f" and the limit is {most}; narrow the ranges, or give a dimension one size"
        )


def _along(sizes: range, most: int) -> Iterator[tuple[int, int, int]]:
    """Cells end at powers of two, as tiles do."""
    powers = [1 << x for x in range(sizes[-1].bit_length()) if sizes[0] <= 1 << x < sizes[-1]]
    thinned = powers[:: -(len(powers) // max(most - 1, 1) + 1)]
    # A size of 0 or 1, or with a gate 2, can change which axis has the unit stride.
    bounds = {*thinned, sizes[-1], *(x for x in sizes[:2] if x <= 2)}
    first = 0
    for stop in sorted({(bound - sizes.start) // sizes.step + 1 for bound in bounds}):
        near = sizes[first:stop][::-1][:WIDEST_ACCESS]
        yield near[0], max(near, key=_alignment), min(near, key=_alignment)
        first = stop


def _alignment(size: int) -> int:
    return gcd(size, WIDEST_ACCESS)
