"""The TMA storer: each warp passes its slabs through swizzled buffers of its own."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hopper.boxes import (
    boxes_of,
    element_at,
    read_halves,
    store_halves,
    swizzled,
)
from gemmgen.targets.cuda.hopper.geometry import UNIT_BYTES
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.tensor_maps import BoxMap
from gemmgen.targets.cuda.hopper.wgmma import WARP_ROWS
from gemmgen.targets.cuda.threads import WARPS_IN_GROUP, Warp, fence_async_proxy
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.scope import Scope


class TmaStorer:
    """One warp's TMA storer. It waits for no other, only for the copy that last used a buffer."""

    def __init__(self, tile: Scope, layout: HopperLayout, warp: Warp, buffers: Pointer) -> None:
        self._layout, self._warp, self._buffers = layout, warp, buffers
        self._boxes, self._slabs = boxes_of(tile, layout, warp), 0

    def store(self, top: Int, left: int, slab: Fragment, results: Sequence[ir.Value]) -> None:
        """Send each output's results, whose places the `slab` gives from its corner."""
        layout, warp = self._layout, self._warp
        for boxes, values in zip(self._boxes, results, strict=True):
            box_map = boxes.map
            buffer = self._buffers + self._slabs % layout.buffers * layout.buffer_bytes
            self._slabs += 1
            nvvm.cp_async_bulk_wait_group(layout.buffers - 1, read=True)
            warp.sync()
            if box_map.access.dtype.size == 2 and slab.run == 2:
                store_halves(
                    _matrix_rows(buffer, box_map, warp.lane()), values, is_transposed=False
                )
            else:
                _fill_runs(buffer, box_map, slab, values)
            fence_async_proxy()
            warp.sync()
            boxes.send(buffer, top, left)
            boxes.send_cut(buffer, top, left)

    def finish(self) -> None:
        """Pass over the buffers that a short tile left, since the next starts with the first."""
        for _ in range(-self._slabs % self._layout.buffers):
            nvvm.cp_async_bulk_commit_group()


def read_slab(warp: Warp, slab: Fragment, box_map: BoxMap, box: Pointer) -> ir.Value:
    """A thread's elements of a box that has all its warpgroup's rows."""
    rows = box + warp.number % WARPS_IN_GROUP * (WARP_ROWS * box_map.row_bytes)
    dtype = box_map.access.dtype
    if dtype.size == 2 and slab.run == 2:
        return read_halves(_matrix_rows(rows, box_map, warp.lane()), dtype, is_transposed=False)
    run, places = types.lanes(slab.run, types.held(dtype)), _run_places(rows, box_map, slab)
    return vectors.concatenate([x.load(run, slab.run * dtype.size) for x in places])


def _matrix_rows(buffer: Pointer, box_map: BoxMap, lane: Int) -> list[Pointer]:
    """A lane's places in a slab of halves, for stmatrix or ldmatrix to move 16 x 16 at each."""
    units = range(0, box_map.row_bytes // UNIT_BYTES, 2)
    return [swizzled(buffer, box_map, lane % WARP_ROWS, lane // WARP_ROWS + x) for x in units]


def _run_places(buffer: Pointer, box_map: BoxMap, slab: Fragment) -> list[Pointer]:
    starts = slab.places()[:: slab.run]
    return [element_at(buffer, box_map, row, slab.left + column) for row, column in starts]


def _fill_runs(buffer: Pointer, box_map: BoxMap, slab: Fragment, values: ir.Value) -> None:
    for number, place in enumerate(_run_places(buffer, box_map, slab)):
        run = vectors.lanes_of(values, range(number * slab.run, (number + 1) * slab.run))
        place.store(run, slab.run * box_map.access.dtype.size)
