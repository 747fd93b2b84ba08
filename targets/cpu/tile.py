"""One output tile on one thread: pack, multiply by register tiles, then the epilogue."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, either, loop, on_stack, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cpu.factor import Factor
from gemmgen.targets.cpu.finishing import finish_row, is_short
from gemmgen.targets.cpu.geometry import CACHE_LINE
from gemmgen.targets.cpu.lookahead import Lookahead
from gemmgen.targets.cpu.panels import pack_across, pack_down, packed_rows, register_tile
from gemmgen.targets.cpu.register_tile import Rows, Step
from gemmgen.targets.cpu.scratch import Scratch
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import Slice, add_slices, initial_sums, own_steps
from gemmgen.targets.parts.steps import Steps, depth_left

NextTile = Callable[[], AbstractContextManager[Scope]]
"""Claims the next tile, and enters a branch in which it exists."""

# The cache lines to prefetch in a turn, as a rule and at most. That is about the rate at which one
# core can read memory. A turn of AMX's is the longer.
_REQUESTS, _REQUESTS_WITH_TILES = (3, 6), (4, 16)
_MOST_ROWS_REQUESTED = 8  # Each takes an integer register.


class _TileStep(NamedTuple):
    factors: dict[Access, Factor]
    depth: Int
    is_resumed: Int
    is_last: Int


class TileEmitter:
    def __init__(self, scope: Scope, scratch: Scratch, memory: Pointer) -> None:
        self._scope, self._program = scope, scope.program
        self._scratch, self._blocking, self._memory = scratch, scratch.blocking, memory
        self._rows = scope.extent(self._program.down)
        self._columns = scope.extent(self._program.across)
        self._outputs = TileOutputs(scope)
        self._finishes_directly = is_short(self._program) and not self._blocking.has_tiles
        self._ahead = Lookahead(self._program, memory + scratch.lines, scratch.capacity)
        self._requests, self._most_requests = (
            _REQUESTS_WITH_TILES if self._blocking.has_tiles else _REQUESTS
        )

    def emit(self, next_tile: NextTile) -> None:
        self._sum(None, next_tile)

    def emit_slice(self, own: Slice) -> None:
        """Sum a slice of k, and leave the sums in scratch."""
        self._sum(own, None)

    def finish_slices(self, slices: Int) -> None:
        """Add the slices' sums and finish the tile. Each slice's scratch follows the last's."""
        blocking, offsets = self._blocking, self._scratch.sums
        type_ = types.lanes(blocking.lanes, types.element(self._program.sums_dtype))
        with (
            loop(0, self._rows, blocking.rows) as row,
            loop(0, self._columns, blocking.columns) as column,
        ):
            with loop(0, blocking.register_tile_bytes, blocking.register_bytes) as byte:
                own = self._memory + self._saved(row, column) + byte

                def load(number: Int) -> list[ir.Value]:
                    return [(own + number * self._scratch.size + x).load(type_) for x in offsets]

                for offset, total in zip(offsets, add_slices(slices, load, 1), strict=True):
                    (self._memory + offset + byte).store(total)
            self._finish(row, column)

    def _sum(self, own: Slice | None, next_tile: NextTile | None) -> None:
        """Sum a whole tile and finish it, or sum a slice, which has no next tile and no
        epilogue."""
        blocking, initial = self._blocking, initial_sums(self._scope, own)
        first, count = own_steps(self._scope, own)
        along_k = Steps(self._scope, first)
        with loop(0, blocking.register_tile_bytes, blocking.register_bytes) as byte:
            for offset, value in zip(self._scratch.initial, initial, strict=True):
                (self._memory + offset + byte).store(vectors.splat(value, blocking.lanes))
        # With nothing to sum, one step of no depth still leads to the epilogue.
        with loop(0, count.at_least(1)) as number:
            here = along_k.here()
            depth = (count > 0).select(depth_left(here).at_most(blocking.depth), 0)
            factors = self._pack_factors(here, depth)
            is_last = number + 1 >= count if next_tile else Int.of(0, 1)
            along_k.advance()
            step = _TileStep(factors, depth, number > 0, is_last)
            middle = is_last.select(self._latest_claim(depth), 0)
            # The rows before the lookahead and those after it share their code.
            with loop(0, 2) as half:
                with when(half.equals(1)):
                    self._look_ahead(along_k.here(), is_last, next_tile)
                    turns = (self._rows - middle).divided_up(blocking.rows) * self._turns(depth)
                    self._ahead.spread(turns, self._most_requests)
                bottom = half.equals(0).select(middle, self._rows)
                with loop(half * middle, bottom, blocking.rows) as row:
                    self._sum_row(step, row, finishes=bool(next_tile))

    def _sum_row(self, step: _TileStep, row: Int, finishes: bool) -> None:
        """Add a step to a row of register tiles."""
        if self._scratch.has_bands:
            self._pack_down(step.factors, row)
        with loop(0, self._columns, self._blocking.columns) as column:
            self._prefetch(step, row, column)
            is_direct = step.is_last & self._is_whole(row, column) & int(self._finishes_directly)
            self._multiply(step, row, column, is_direct)
            if finishes:
                with when(step.is_last & ~is_direct):
                    self._finish(row, column)

    def _turns(self, depth: Int) -> Int:
        """The turns of the innermost loop in one row of register tiles."""
        count = self._columns.divided_up(self._blocking.columns) * len(self._program.products)
        return count * depth.divided_up(self._blocking.turn_depth)

    def _latest_claim(self, depth: Int) -> Int:
        """The last row that leaves time to prefetch the next tile. A thread that claims one sooner
        may keep it from a thread that is idle."""
        rows, lines = self._blocking.rows, (self._turns(depth) * self._requests).at_least(1)
        needed = Int.of(self._scratch.capacity).divided_up(lines)
        return (self._rows.divided_up(rows) - needed).at_least(0) * rows

    def _turn_taker(self, step: _TileStep, top: Int, left: Int) -> Callable[[], None]:
        """What prefetches in each turn. With bands, each register tile also asks for its share of
        the next band's rows."""
        program, blocking = self._program, self._blocking
        if not self._scratch.has_bands:
            return self._ahead.take_turn
        factor = step.factors[program.factors(program.down)[0]]
        count = -(-blocking.rows * blocking.columns // program.tile[program.across])
        count = min(count, _MOST_ROWS_REQUESTED)
        first = top + blocking.rows + left // blocking.columns * count
        starts, offset = [factor.at(first + i, Int.of(0)) for i in range(count)], IntVariable(0)

        def take_turn() -> None:
            self._ahead.take_turn()
            for start in starts:
                (start + offset.get()).prefetch(level=2)
            offset.set(offset.get() + CACHE_LINE)

        return take_turn

    def _prefetch(self, step: _TileStep, top: Int, left: Int) -> None:
        """Ask for rows of the tile, which are too short for the hardware to get ahead of."""
        program, blocking = self._program, self._blocking
        in_place = {x.stored: y for x, y in step.factors.items() if x not in self._scratch.packed}
        for factor in in_place.values():
            # Each register tile asks for one line of each of the rows below it.
            k = left // blocking.columns * (CACHE_LINE // blocking.dtype.size)
            for row in range(blocking.rows, 2 * blocking.rows):
                factor.view.at({factor.axis: top + row, "k": k}).prefetch(level=2)
        with when(step.is_last):
            for output in self._outputs.windows.values():
                # The lines that its results end in. The register tile before brought their first.
                columns = self._width(left)
                start = output.at({program.down: top, program.across: left}) + (CACHE_LINE - 1)
                with loop(0, columns * output.dtype.size, CACHE_LINE) as byte:
                    for row in range(blocking.rows):
                        (start + byte + output.spacing(program.down) * row).prefetch(level=1)

    def _width(self, left: Int) -> Int:
        return (self._columns - left).at_most(self._blocking.columns)

    def _look_ahead(self, following: Scope, is_last: Int, next_tile: NextTile | None) -> None:
        last, other = either(is_last)
        with last:
            self._ahead.forget()
            if next_tile:
                with next_tile() as tile:
                    self._ahead.expect(Steps(tile).here())
        with other:
            self._ahead.expect(following)
        self._ahead.list_lines()

    def _saved(self, row: Int, column: Int) -> Int:
        """Where a register tile's sums lie among a product's."""
        blocking = self._blocking
        panels = -(-self._program.tile[self._program.across] // blocking.columns)
        number = row // blocking.rows * panels + column // blocking.columns
        return number * blocking.register_tile_bytes

    def _pack_factors(self, step: Scope, depth: Int) -> dict[Access, Factor]:
        program = self._program
        factors = {
            access: Factor.of(step, access, axis, depth)
            for axis in (program.down, program.across)
            for access in program.factors(axis)
        }
        if not self._scratch.has_bands:
            self._pack_down(factors, Int.of(0))
        for access in program.factors(program.across):
            pack_across(factors[access], self._blocking, self._packed(access))
        return factors

    def _pack_down(self, factors: dict[Access, Factor], top: Int) -> None:
        height = self._scratch.packed_rows
        for access in self._program.factors(self._program.down):
            if access in self._scratch.packed:
                pack_down(factors[access], self._blocking, height, self._packed(access), top)

    def _multiply(self, step: _TileStep, row: Int, column: Int, is_direct: Int) -> None:
        program, blocking = self._program, self._blocking
        panel, saved = column // blocking.columns, self._saved(row, column)
        needed = self._width(column).divided_up(blocking.lanes)
        downs, acrosses = (
            [x.factor(y) for x in program.products] for y in (program.down, program.across)
        )
        each = [self._rows_of(x, step.factors[x], row) for x in downs]
        take_turn = self._turn_taker(step, row, column)
        # The products differ only in their addresses, so they share their code.
        with loop(0, len(program.products)) as number:
            starts = zip(*([x.address() for x in own.starts] for own in each), strict=True)
            rows = Rows([Pointer.at(_pick(number, x)) for x in starts], each[0].step_bytes)
            packed = _pick(number, [self._scratch.packed[x] for x in acrosses])
            columns = self._memory + packed + panel * blocking.across_panels.panel_bytes
            offset, initial = (
                _pick(number, x) for x in (self._scratch.sums, self._scratch.initial)
            )
            earlier = self._memory + step.is_resumed.select(saved + offset, initial)
            for width in range(1, blocking.vectors + 1):
                with when(needed.equals(width)):
                    registers = register_tile(blocking, width, types.element(program.sums_dtype))
                    registers.add_step(Step(rows, columns, step.depth, earlier, take_turn))
                    direct, by_scratch = either(is_direct & int(width == blocking.vectors))
                    with direct:
                        if self._finishes_directly and width == blocking.vectors:
                            for fragment in registers.fragments(row, column):
                                self._outputs.write(fragment)
                    with by_scratch:
                        # Finished sums pass through the first slots, which stay in L1.
                        finished = self._saved(Int.of(0), column) if program.scales else 0
                        registers.save(self._memory + offset + step.is_last.select(finished, saved))

    def _is_whole(self, row: Int, column: Int) -> Int:
        blocking = self._blocking
        return (row + blocking.rows <= self._rows) & (column + blocking.columns <= self._columns)

    def _rows_of(self, access: Access, factor: Factor, row: Int) -> Rows:
        if access not in self._scratch.packed:
            starts = [factor.at(row + i, Int.of(0)) for i in range(self._blocking.rows)]
            return Rows(starts, access.stored.dtype.size)
        top = Int.of(0) if self._scratch.has_bands else row
        return packed_rows(self._blocking, self._scratch.packed_rows, self._packed(access), top)

    def _finish(self, top: Int, left: Int) -> None:
        """Take a register tile's sums through the epilogue. A quantized output waits for the last
        register tile across, to have whole blocks."""
        blocking, columns, joins = self._blocking, self._width(left), bool(self._program.scales)
        height = (self._rows - top).at_most(blocking.rows)
        if joins:
            height = (left + columns < self._columns).select(0, height)
            left, columns = Int.of(0), self._columns
        with loop(0, height) as row:
            start = self._memory + row * (blocking.columns * blocking.sum_bytes)
            sums = [self._joined(start + x) if joins else start + x for x in self._scratch.sums]
            finish_row(self._outputs, self._scope, (top + row, left), columns, blocking.lanes, sums)

    def _joined(self, first: Pointer) -> Pointer:
        """A copy of a row's sums in the register tiles across, end to end."""
        blocking, scalar = self._blocking, types.element(self._program.sums_dtype)
        row = on_stack(scalar, self._program.tile["n"] + blocking.columns, CACHE_LINE)
        with loop(0, self._columns, blocking.columns) as column:
            piece = first + self._saved(Int.of(0), column)
            sums = piece.load(types.lanes(blocking.columns, scalar))
            (row + column * blocking.sum_bytes).store(sums)
        return row

    def _packed(self, access: Access) -> Pointer:
        return self._memory + self._scratch.packed[access]


def _pick(number: Int, choices: Sequence[Int | int]) -> Int:
    picked = Int.of(choices[0])
    for place, choice in enumerate(choices[1:], 1):
        picked = number.equals(place).select(choice, picked)
    return picked
