"""The storer of elastic tiles, in which wgmma's columns run down the output.

A warp then holds only 16 elements of each row, so the warpgroup fills each buffer together. A
buffer's boxes are numbered down and then across, and the warp with its number sends each.
"""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, nvvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, when
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.cuda.hopper.boxes import (
    Boxes,
    boxes_of,
    element_at,
    read_halves,
    store_halves,
)
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, GRAIN
from gemmgen.targets.cuda.hopper.input_steps import InputSteps
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.tensor_maps import BoxMap
from gemmgen.targets.cuda.hopper.wgmma import LANES_IN_A_ROW, RUN, WARP_ROWS, Accumulator
from gemmgen.targets.cuda.threads import WARP, WARPGROUP, WARPS_IN_GROUP, Warp, fence_async_proxy
from gemmgen.targets.gpu.finishing import tile_sums
from gemmgen.targets.gpu.reducing import Lanes, SlabReducer, fetched
from gemmgen.targets.parts.epilogue import Epilogue, Fragment
from gemmgen.targets.parts.scope import Scope

_SIDE = WARP_ROWS // 2
_LANES = Lanes(LANES_IN_A_ROW - 1, WARP - LANES_IN_A_ROW)

Vectors = Callable[[int, int], dict[Access, list[list[ir.Value]]]]
"""Given a slab's top and height, the thread's elements of each held vector, for each column."""


