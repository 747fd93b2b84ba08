"""Widens a quantized factor's lines, a vector of codes at a time.

Each part of the expression is computed as seldom as it can be: for each block, for each of the 16
codes of 4 bits, or only then for each element.
"""

from collections.abc import Iterator

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.model.dtypes import DType
from gemmgen.passes.tile_program import Elementwise, Expression
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu import lookup
from gemmgen.targets.cpu.block_values import BlockValues
from gemmgen.targets.cpu.factor import Factor
from gemmgen.targets.cpu.lines import Line
from gemmgen.targets.cpu.lookup import CODES, CODES_IN_A_WORD
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import computed, parts_on, side_along, starts_on_blocks

_STACK_FOR_BLOCKS = 32 * 1024
_STREAMS_ACROSS, _STREAMS_FOR_SEVERAL_ROWS = 4, 2


def are_code_lines(step: Scope, factor: Factor, chip: CpuChip) -> bool:
    """Whether CodeLines can read a factor: it is quantized, no piece starts inside a block, and the
    blocks' values have room."""
    widening, axis, program = factor.access.widening, factor.unit_axis, step.program
    if not (widening and axis and widening.dtype == DType.FLOAT32):
        return False
    longest = program.tile[axis]
    sides = {side_along(x, axis) or longest for x in widening.blocked}
    buffers = len(parts_on(widening, widening.blocked)) * _streams(step, axis)
    room = _STACK_FOR_BLOCKS // len(program.products) // DType.FLOAT32.size
    return (
        all(starts_on_blocks(step, x, axis) for x in (widening.codes, *widening.blocked))
        and longest % (2 * chip.vector_bytes) == 0
        and len(sides) <= 1
        and all(buffers * longest // x <= room for x in sides)
    )


def _streams(step: Scope, axis: str) -> int:
    """How many lines are read side by side. Several rows outgrow L1, so two lines share each load
    of them."""
    if axis != "k":
        return _STREAMS_ACROSS
    return 1 if step.program.tile[step.program.down] == 1 else _STREAMS_FOR_SEVERAL_ROWS


class CodeLines:
    """A quantized factor's Lines. A piece is the elements whose codes fill a vector.

    4-bit codes stay in their words and are shifted down, so their order is not their line's. Where
    one vector holds a table, a block that is longer has its own, of the whole expression.
    """

    def __init__(self, step: Scope, factor: Factor, chip: CpuChip) -> None:
        assert factor.access.widening
        self._step, self._factor, self._chip = step, factor, chip
        self._widening, self._axis = factor.access.widening, factor.unit_axis
        self._codes, blocked = step.window(self._widening.codes), self._widening.blocked
        self._lanes = chip.vector_bytes // DType.FLOAT32.size
        self._in_a_byte = 8 // self._codes.dtype.bits
        length = chip.vector_bytes * self._in_a_byte
        side = min([length, *(side_along(x, self._axis) or length for x in blocked)])
        self._has_tables = self._in_a_byte == 2 and side > self._lanes == CODES
        self._span = side if self._has_tables else length
        self.order = list(range(length))
        if self._in_a_byte == 2:
            self.order.sort(key=lambda x: (x // self._span, x % CODES_IN_A_WORD))
        self.streams = _streams(step, self._axis)
        self._blocks = [
            BlockValues(step, self._widening, self._axis, self.order)
            for _ in range(self.streams if blocked else 0)
        ]

    def line(self, number: Int, stream: int) -> Line:
        sizes, other = self._factor.sizes, self._factor.axis if self._axis == "k" else "k"
        corner = {other: number.at_most(sizes[other] - 1), self._axis: Int.of(0)}
        first, holds = self._codes.at(corner), self._codes.holds(corner)
        if self._blocks:
            self._blocks[stream].take(corner, sizes[self._axis], self._lanes)

        def piece(start: Int, is_cut: bool) -> list[ir.Value]:
            left, place = sizes[self._axis] - start, first + start // self._in_a_byte
            inside = left.divided_up(self._in_a_byte) if is_cut else None
            widen = self._by_blocks if self._has_tables else self._by_vectors
            found = [Number(x) for x in widen(place, inside, start, stream)]
            if is_cut:
                stop = Number(vectors.splat(i32(left), self._lanes))
                own = (_constants([self.order[x] for x in y]) for y in self._each_vector())
                found = [x.where(y < stop, 0) for x, y in zip(found, own, strict=True)]
            if holds is not None:
                found = [x.where(Number(vectors.splat(holds.value, self._lanes)), 0) for x in found]
            return [x.value for x in found]

        return piece

    def _by_blocks(
        self, place: Pointer, inside: Int | None, start: Int, stream: int
    ) -> Iterator[ir.Value]:
        """A piece's vectors, with a table for each block. A block's words repeat to fill a vector,
        and each copy is shifted by its own amount."""
        span, count = self._span, self._span // CODES_IN_A_WORD
        for first in range(0, len(self.order), span):
            given = self._of_blocks(start, range(first, first + CODES), stream)
            table = self._table(self._widening.value, given)
            own = None if inside is None else inside - first // 2
            words = lookup.as_words(self._codes.load(place + first // 2, span // 2, own))
            repeated = Number(vectors.lanes_of(words.value, [x % count for x in range(CODES)]))
            for lane in range(first, first + span, CODES):
                shifts = [x % CODES_IN_A_WORD * 4 for x in self.order[lane : lane + CODES]]
                yield lookup.in_one_vector(table, repeated >> _constants(shifts))

    def _by_vectors(
        self, place: Pointer, inside: Int | None, start: Int, stream: int
    ) -> Iterator[ir.Value]:
        loaded = self._codes.load(place, self._chip.vector_bytes, inside)
        parts = parts_on(self._widening, (self._widening.codes,))
        of_codes = {x: self._of_codes(x, loaded) for x in parts}
        for number, lanes in enumerate(self._each_vector()):
            given = {x: y[number] for x, y in of_codes.items()}
            given |= self._of_blocks(start, lanes, stream)
            yield computed(self._step, self._widening.value, self._lanes, given)

    def _of_blocks(self, start: Int, lanes: range, stream: int) -> dict[Expression, ir.Value]:
        return self._blocks[stream].of_lanes(start, lanes) if self._blocks else {}

    def _of_codes(self, part: Expression, loaded: ir.Value) -> list[ir.Value]:
        codes = self._widening.codes
        if self._in_a_byte == 1:
            whole = computed(self._step, part, len(self.order), {codes: loaded})
            return [vectors.lanes_of(whole, x) for x in self._each_vector()]
        words = lookup.as_words(loaded)
        if not isinstance(part, Elementwise):
            return [(words >> 4 * x).to(types.integer(4)).value for x in range(CODES_IN_A_WORD)]
        is_short = part.inputs == (codes,) and part.op.name in ("arith.extf", "arith.uitofp")
        return lookup.each_code(self._chip, self._table(part, {}), words, is_short)

    def _table(self, part: Expression, given: dict[Expression, ir.Value]) -> ir.Value:
        every = _constants(list(range(CODES))).to(types.integer(4)).value
        return computed(self._step, part, CODES, given | {self._widening.codes: every})

    def _each_vector(self) -> list[range]:
        return [range(x, x + self._lanes) for x in range(0, len(self.order), self._lanes)]


def _constants(numbers: list[int]) -> Number:
    return Number(vectors.from_lanes([i32(x) for x in numbers]))
