"""The TMA storer: each warp passes its slabs through swizzled buffers of its own."""

from collections.abc import Sequence
from itertools import count

from iree.compiler import ir
from iree.compiler.dialects import nvvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.layout import Layout
from gemmgen.targets.cuda.tensor_maps import BoxMap
from gemmgen.targets.cuda.threads import Warp
from gemmgen.targets.cuda.wgmma import WARP_ROWS
from gemmgen.targets.scope import Scope

_UNIT_BYTES = 16
_WORDS_IN_A_STORE = 4


class TmaStorer:
    """No warp waits for another, only for the copy that last used the buffer it wants."""

    def __init__(self, tile: Scope, layout: Layout, warp: Warp, buffers: Pointer) -> None:
        self._tile, self._layout, self._warp, self._buffers = tile, layout, warp, buffers
        self._slabs = count()

    def store(self, top: Int, left: int, results: Sequence[ir.Value]) -> None:
        tile, layout, warp = self._tile, self._layout, self._warp
        down, across = tile.program.down, tile.program.across
        for write, values in zip(tile.program.writes, results, strict=True):
            box_map = layout.maps[write.access]
            buffer = self._buffers + next(self._slabs) % layout.buffers * layout.buffer_bytes
            nvvm.cp_async_bulk_wait_group(layout.buffers - 1, read=True)
            warp.sync()
            self._fill(buffer, box_map, values)
            nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
            warp.sync()
            is_inside = (top < tile.extent(down)) & (tile.extent(across) > left)
            with when(warp.is_leader() & is_inside):
                box_map.store(tile, {down: top, across: left}, buffer)
            # Even a group with no copy counts, which keeps the buffers in step.
            nvvm.cp_async_bulk_commit_group()

    def _fill(self, buffer: Pointer, box_map: BoxMap, values: ir.Value) -> None:
        """stmatrix writes 16 x 16 elements, and takes from each lane the place of 8 of them."""
        count = values.type.shape[0] // 2
        words = vector.bitcast(types.lanes(count, types.integer(32)), values)
        lane, units_in_row = self._warp.lane(), box_map.row_bytes // _UNIT_BYTES
        row_start = lane % WARP_ROWS * box_map.row_bytes
        swizzle = row_start // 128 % units_in_row
        for first in range(0, count, _WORDS_IN_A_STORE):
            unit = lane // WARP_ROWS + first // 2
            nvvm.stmatrix(
                (buffer + (row_start + (unit ^ swizzle) * _UNIT_BYTES)).value,
                [vectors.lane(words, first + i) for i in range(_WORDS_IN_A_STORE)],
                nvvm.MMALayout.row,
                ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
                nvvm.LdStMatrixEltType.B16,
            )
