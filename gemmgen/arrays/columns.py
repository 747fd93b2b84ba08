"""A table's columns, and what holds for all of its entries: which stride is 1, and how their rows
are aligned."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemmgen.arrays.array import NOWHERE, Array, Device, Library, alignment_of
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import LONGEST_MAPPED_STRIDE, WIDEST_ACCESS, Alignment

Column = int | np.ndarray | Array
"""One value for all problems, int64 values that the host holds, or an array that it never reads."""


def host_column(values: np.ndarray) -> Column:
    return int(values[0]) if values.size and (values == values[0]).all() else values


@dataclass
class Columns:
    """A table's addresses, sizes and strides. `strides` and `offset` count `unit`s of bytes."""

    dtype: DType
    problems: int
    addresses: Column
    offset: Column
    shape: tuple[Column, ...]
    strides: tuple[Column, ...]
    unit: int
    device: Device
    library: Library
    promised_alignment: int | None = None

    def has_elements(self) -> np.ndarray:
        """Whether each entry may have elements. A size that only the device knows may be any."""
        return self._where(*[1] * len(self.shape))

    def _where(self, *least_sizes: int) -> np.ndarray:
        """Whether each entry may be at least this large."""
        chosen = np.ones(self.problems, bool)
        for size, least in zip(self.shape, least_sizes, strict=True):
            if not isinstance(size, Array):
                chosen &= size >= least
        return chosen

    def _steps(self, dimension: int) -> np.ndarray | None:
        """The strides, in bytes, of the problems in which some element uses this one."""
        stride = self.strides[dimension]
        if isinstance(stride, Array):
            return None
        is_used = self._where(*(1 + (x == dimension) for x in range(len(self.shape))))
        return np.broadcast_to(stride * self.unit, self.problems).compress(is_used)

    def unit_dimension(self, among: Sequence[int]) -> int | None:
        steps = {x: self._steps(x) for x in reversed(among)}
        dense = {
            x: y.size for x, y in steps.items() if y is not None and (y == self.dtype.size).all()
        }
        return max(dense, key=lambda dimension: dense[dimension] > 0, default=None)

    def alignment(self, unit_dimension: int | None) -> Alignment:
        size = self.dtype.size
        pitches = [self._steps(x) for x in range(len(self.shape)) if x != unit_dimension]
        # Pitches that differ are no facts, so those that no tensor map holds claim no alignment.
        known = [x for x in pitches if x is not None]
        if unit_dimension is None or any(
            ((x < 0) | (x > LONGEST_MAPPED_STRIDE)).any() for x in known
        ):
            return Alignment(1, 1)
        start = alignment_of(
            self.start_alignment(),
            *(self._assumed_alignment() if x is None else int(np.gcd.reduce(x)) for x in pitches),
        )
        return Alignment(
            start, alignment_of(start, self._common(self.shape[unit_dimension], size, size))
        )

    def _assumed_alignment(self) -> int:
        """The alignment of what only the device knows: as promised. A plan hopes for the best."""
        unpromised = WIDEST_ACCESS if self.device == NOWHERE else self.dtype.size
        return self.promised_alignment or unpromised

    def start_alignment(self) -> int:
        assumed = self._assumed_alignment()
        addresses, offset = self.addresses, self.offset
        if isinstance(addresses, Array) or isinstance(offset, Array):
            return assumed
        return self._common(addresses + offset * self.unit, 1, assumed)

    def _common(self, column: Column, scale: int, unknown: int) -> int:
        """The alignment of a column's values in all problems that are not empty."""
        if isinstance(column, Array):
            return unknown
        values = np.broadcast_to(column, self.problems)[self.has_elements()]
        return alignment_of(int(np.gcd.reduce(values)) * scale)
