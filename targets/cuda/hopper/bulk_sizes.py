"""The bulk storer's images, and the outputs for which it beats the row storer."""

from collections import Counter
from typing import NamedTuple

from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS, Problem

_MOST_BYTES_IN_A_ROW = 512
"""Of all outputs. Eight such rows for each warp leave room for the stages of any tile."""
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 8, 8
_BANKS, _BANK_BYTES = 32, 4
_MOST_CONFLICTS = 3


class Images(NamedTuple):
    """The shape of what a warp's buffer holds of each output."""

    rows: int
    width: int

    def bytes(self, dtype: DType) -> int:
        return self.rows * (self.least_pitch(dtype) + WIDEST_ACCESS)

    def least_pitch(self, dtype: DType) -> int:
        """Of rows that do not adjoin. The spare unit puts them in different banks."""
        return (-(-self.width * dtype.size // WIDEST_ACCESS) + 1) * WIDEST_ACCESS


def images(columns: int, result_bytes: int) -> Images:
    """For a tile of so many columns."""
    widths = range(_COLUMNS_AT_ONCE, _MOST_BYTES_IN_A_ROW // result_bytes + 1, _COLUMNS_AT_ONCE)
    width = max((x for x in widths if columns % x == 0), default=_COLUMNS_AT_ONCE)
    is_short = 2 * width * result_bytes <= _MOST_BYTES_IN_A_ROW
    return Images(_ROWS_AT_ONCE * (2 if is_short else 1), width)


def repays_bulk_copies(problem: Problem, columns: int) -> bool:
    """An image's rows must adjoin, so that one copy takes them all."""
    spec, n = problem.spec, problem.n
    return (
        spec.across == "n"
        and spec.mode != "grouped"
        and all(
            x.unit_axis == "n" and problem.strides(x.name)["m"] == n * x.dtype.size
            for x in spec.outputs
        )
        and n <= images(columns, sum(x.dtype.size for x in spec.outputs)).width
        and all(_conflicts(n, x.dtype.size) <= _MOST_CONFLICTS for x in spec.outputs)
    )


def _conflicts(pitch: int, size: int) -> int:
    """When each lane writes the first of its pair of results."""
    words = {
        (row * pitch + column) * size // _BANK_BYTES
        for row in range(_ROWS_AT_ONCE)
        for column in range(0, _COLUMNS_AT_ONCE, 2)
    }
    return max(Counter(x % _BANKS for x in words).values())
