"""The innermost loop: outer products into sums that stay in vector registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.blocking import Blocking
from gemmgen.targets.cpu.lookahead import Lookahead
from gemmgen.targets.epilogue import Fragment

_UNROLL = 4
# About the rate at which one core can read memory.
_BYTES_MULTIPLIED_FOR_A_REQUEST = 1024
_LARGEST_PRODUCT_OF_INT8 = 2**14

Registers = dict[tuple[int, int], Variable]


@dataclass(frozen=True)
class Rows:
    """Each row's element at k = 0, and the bytes from one k to the next."""

    starts: Sequence[Pointer]
    step_bytes: int


class RegisterTile:
    """The sums of `blocking.rows` rows by `width` vectors."""

    def __init__(self, blocking: Blocking, width: int, initial: ir.Value, ahead: Lookahead) -> None:
        self._blocking, self._width, self._ahead = blocking, width, ahead
        self._scalar = types.element(blocking.dtype)
        self._vector = types.lanes(blocking.lanes, self._scalar)
        self._initial = vectors.splat(initial, blocking.lanes)
        self._sums = self._variables(self._initial)

    def add_step(
        self, rows: Rows, panel: Pointer, depth: Int, resumes: Int, saved: Pointer
    ) -> None:
        """To the initial value, or where it `resumes` to the saved sums.

        Summing each step from zero keeps rounding errors small. And one step's products of int8
        add up to less than 2^24, so float32 holds them exactly.
        """
        assert self._blocking.depth * _LARGEST_PRODUCT_OF_INT8 <= 2**24
        step = self._variables(vectors.zeros(self._blocking.lanes, self._scalar))
        self._accumulate(step, rows, panel, depth)
        # A branch here would make LLVM spill the sums.
        for place, sums in self._sums.items():
            earlier = (saved + self._offset(*place)).load(self._initial.type)
            before = arith.select(resumes.value, earlier, self._initial)
            own = vectors.convert(step[place].get(), self._initial.type.element_type)
            sums.set((Number(before) + Number(own)).value)

    def save(self, saved: Pointer) -> None:
        for (row, column), sums in self._sums.items():
            (saved + self._offset(row, column)).store(sums.get())

    def fragments(self, top: Int, left: Int) -> list[Fragment]:
        lanes = self._blocking.lanes
        return [
            Fragment([top + row], left + column * lanes, [0], lanes, [sums.get()])
            for (row, column), sums in self._sums.items()
        ]

    def _variables(self, start: ir.Value) -> Registers:
        places = product(range(self._blocking.rows), range(self._width))
        return {place: Variable(start) for place in places}

    def _accumulate(self, registers: Registers, rows: Rows, panel: Pointer, depth: Int) -> None:
        # Narrower tiles run only at an edge, and are not worth the compile time of unrolling.
        unrolled = Int.of(0)
        if self._width == self._blocking.vectors:
            unrolled = depth & -_UNROLL
            with loop(0, unrolled, _UNROLL) as k:
                self._add_outer_products(registers, rows, panel, k, _UNROLL)
        with loop(unrolled, depth) as k:
            self._add_outer_products(registers, rows, panel, k, 1)

    def _add_outer_products(
        self, registers: Registers, rows: Rows, panel: Pointer, k: Int, count: int
    ) -> None:
        blocking, panel_step = self._blocking, self._blocking.across_panels.step_bytes
        row_starts = [start + k * rows.step_bytes for start in rows.starts]
        panel += k * panel_step
        multiplied = count * len(registers) * blocking.chip.vector_bytes
        self._ahead.request(-(-multiplied // _BYTES_MULTIPLIED_FOR_A_REQUEST))
        sums = {place: variable.get() for place, variable in registers.items()}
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
        for place, variable in registers.items():
            variable.set(sums[place])

    def _offset(self, row: int, column: int) -> int:
        return (row * self._blocking.vectors + column) * self._blocking.chip.vector_bytes
