"""The innermost loop: outer products into sums that stay in vector registers."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.blocking import Blocking

_UNROLL = 4


@dataclass(frozen=True)
class Rows:
    """Each row's element at k = 0, and the bytes from one k to the next."""

    starts: Sequence[Pointer]
    step_bytes: int


class RegisterTile:
    """The sums of `blocking.rows` rows by `width` vectors."""

    def __init__(self, blocking: Blocking, width: int, initial: ir.Value) -> None:
        self._blocking = blocking
        self._width = width
        self._scalar = types.element(blocking.dtype)
        self._vector = types.lanes(blocking.lanes, self._scalar)
        start = vectors.splat(initial, blocking.lanes)
        self._sums = {
            (row, column): Variable(start)
            for row in range(blocking.rows)
            for column in range(width)
        }

    def resume(self, condition: Int, saved: Pointer) -> None:
        with when(condition):
            for (row, column), sums in self._sums.items():
                sums.set((saved + self._offset(row, column)).load(self._vector))

    def save(self, saved: Pointer) -> None:
        for (row, column), sums in self._sums.items():
            (saved + self._offset(row, column)).store(sums.get())

    def accumulate(self, rows: Rows, panel: Pointer, depth: Int) -> None:
        # Narrower tiles run only at an edge, and are not worth the compile time of unrolling.
        unrolled = Int.of(0)
        if self._width == self._blocking.vectors:
            unrolled = depth & -_UNROLL
            with loop(0, unrolled, _UNROLL) as k:
                self._add_outer_products(rows, panel, k, _UNROLL)
        with loop(unrolled, depth) as k:
            self._add_outer_products(rows, panel, k, 1)

    def _add_outer_products(self, rows: Rows, panel: Pointer, k: Int, count: int) -> None:
        blocking, panel_step = self._blocking, self._blocking.across_panels.step_bytes
        row_starts = [start + k * rows.step_bytes for start in rows.starts]
        panel += k * panel_step
        sums = {place: variable.get() for place, variable in self._sums.items()}
        for step in range(count):
            across = [
                (panel + (step * panel_step + self._offset(0, column))).load(self._vector)
                for column in range(self._width)
            ]
            for row, start in enumerate(row_starts):
                element = (start + step * rows.step_bytes).load(self._scalar)
                down = vectors.splat(element, blocking.lanes)
                for column, values in enumerate(across):
                    sums[row, column] = vector.fma(down, values, sums[row, column])
        for place, variable in self._sums.items():
            variable.set(sums[place])

    def _offset(self, row: int, column: int) -> int:
        return (row * self._blocking.vectors + column) * self._blocking.chip.vector_bytes
