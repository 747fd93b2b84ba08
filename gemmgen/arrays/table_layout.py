"""A table without its addresses."""

from typing import NamedTuple

import numpy as np

from gemmgen.arrays.interned import Interned
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.problem import Alignment, Placement

Sizes = int | Interned | None
"""One size for all problems, the host's sizes, or None for the device's."""


class TableLayout(NamedTuple):
    """What choosing a kernel needs to know of a table. `axes` and `block` are as in a Table."""

    dtype: DType
    problems: int
    shape: tuple[Sizes, ...]
    unit_dimension: int | None
    alignment: Alignment
    placement: Placement
    max_shape: tuple[int, ...] | None
    conjugate: bool
    axes: str | None
    block: tuple[int, ...] = ()

    def sizes(self, dimension: int) -> np.ndarray | None:
        """Each problem's size, if the host knows them."""
        sizes = self.shape[dimension]
        if isinstance(sizes, Interned):
            return sizes.values
        return None if sizes is None else np.broadcast_to(sizes, self.problems)

    def elements(self, dimension: int) -> np.ndarray | None:
        """Each problem's size in elements, with both of a byte counted, if the host knows them."""
        sizes = self.sizes(dimension)
        return (
            sizes * self.block[dimension] if sizes is not None and self.dtype in NIBBLES else sizes
        )

    def outline(self) -> str:
        sizes = ", ".join(str(x) if isinstance(x, int) else "varying" for x in self.shape)
        dtype = "conjugated " * self.conjugate + self.dtype
        blocks = f", for blocks of {tuple(x or None for x in self.block)}," * bool(self.block)
        return (
            f"{self.problems} {dtype} entries{blocks} with shape ({sizes})"
            f" and a unit stride in dimension {self.unit_dimension}"
        )

    def matches(self, other: object) -> bool:
        """Whether only the promises and the alignment differ. Unknown sizes match any."""
        return (
            isinstance(other, TableLayout)
            and (self.dtype, self.problems, self.axes) == (other.dtype, other.problems, other.axes)
            and (self.unit_dimension, self.conjugate) == (other.unit_dimension, other.conjugate)
            and self.block == other.block
            and all(x in (None, y) for x, y in zip(self.shape, other.shape, strict=True))
        )
