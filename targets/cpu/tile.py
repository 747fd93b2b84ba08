"""One output tile on one thread: pack, multiply by register tiles, then the epilogue."""

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu import prefetch
from gemmgen.targets.cpu.blocking import CACHE_LINE, Blocking
from gemmgen.targets.cpu.packing import Factor, pack
from gemmgen.targets.cpu.register_tile import RegisterTile, Rows
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.outputs import Outputs
from gemmgen.targets.scope import Scope
from gemmgen.targets.slices import add_slices, initial_sums, slice_steps


class Scratch:
    """Where a worker keeps each packed factor, and each product's sums between k steps.

    int8 is packed as float32, which multiplies faster than int32 does.
    """

    def __init__(self, program: TileProgram, chip: CpuChip) -> None:
        dtype = DType.FLOAT32 if program.sums_dtype == DType.INT32 else program.sums_dtype
        self.blocking = blocking = Blocking(chip, dtype, program.tile["k"])
        self.size = 0
        down, across = program.tile[program.down], program.tile[program.across]
        self.packed = {
            access: self._reserve(blocking.across_panels.bytes_for(across))
            for access in program.factors(program.across)
        }
        for access in program.factors(program.down):
            # Rows that are contiguous along k are broadcast from where they lie.
            if access.unit_axis != "k" or access.dtype != dtype:
                self.packed[access] = self._reserve(blocking.down_panels.bytes_for(down))
        self.sums = [self._reserve(blocking.sums_bytes(down, across)) for _ in program.products]

    def _reserve(self, size: int) -> int:
        start = self.size
        self.size += -(-size // CACHE_LINE) * CACHE_LINE
        return start


class TileEmitter:
    def __init__(self, scope: Scope, scratch: Scratch, memory: Pointer) -> None:
        self._scope, self._program = scope, scope.program
        self._scratch, self._blocking, self._memory = scratch, scratch.blocking, memory
        self._rows = scope.extent(self._program.down)
        self._columns = scope.extent(self._program.across)
        self._outputs = Outputs(scope)

    def emit(self) -> None:
        self._sum(Int.of(0), self._scope.stop("k"), initial_sums(self._scope, None), finishes=True)

    def emit_slice(self, worker: Int) -> None:
        """Leaves the sums in scratch."""
        first, steps = (x.to(64) * self._blocking.depth for x in slice_steps(self._scope, worker))
        stop = (first + steps).at_most(self._scope.stop("k"))
        self._sum(first, stop, initial_sums(self._scope, worker), finishes=False)

    def finish_slices(self) -> None:
        """Each later slice's scratch follows the one before."""
        blocking, offsets = self._blocking, self._scratch.sums
        type_ = types.lanes(blocking.lanes, types.element(self._program.sums_dtype))
        with self._each_register_tile() as (row, column):
            with loop(0, blocking.register_tile_bytes, blocking.chip.vector_bytes) as byte:
                own = self._memory + self._saved(row, column) + byte

                def load(number: Int) -> list[ir.Value]:
                    return [(own + number * self._scratch.size + x).load(type_) for x in offsets]

                for offset, total in zip(offsets, add_slices(self._scope, load, 1), strict=True):
                    (self._memory + offset + byte).store(total)
            self._finish(row, column)

    def _sum(self, start: Int, stop: Int, initial: list[ir.Value], finishes: bool) -> None:
        # With nothing to sum, one step of no depth still leads to the epilogue.
        with loop(start, stop.at_least(start + 1), self._blocking.depth) as k:
            depth = (stop - k).at_least(0).at_most(self._blocking.depth)
            factors = self._pack_factors(self._scope.at({"k": k}), depth)
            is_last = k + depth >= stop if finishes else Int.of(0, 1)
            with self._each_register_tile() as (row, column):
                for access in (x for x in factors if x not in self._scratch.packed):
                    prefetch.next_rows(factors[access], self._blocking, row, column)
                with when(is_last):
                    corner = {self._program.down: row, self._program.across: column}
                    prefetch.results(
                        self._outputs.windows.values(), self._blocking, corner, self._program.down
                    )
                self._multiply(factors, (row, column), initial, k > start, is_last)
                if finishes:
                    with when(is_last):
                        self._finish(row, column)

    @contextmanager
    def _each_register_tile(self) -> Iterator[tuple[Int, Int]]:
        with (
            loop(0, self._rows, self._blocking.rows) as row,
            loop(0, self._columns, self._blocking.columns) as column,
        ):
            yield row, column

    def _saved(self, row: Int, column: Int) -> Int:
        """Where a register tile's sums lie among a product's."""
        blocking = self._blocking
        panels = -(-self._program.tile[self._program.across] // blocking.columns)
        number = row // blocking.rows * panels + column // blocking.columns
        return number * blocking.register_tile_bytes

    def _pack_factors(self, step: Scope, depth: Int) -> dict[Access, Factor]:
        program, blocking, factors = self._program, self._blocking, {}
        for axis, extent, panels in (
            (program.down, self._rows, blocking.down_panels),
            (program.across, self._columns, blocking.across_panels),
        ):
            for access in program.factors(axis):
                factors[access] = Factor(step.window(access), axis, access.unit_axis, extent, depth)
                if access in self._scratch.packed:
                    pack(factors[access], panels, blocking.lanes, self._packed(access))
                else:
                    prefetch.first_rows(factors[access], blocking)
        return factors

    def _multiply(
        self,
        factors: dict[Access, Factor],
        corner: tuple[Int, Int],
        initials: list[ir.Value],
        is_resumed: Int,
        is_last: Int,
    ) -> None:
        program, blocking, (row, column) = self._program, self._blocking, corner
        panel, saved = column // blocking.columns, self._saved(row, column)
        needed = (self._columns - column).divided_up(blocking.lanes).at_most(blocking.vectors)
        for product, initial, offset in zip(
            program.products, initials, self._scratch.sums, strict=True
        ):
            down, across = product.factor(program.down), product.factor(program.across)
            rows = self._rows_of(down, factors[down], row)
            columns = self._packed(across) + panel * blocking.across_panels.panel_bytes
            sums = self._memory + offset
            for width in range(1, blocking.vectors + 1):
                with when(needed.equals(width)):
                    registers = RegisterTile(blocking, width, initial)
                    registers.add_step(rows, columns, factors[down].depth, is_resumed, sums + saved)
                    # Finished sums all pass through the first slot, which stays in L1.
                    registers.save(sums + is_last.select(0, saved))

    def _rows_of(self, access: Access, factor: Factor, row: Int) -> Rows:
        count, size = self._blocking.rows, self._blocking.dtype.size
        if access not in self._scratch.packed:
            return Rows([factor.at(row + i, Int.of(0)) for i in range(count)], size)
        panels = self._blocking.down_panels
        panel = self._packed(access) + row // count * panels.panel_bytes
        return Rows([panel + i * size for i in range(count)], panels.step_bytes)

    def _finish(self, top: Int, left: Int) -> None:
        """Apply the epilogue to a register tile: by vectors, and then by elements at the edge."""
        blocking = self._blocking
        columns = (self._columns - left).at_most(blocking.columns)
        whole_vectors = columns & -blocking.lanes
        with loop(0, (self._rows - top).at_most(blocking.rows)) as row:
            for start, stop, run in (
                (0, whole_vectors, blocking.lanes),
                (whole_vectors, columns, 1),
            ):
                with loop(start, stop, run) as column:
                    place = (row * blocking.columns + column) * blocking.dtype.size
                    type_ = types.lanes(run, types.element(self._program.sums_dtype))
                    sums = [(self._memory + x + place).load(type_) for x in self._scratch.sums]
                    self._outputs.write(Fragment([top + row], left + column, [0], run, sums))

    def _packed(self, access: Access) -> Pointer:
        return self._memory + self._scratch.packed[access]
