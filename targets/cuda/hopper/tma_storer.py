"""The TMA storer: each warp passes its slabs through swizzled buffers of its own."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import nvvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hopper.layout import Layout
from gemmgen.targets.cuda.hopper.tensor_maps import BoxMap
from gemmgen.targets.cuda.hopper.wgmma import WARP_ROWS
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.scope import Scope

_UNIT_BYTES = 16
_WORDS_IN_A_UNIT = 4


class TmaStorer:
    """No warp waits for another, only for the copy that last used the buffer it wants."""

    def __init__(self, tile: Scope, layout: Layout, warp: Warp, buffers: Pointer) -> None:
        self._tile, self._layout, self._warp, self._buffers = tile, layout, warp, buffers
        self._slabs = 0

    def store(self, top: Int, left: int, slab: Fragment, results: Sequence[ir.Value]) -> None:
        """The `slab` gives the places of the results, from its corner."""
        tile, layout, warp = self._tile, self._layout, self._warp
        down, across = tile.program.down, tile.program.across
        rows, columns = tile.extent(down).to(32) - top, tile.extent(across).to(32) - left
        for write, values in zip(tile.program.writes, results, strict=True):
            box_map = layout.maps[write.access]
            buffer = self._buffers + self._slabs % layout.buffers * layout.buffer_bytes
            self._slabs += 1
            nvvm.cp_async_bulk_wait_group(layout.buffers - 1, read=True)
            warp.sync()
            if write.access.dtype.size == 2 and slab.run == 2:
                self._fill_matrices(buffer, box_map, values)
            else:
                _fill_runs(buffer, box_map, slab, values)
            nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
            warp.sync()
            # TMA stops at the end of the array, but would run on into the next group's rows.
            least_rows = WARP_ROWS if tile.program.split == down else 1
            with when(warp.is_leader() & (rows >= least_rows) & (columns > 0)):
                box_map.store(tile, {down: top, across: left}, buffer)
            # Even a group with no copy counts, which keeps the buffers in step.
            nvvm.cp_async_bulk_commit_group()
            if least_rows > 1:
                with when(rows < least_rows):
                    self._copy_masked(buffer, box_map, (top, left), (rows, columns))

    def finish(self) -> None:
        """Pass over the buffers that a short tile left, since the next starts with the first."""
        for _ in range(-self._slabs % self._layout.buffers):
            nvvm.cp_async_bulk_commit_group()

    def _fill_matrices(self, buffer: Pointer, box_map: BoxMap, values: ir.Value) -> None:
        """stmatrix writes 16 x 16 elements, and takes from each lane the place of 8 of them."""
        count, lane = values.type.shape[0] // 2, self._warp.lane()
        words = vector.bitcast(types.lanes(count, types.integer(32)), values)
        for first in range(0, count, _WORDS_IN_A_UNIT):
            nvvm.stmatrix(
                _swizzled(buffer, box_map, lane % WARP_ROWS, lane // WARP_ROWS + first // 2).value,
                [vectors.lane(words, first + i) for i in range(_WORDS_IN_A_UNIT)],
                nvvm.MMALayout.row,
                ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
                nvvm.LdStMatrixEltType.B16,
            )

    def _copy_masked(
        self, buffer: Pointer, box_map: BoxMap, corner: tuple[Int, int], sizes: tuple[Int, Int]
    ) -> None:
        (top, left), (rows, columns), program = corner, sizes, self._tile.program
        output, lane = self._tile.window(box_map.access), self._warp.lane()
        units = box_map.row_bytes // _UNIT_BYTES
        column = lane % units * (box_map.width // units)
        words = types.lanes(_WORDS_IN_A_UNIT, types.integer(32))
        with when(column < columns), loop(lane // units, rows, WARP // units) as row:
            unit = _swizzled(buffer, box_map, row, lane % units).load(words, _UNIT_BYTES)
            place = output.at({program.down: top + row, program.across: column + left})
            place.store(unit, _UNIT_BYTES)


def _fill_runs(buffer: Pointer, box_map: BoxMap, slab: Fragment, values: ir.Value) -> None:
    size = box_map.access.dtype.size
    for lane, (row, column) in list(enumerate(slab.places()))[:: slab.run]:
        byte = (slab.left + column) * size
        place = _swizzled(buffer, box_map, row, byte // _UNIT_BYTES) + byte % _UNIT_BYTES
        place.store(vectors.lanes_of(values, range(lane, lane + slab.run)), slab.run * size)


def _swizzled(buffer: Pointer, box_map: BoxMap, row: Int, unit: Int) -> Pointer:
    """Where a row's 16-byte unit lies: its number is mixed with that of its 128-byte line."""
    row_start = row * box_map.row_bytes
    line = row_start // 128 % (box_map.row_bytes // _UNIT_BYTES)
    return buffer + (row_start + (unit ^ line) * _UNIT_BYTES)
