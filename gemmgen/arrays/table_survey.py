"""What holds for all of a table's entries: which stride is 1, and how their rows are aligned."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from gemmgen.arrays.array import NOWHERE, Array, alignment_of
from gemmgen.model.problem import LONGEST_MAPPED_STRIDE, WIDEST_ACCESS, Alignment

if TYPE_CHECKING:
    from gemmgen.arrays.table import Column, Table


@dataclass(frozen=True)
class Survey:
    table: Table

    def _where(self, *least_sizes: int) -> np.ndarray:
        """The problems that may be at least this large."""
        chosen = np.ones(self.table.problems, bool)
        for size, least in zip(self.table.shape, least_sizes, strict=True):
            if not isinstance(size, Array):
                chosen &= size >= least
        return chosen

    def _steps(self, dimension: int) -> np.ndarray | None:
        """The strides, in bytes, of the problems in which some element uses this one."""
        stride = self.table.strides[dimension]
        if isinstance(stride, Array):
            return None
        is_used = self._where(*(1 + (x == dimension) for x in range(len(self.table.shape))))
        return np.broadcast_to(stride * self.table.unit, self.table.problems).compress(is_used)

    def unit_dimension(self) -> int | None:
        steps = {x: self._steps(x) for x in reversed(range(len(self.table.shape)))}
        dense = {
            x: y.size
            for x, y in steps.items()
            if y is not None and (y == self.table.dtype.size).all()
        }
        return max(dense, key=lambda dimension: dense[dimension] > 0, default=None)

    def alignment(self, unit_dimension: int | None) -> Alignment:
        size = self.table.dtype.size
        pitches = [self._steps(x) for x in range(len(self.table.shape)) if x != unit_dimension]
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
            start, alignment_of(start, self._common(self.table.shape[unit_dimension], size, size))
        )

    def _assumed_alignment(self) -> int:
        """What only the device knows is as aligned as was promised. A plan hopes for the best."""
        unpromised = WIDEST_ACCESS if self.table.device == NOWHERE else self.table.dtype.size
        return self.table.promised_alignment or unpromised

    def start_alignment(self) -> int:
        assumed = self._assumed_alignment()
        addresses, offset = self.table.addresses, self.table.offset
        if isinstance(addresses, Array) or isinstance(offset, Array):
            return assumed
        return self._common(addresses + offset * self.table.unit, 1, assumed)

    def _common(self, column: Column, scale: int, unknown: int) -> int:
        """The alignment of a column's values in all problems that are not empty."""
        if isinstance(column, Array):
            return unknown
        values = np.broadcast_to(column, self.table.problems)[
            self._where(*[1] * len(self.table.shape))
        ]
        return alignment_of(int(np.gcd.reduce(values)) * scale)
