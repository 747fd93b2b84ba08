"""The storer that takes any output: sums pass through shared memory, and leave it along rows.

So each access to the output, to C and to a bias is coalesced whatever their alignment, and the
epilogue is compiled once in a loop, not once for each register.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.geometry import SLAB_PADDING
from gemmgen.targets.gpu.hardware import Warp, late_lane
from gemmgen.targets.gpu.reducing import Lanes, SlabReducer
from gemmgen.targets.parts.epilogue import Fragment, Neighbours
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.partials import Partials, partials_of
from gemmgen.targets.parts.scope import Scope

_SUMS_IN_FLIGHT = 512  # In all the lanes of a warp.


@dataclass(frozen=True)
class SumsBuffer:
    """`rows` rows of `pitch` sums for each of the products."""

    dtype: DType
    products: int
    rows: int
    pitch: int

    @property
    def size(self) -> int:
        return self.products * self._product_bytes

    @property
    def _product_bytes(self) -> int:
        return self.rows * self.pitch * self.dtype.size

    def offset(self, row: Int | int, column: Int | int) -> Int | int:
        return (row * self.pitch + column) * self.dtype.size

    def fill(self, start: Pointer, fragment: Fragment) -> None:
        run, rows = fragment.run, len(fragment.rows)
        for j, row in enumerate(fragment.rows):
            own = start + self.offset(row, fragment.left)
            for product, sums in enumerate(fragment.sums):
                for i, column in enumerate(fragment.columns):
                    first = (i * rows + j) * run
                    place = own + (product * self._product_bytes + self.offset(0, column))
                    place.store(vectors.lanes_of(sums, range(first, first + run)), self._width(run))

    def load(self, places: Sequence[Pointer], run: int) -> list[ir.Value]:
        """For each product, the runs at these places of the first, end to end."""
        type_, width = types.lanes(run, types.element(self.dtype)), self._width(run)
        return [
            vectors.concatenate([(x + first).load(type_, width) for x in places])
            for first in range(0, self.size, self._product_bytes)
        ]

    def _width(self, run: int) -> int:
        return min(run * self.dtype.size, WIDEST_ACCESS)


def slab_buffer(program: TileProgram, rows: int, columns: int) -> SumsBuffer:
    return SumsBuffer(program.sums_dtype, program.sums_count, rows, columns + SLAB_PADDING)


def slab_partials(program: TileProgram, slab: SumsBuffer) -> list[Partials]:
    return partials_of(program, slab.rows, slab.pitch - SLAB_PADDING)


class RowStorer:
    """One warp's row storer. A slab is the part of its sums that its buffer holds at a time."""

    def __init__(self, tile: Scope, warp: Warp, buffer: SumsBuffer, start: Pointer) -> None:
        self._program, self._warp, self._buffer, self._start = tile.program, warp, buffer, start
        self._columns = buffer.pitch - SLAB_PADDING
        self._tile, self._outputs = tile, TileOutputs(tile)
        self._last = tile.last()
        self._lane = late_lane(warp)

    def store(self, slabs: Sequence[Fragment], corner: Callable[[Int], tuple[Int, Int]]) -> None:
        """Store the slabs. Each counts from its corner, which `corner` finds from its number."""
        run = WIDEST_ACCESS // max([2, *(access.dtype.size for access in self._program.outputs())])
        run = min(run, _SUMS_IN_FLIGHT // self._warp.size // min(self._buffer.products, 2))
        takes_runs = self._outputs.takes_runs(run)
        is_joint = self._program.reductions or self._program.scales
        drain = partial(self._drain_together, run) if is_joint else self._drain
        last_row, last_column = self._last
        with loop(Int.of(0, 32), len(slabs)) as number:
            top, left = corner(number)
            with when((top <= last_row) & (left <= last_column)):
                for i, slab in enumerate(slabs):
                    with when(number.equals(i)):
                        self._buffer.fill(self._start, slab)
                self._warp.sync()
                columns = (last_column + 1 - left).at_most(self._columns)
                if run > 1:
                    runs, elements = either(takes_runs & (columns % run).equals(0))
                    with runs:
                        drain(top, left, run)
                    with elements:
                        drain(top, left, 1)
                else:
                    drain(top, left, 1)
                self._warp.sync()

    def _drain(self, top: Int, left: Int, run: int) -> None:
        """Write the buffer out. A row's stores follow one another, so the cache joins the sectors
        that they share. Were those to reach L2 in parts, they would take twice as long."""
        buffer, lane = self._buffer, self._lane
        along = min(self._columns // run, self._warp.size)
        step, column = self._warp.size // along, lane % along * run
        columns = range(0, self._columns, along * run)
        rows = (self._last[0] + 1 - top).at_most(buffer.rows)
        # A warp may have its scheduler to itself, so several rows go at once, with no branch.
        several = min(
            buffer.rows // step,
            _SUMS_IN_FLIGHT // (self._warp.size * len(columns) * run * buffer.products),
        )
        whole = rows - rows % (several * step) if several > 1 else 0
        for start, stop, count in [(0, whole, several)] * (several > 1) + [(whole, rows, 1)]:
            with loop(lane // along + start, stop, step * count) as first:
                own = [first + i * step for i in range(count)]
                starts = [self._start + buffer.offset(row, column) for row in own]
                sums = buffer.load([x + buffer.offset(0, y) for y in columns for x in starts], run)
                placed = [top + row for row in own]
                self._outputs.write(Fragment(placed, left + column, columns, run, sums, self._last))

    def _drain_together(self, longest: int, top: Int, left: Int, run: int) -> None:
        """Write the buffer out and reduce it. A lane has the same columns whatever its `run` is,
        so that alignment changes no bits; and all lanes stay together, for the shuffles."""
        buffer, lane, tile, size = self._buffer, self._lane, self._tile, self._warp.size
        along = min(self._columns // longest, size)
        step, column = size // along, lane % along * longest
        elements = [x + i for x in range(0, self._columns, along * longest) for i in range(longest)]
        lanes, columns = Lanes(size - along, along - 1), elements[::run]
        every = slab_partials(self._program, buffer)
        reducer = SlabReducer(tile, every, self._warp, lanes, top, len(elements))
        # With nothing to reduce, several rows go at once, so that more loads are in flight.
        fitting = _SUMS_IN_FLIGHT // (size * len(elements) * buffer.products)
        several = 1 if every or run == 1 else max(1, min(buffer.rows // step, fitting))
        height = (self._last[0] + 1 - top).at_most(buffer.rows)
        with loop(Int.of(0, 32), height, step * several) as first:
            rows = [first + lane // along + i * step for i in range(several)]
            starts = [self._start + buffer.offset(x.at_most(buffer.rows - 1), column) for x in rows]
            sums = buffer.load([x + buffer.offset(0, y) for y in columns for x in starts], run)
            # A slab may have fewer rows than the lanes cover.
            placed = [(x < buffer.rows).select(top + x, self._last[0] + 1) for x in rows]
            fragment = Fragment(placed, left + column, columns, run, sums, self._last)
            fragment = replace(fragment, neighbours=Neighbours(self._warp, along, longest))
            reducer.add(fragment, self._outputs.write(fragment, may_pass_the_end=True))
        reducer.finish(left + column, elements)
