"""The innermost loop: outer products into sums that stay in vector registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.geometry import TURN, Blocking
from gemmgen.targets.parts.epilogue import Fragment

_LARGEST_PRODUCT_OF_INT8 = 2**14

Registers = dict[tuple[int, int], Variable]


@dataclass(frozen=True)
class Rows:
    """Each row's element at k = 0, and the bytes from one k to the next."""

    starts: Sequence[Pointer]
    step_bytes: int


class Step(NamedTuple):
    """So much `depth` of a register tile's factors, to add to the `earlier` sums."""

    rows: Rows
    panel: Pointer
    depth: Int
    earlier: Pointer
    take_turn: Callable[[], None]
    """Prefetches, once in each turn of the innermost loop."""


class RegisterTile:
    """The sums, of type `scalar`, of `blocking.rows` rows by `width` vectors."""

    def __init__(self, blocking: Blocking, width: int, scalar: ir.Type) -> None:
        self._blocking, self._width, self._sums_scalar = blocking, width, scalar
        self._scalar = types.element(blocking.dtype)
        self._vector = types.lanes(blocking.lanes, self._scalar)
        self._sums: dict[tuple[int, int], ir.Value] = {}

    def add_step(self, step: Step) -> None:
        """Add a step to the earlier sums. Summing each step from zero keeps rounding errors small.
        And one step's products of int8 add up to less than 2^24, so float32 holds them exactly."""
        rows, panel, depth, earlier, take_turn = step
        assert self._blocking.depth * _LARGEST_PRODUCT_OF_INT8 <= 2**24
        places, unrolled = product(range(self._blocking.rows), range(self._width)), depth & -TURN
        registers = {place: Variable(self._start(rows, place[0])) for place in places}
        with loop(0, unrolled, TURN) as k:
            take_turn()
            self._add_outer_products(registers, rows, panel, k, TURN)
        with when(unrolled < depth):
            take_turn()
        with loop(unrolled, depth) as k:
            self._add_outer_products(registers, rows, panel, k, 1)
        for place in registers:
            own = self._row_of(registers, *place)
            if self._blocking.wide:
                # Few chips convert a vector of floats straight to 64-bit integers.
                own = vectors.convert(own, types.integer(32))
            own = vectors.convert(own, self._sums_scalar)
            before = (earlier + self._offset(*place)).load(own.type)
            self._sums[place] = (Number(before) + Number(own)).value

    def save(self, saved: Pointer) -> None:
        for (row, column), sums in self._sums.items():
            (saved + self._offset(row, column)).store(sums)

    def fragments(self, top: Int, left: Int) -> list[Fragment]:
        lanes = self._blocking.lanes
        return [
            Fragment([top + row], left + column * lanes, [0], lanes, [sums])
            for (row, column), sums in self._sums.items()
        ]

    def _start(self, rows: Rows, row: int) -> ir.Value:
        return vectors.zeros(self._blocking.lanes, self._scalar)

    def _multiply_add(self, down: ir.Value, across: ir.Value, sums: ir.Value) -> ir.Value:
        return vector.fma(down, across, sums)

    def _row_of(self, registers: Registers, row: int, column: int) -> ir.Value:
        return registers[row, column].get()

    def _add_outer_products(
        self, registers: Registers, rows: Rows, panel: Pointer, k: Int, count: int
    ) -> None:
        blocking, panel_step = self._blocking, self._blocking.across_panels.step_bytes
        row_starts = [start + k * rows.step_bytes for start in rows.starts]
        panel += k * panel_step
        sums = {place: variable.get() for place, variable in registers.items()}
        for step in range(count):
            across = [
                (panel + (step * panel_step + column * blocking.chip.vector_bytes)).load(
                    self._vector
                )
                for column in range(self._width)
            ]
            for row, start in enumerate(row_starts):
                element = (start + step * rows.step_bytes).load(self._scalar)
                down = vectors.splat(element, blocking.lanes)
                for column, values in enumerate(across):
                    sums[row, column] = self._multiply_add(down, values, sums[row, column])
        for place, variable in registers.items():
            variable.set(sums[place])

    def _offset(self, row: int, column: int) -> int:
        return (row * self._blocking.vectors + column) * self._blocking.register_bytes