class TransposingStorer:
    """One warp's part of the storer. It lasts from tile to tile, whose slabs are of any number."""

    def __init__(self, layout: HopperLayout, warp: Warp, consumer: Int, shared: Pointer) -> None:
        self._layout, self._warp = layout, warp
        self._group, self._member = consumer // WARPS_IN_GROUP, consumer % WARPS_IN_GROUP
        self._buffer_bytes = WARPS_IN_GROUP * layout.buffer_bytes
        own = self._group * (layout.buffers * self._buffer_bytes)
        self._buffers, self._number = shared + (layout.buffers_offset + own), IntVariable(0, 32)
        self._height, self._width = layout.slab_width, BLOCK_ROWS // layout.row_width
        self._left = self._member * (self._width // WARPS_IN_GROUP)
        self._sides = range(0, self._width // WARPS_IN_GROUP, _SIDE)

    def store(
        self,
        tile: Scope,
        block: Int,
        sums: Sequence[Accumulator],
        held: Vectors,
        matrices: InputSteps,
    ) -> None:
        """Store the columns that 64 of wgmma's rows make, given the Accumulator of each product."""
        layout, lane, epilogue = self._layout, self._warp.lane(), Epilogue(tile, reads_runs=False)
        last, height, outputs = tile.last(), self._height, boxes_of(tile, layout, self._warp)
        left = block // layout.row_width
        column, is_inside = left + self._left + lane // LANES_IN_A_ROW, left <= last[1]
        for top in range(0, layout.columns, height):
            given = matrices.next(self._read)
            with when(is_inside & (last[0] >= top)):
                rows, own = [top + x for x in self._rows()], self._sums(tile.program, sums, top)
                for access, sides in held(top, height).items():
                    given[access] = vectors.from_lanes([x for side in sides for x in side])
                fragment = Fragment(rows, column, self._sides, 1, own, last)
                results = epilogue.apply(fragment, given)
                if every := layout.partials:
                    SlabReducer(tile, every, self._warp, _LANES, rows[0], 1).add(fragment, results)
                for boxes, values in zip(outputs, results, strict=False):
                    self._fill(boxes.map, values)
                    self._send(boxes, [boxes.send, boxes.send_cut][: len(outputs)], top, left)
        if len(outputs) == 1:
            # The last slab is still in its buffer.
            with when(is_inside):
                self._send(outputs[0], [outputs[0].send_cut], last[0] & -height, left)

    def leave(self, tile: Scope, block: Int, sums: Sequence[Accumulator], start: Pointer) -> None:
        """Leave a slice's sums of those columns in the workspace."""
        layout, buffer = self._layout, tile_sums(tile.program)
        column = block // layout.row_width + self._left + self._warp.lane() // LANES_IN_A_ROW
        for top in range(0, layout.columns, self._height):
            rows, own = [top + x for x in self._rows()], self._sums(tile.program, sums, top)
            buffer.fill(start, Fragment(rows, column, self._sides, 1, own))

    def _rows(self) -> list[Int]:
        first = self._warp.lane() % LANES_IN_A_ROW * RUN
        return [first + (x + i) for x in range(0, self._height, _SIDE) for i in range(RUN)]

    def _sums(self, program: TileProgram, sums: Sequence[Accumulator], top: int) -> list[ir.Value]:
        sides = [[x.slab(top, self._height, [side]) for side in (0, 1)] for x in sums]
        if not program.woven:
            return list(map(vectors.concatenate, sides))
        pair = self._unwoven(*sides[0])
        return [pair[x] for x in program.woven]

    def _unwoven(self, upper: ir.Value, lower: ir.Value) -> list[ir.Value]:
        """The sums of wgmma's rows 2i and 2i + 1, in the lanes that held its rows i and i + 8.

        A lane can offer only one register to a shuffle. So the first takes the even rows of the
        upper eight and the odd rows of the lower, and the second takes the rest.
        """
        lane = self._warp.lane()
        row, is_lower = lane // LANES_IN_A_ROW, lane >= WARP // 2
        is_odd = (row % 2).equals(1)
        source = (2 * row % _SIDE + lane // (WARP // 2)) * LANES_IN_A_ROW + lane % LANES_IN_A_ROW
        first = fetched(self._warp, arith.select(is_odd.value, lower, upper), source)
        second = fetched(
            self._warp, arith.select(is_odd.value, upper, lower), source ^ LANES_IN_A_ROW
        )
        return [arith.select(is_lower.value, *x) for x in [(second, first), (first, second)]]

    def _fill(self, box_map: BoxMap, values: ir.Value) -> None:
        layout, number = self._layout, self._number.get() + 1
        self._number.set(number.equals(layout.buffers).select(0, number))
        if box_map.access.dtype.size == 2:
            store_halves(self._matrix_rows(box_map, self._buffer()), values, is_transposed=True)
        else:
            for position, place in enumerate(self._elements(box_map, self._buffer())):
                place.store(vectors.lane(values, position), box_map.access.dtype.size)
        fence_async_proxy()
        # So one barrier says both that this buffer is full, and that the next is free.
        nvvm.cp_async_bulk_wait_group(layout.buffers - 2, read=True)
        nvvm.barrier(barrier_id=i32(self._group + 1), number_of_threads=i32(WARPGROUP))

    def _read(self, box_map: BoxMap, boxes: Pointer) -> ir.Value:
        dtype = box_map.access.dtype
        if dtype.size == 2:
            return read_halves(self._matrix_rows(box_map, boxes), dtype, is_transposed=True)
        places = self._elements(box_map, boxes)
        return vectors.from_lanes([x.load(types.held(dtype), dtype.size) for x in places])

    def _matrix_rows(self, box_map: BoxMap, boxes: Pointer) -> list[Pointer]:
        """A lane's places in a slab of halves, for stmatrix or ldmatrix to move 32 x 8 at each."""
        starts = [
            element_at(boxes, box_map, self._warp.lane(), self._left + x) for x in self._sides
        ]
        return [x + top * box_map.row_bytes for x in starts for top in range(0, self._height, WARP)]

    def _elements(self, box_map: BoxMap, boxes: Pointer) -> list[Pointer]:
        own = boxes + self._left // box_map.width * (self._height * box_map.row_bytes)
        first = self._left % box_map.width + self._warp.lane() // LANES_IN_A_ROW
        pair = self._rows()[:RUN]
        tops = range(0, self._height * box_map.row_bytes, _SIDE * box_map.row_bytes)
        starts = [[element_at(own, box_map, row, first + x) for row in pair] for x in self._sides]
        return [start + top for side in starts for top in tops for start in side]

    def _send(
        self, boxes: Boxes, sends: Sequence[Callable[..., None]], top: Int | int, left: Int
    ) -> None:
        down, member = self._height // GRAIN, self._member
        with when(member < down * (self._width // boxes.map.width)):
            for send in sends:
                own = self._buffer() + member * boxes.map.box_bytes
                send(own, member % down * GRAIN + top, member // down * boxes.map.width + left)

    def _buffer(self) -> Pointer:
        return self._buffers + self._number.get() * self._buffer_bytes
