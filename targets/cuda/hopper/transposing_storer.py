"""The storer of elastic tiles, in which wgmma's columns run down the output.

A warp then holds only 32 bytes of each row, so the warpgroup fills each buffer together.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import nvvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, when
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.targets.cuda.hopper.geometry import GRAIN
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.tensor_maps import BoxMap
from gemmgen.targets.cuda.hopper.tma_storer import boxes_of, store_matrices, swizzled
from gemmgen.targets.cuda.hopper.wgmma import RUN, WARP_ROWS, Accumulator
from gemmgen.targets.cuda.threads import WARPGROUP, WARPS_IN_GROUP, Warp
from gemmgen.targets.parts.epilogue import Epilogue, Fragment
from gemmgen.targets.parts.scope import Scope


class TransposingStorer:
    """One warp's part of the storer. It lasts from tile to tile, whose slabs are of any number."""

    def __init__(self, layout: HopperLayout, warp: Warp, consumer: Int, shared: Pointer) -> None:
        self._layout, self._warp = layout, warp
        self._group, self._member = consumer // WARPS_IN_GROUP, consumer % WARPS_IN_GROUP
        self._buffer_bytes = WARPS_IN_GROUP * layout.buffer_bytes
        own = self._group * (layout.buffers * self._buffer_bytes)
        self._buffers, self._number = shared + (layout.buffers_offset + own), IntVariable(0, 32)

    def store(self, tile: Scope, left: Int, sums: Sequence[Accumulator]) -> None:
        """Store 64 columns of the tile, given the Accumulator of each product."""
        layout, lane, epilogue = self._layout, self._warp.lane(), Epilogue(tile, reads_runs=False)
        last, height, outputs = tile.last(), layout.slab_width, boxes_of(tile, layout, self._warp)
        column = left + self._member * WARP_ROWS + lane // 4
        pairs = [(x, i) for x in range(0, height, 8) for i in range(RUN)]
        for top in range(0, layout.columns, height):
            with when(last[0] >= top):
                rows = [lane % 4 * RUN + (top + x + i) for x, i in pairs]
                slab = [
                    vectors.concatenate([x.slab(top, height, [side]) for side in (0, 1)])
                    for x in sums
                ]
                results = epilogue.apply(Fragment(rows, column, [0, 8], 1, slab, last))
                for boxes, values in zip(outputs, results, strict=True):
                    own = self._fill(boxes.map, values)
                    with when(self._member < height // GRAIN):
                        boxes.send(own, self._member * GRAIN + top, left)
                        if len(outputs) > 1:
                            boxes.send_cut(own, self._member * GRAIN + top, left)
        if len(outputs) == 1:
            # The last slab is still in its buffer.
            own = self._buffer(self._number.get()) + self._member * outputs[0].map.box_bytes
            with when(self._member < height // GRAIN):
                outputs[0].send_cut(own, (last[0] & -height) + self._member * GRAIN, left)

    def _fill(self, box_map: BoxMap, values: ir.Value) -> Pointer:
        """Fill the next buffer, and return the box in it that this warp is to send, if any."""
        layout, lane, number = self._layout, self._warp.lane(), self._number.get() + 1
        self._number.set(number.equals(layout.buffers).select(0, number))
        buffer, boxes = self._buffer(self._number.get()), layout.slab_width // GRAIN
        words = vector.bitcast(types.lanes(4 * boxes, types.integer(32)), values)
        row = swizzled(buffer, box_map, lane % GRAIN, self._member * 2 + lane // GRAIN)
        for box in range(boxes):
            four = [2 * (side * boxes + box) + i for side in (0, 1) for i in (0, 1)]
            place = row + box * box_map.box_bytes
            store_matrices(place, [vectors.lane(words, x) for x in four], is_transposed=True)
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
        # So one barrier says both that this buffer is full, and that the next is free.
        nvvm.cp_async_bulk_wait_group(layout.buffers - 2, read=True)
        nvvm.barrier(barrier_id=i32(self._group + 1), number_of_threads=i32(WARPGROUP))
        return buffer + self._member * box_map.box_bytes

    def _buffer(self, number: Int) -> Pointer:
        return self._buffers + number * self._buffer_bytes
