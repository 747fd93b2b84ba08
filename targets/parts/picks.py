"""Where the rows of a picked axis lie."""

from dataclasses import dataclass, replace
from typing import Protocol

from gemmgen.dialects import types
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType


class RowIndex(Protocol):
    def spacings(self) -> tuple[Int | int, Int]:
        """A stride and a gap. Each row's offset is a sum of multiples of those."""

    def offset(self, row: Int) -> Int:
        """A row's bytes from the operand's address."""

    def adjacent(self, row: Int) -> Int:
        """How many rows from this one on lie a stride apart."""

    def holds(self, row: Int) -> Int | None:
        """Whether the operand has the row, unless it has all. One that it lacks can be read."""


@dataclass(frozen=True)
class Runs:
    """The index of rows that come in runs. The fields are those of `model/fields.py`."""

    stride: Int | int
    gap: Int
    length: Int
    multiplier: Int
    shift: Int

    def spacings(self) -> tuple[Int | int, Int]:
        return self.stride, self.gap

    def offset(self, row: Int) -> Int:
        return row.to(64) * self.stride + self._run(row) * self.gap

    def adjacent(self, row: Int) -> Int:
        return (self._run(row) + 1) * self.length - row

    def holds(self, row: Int) -> None:
        return None

    def _run(self, row: Int) -> Int:
        """The number of a row's run, by a multiplication. A GPU has no division, and LLVM lifts
        none out of a loop, since it may trap."""
        return row.to(32).unsigned() * self.multiplier.to(32).unsigned() >> self.shift


@dataclass(frozen=True)
class Blocks:
    """The index of rows that share a stored one, so many at a time."""

    stride: Int | int
    side: int

    def spacings(self) -> tuple[Int | int, Int]:
        return self.stride, Int.of(0)

    def offset(self, row: Int) -> Int:
        return (row // self.side).to(64) * self.stride

    def adjacent(self, row: Int) -> Int:
        return Int.of(1)

    def holds(self, row: Int) -> None:
        return None


@dataclass(frozen=True)
class Numbers:
    """An index in memory, whose entries lie a `step` apart and go up to the `last`. Each is the
    number of one of so many `rows`."""

    stride: Int | int
    rows: Int
    entries: Pointer
    dtype: DType
    step: Int | int
    last: Int

    def spacings(self) -> tuple[Int | int, Int]:
        return self.stride, Int.of(0)

    def offset(self, row: Int) -> Int:
        return self.holds(row).select(self.number(row), 0).to(32).unsigned() * self.stride

    def adjacent(self, row: Int) -> Int:
        return Int.of(1)

    def holds(self, row: Int) -> Int:
        return self.number(row).is_in_range(self.rows.to(32))

    def number(self, row: Int) -> Int:
        """A row's entry. Past the last, that repeats. LLVM merges the loads of one."""
        entry = self.entries + row.at_most(self.last.to(32)).to(64) * self.step
        return Int(entry.load(types.element(self.dtype), self.dtype.size, is_invariant=True))


@dataclass(frozen=True)
class Picks:
    """Every `step`th row of an index, from the `first`."""

    index: RowIndex
    first: Int | int = 0
    step: int = 1

    def row(self, position: Int) -> Int:
        return position * self.step + self.first

    def offset(self, position: Int) -> Int:
        return self.index.offset(self.row(position))

    def adjacent(self, position: Int) -> Int:
        return self.index.adjacent(self.row(position))

    def holds(self, position: Int) -> Int | None:
        return self.index.holds(self.row(position))

    def moved(self, position: Int) -> "Picks":
        return replace(self, first=self.row(position))
