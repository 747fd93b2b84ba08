"""TMA's swizzled boxes in shared memory: how threads fill and read them, and send them out."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import nvvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.targets.cuda.hopper.geometry import ROW_BYTES, UNIT_BYTES, WORDS_IN_A_UNIT
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.tensor_maps import BoxMap
from gemmgen.targets.cuda.hopper.wgmma import WARP_ROWS
from gemmgen.targets.cuda.mma import load_matrices
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.parts.scope import Scope


class Boxes:
    """Sends boxes of 16 rows to one of a tile's outputs."""

    def __init__(self, tile: Scope, box_map: BoxMap, warp: Warp) -> None:
        self._tile, self.map, self._warp = tile, box_map, warp
        self._axes = tile.program.down, tile.program.across
        self._rows, self._columns = (tile.extent(axis).to(32) for axis in self._axes)
        self._box = tile.box(box_map.access)
        # TMA stops at the end of the array, but would run on into the next group's rows.
        self._masks = tile.program.split == tile.program.down

    def send(self, buffer: Pointer, top: Int, left: Int | int) -> None:
        """Send a box. Even with none it commits a group, which keeps the buffers in step."""
        is_inside = top + (WARP_ROWS if self._masks else 1) <= self._rows
        with when(self._warp.is_leader() & is_inside & (self._columns > left)):
            self.map.store(
                self._tile, self._box, dict(zip(self._axes, (top, left), strict=True)), buffer
            )
        nvvm.cp_async_bulk_commit_group()

    def send_cut(self, buffer: Pointer, top: Int, left: Int | int) -> None:
        """Store, without TMA, a box in which a ragged group ends, which `send` leaves."""
        if not self._masks:
            return
        box_map, lane, rows = self.map, self._warp.lane(), self._rows - top
        output, units = self._tile.window(box_map.access), box_map.row_bytes // UNIT_BYTES
        column = lane % units * (box_map.width // units) + left
        words = types.lanes(WORDS_IN_A_UNIT, types.integer(32))
        with (
            when((rows < WARP_ROWS) & (column < self._columns)),
            loop(lane // units, rows, WARP // units) as row,
        ):
            unit = swizzled(buffer, box_map, row, lane % units).load(words, UNIT_BYTES)
            output.at(dict(zip(self._axes, (top + row, column), strict=True))).store(
                unit, UNIT_BYTES
            )


def boxes_of(tile: Scope, layout: HopperLayout, warp: Warp) -> list[Boxes]:
    return [Boxes(tile, layout.maps[write.access], warp) for write in tile.program.writes]


def store_halves(rows: Sequence[Pointer], values: ir.Value, is_transposed: bool) -> None:
    """Store four blocks of 8 x 8 at each of the `rows`, of which each lane addresses one."""
    words = vector.bitcast(types.lanes(4 * len(rows), types.integer(32)), values)
    for number, row in enumerate(rows):
        nvvm.stmatrix(
            row.value,
            [vectors.lane(words, 4 * number + i) for i in range(4)],
            nvvm.MMALayout.col if is_transposed else nvvm.MMALayout.row,
            ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"),
            nvvm.LdStMatrixEltType.B16,
        )


def read_halves(rows: Sequence[Pointer], dtype: DType, is_transposed: bool) -> ir.Value:
    words = [x for row in rows for x in load_matrices(row, is_transposed)]
    return vector.bitcast(types.lanes(2 * len(words), types.held(dtype)), vectors.from_lanes(words))


def element_at(buffer: Pointer, box_map: BoxMap, row: Int, column: Int) -> Pointer:
    byte = column * box_map.access.dtype.size
    return swizzled(buffer, box_map, row, byte // UNIT_BYTES) + byte % UNIT_BYTES


def swizzled(buffer: Pointer, box_map: BoxMap, row: Int, unit: Int) -> Pointer:
    """Where a row's 16-byte unit lies: its number is mixed with that of its 128-byte line."""
    row_start = row * box_map.row_bytes
    line = row_start // ROW_BYTES % (box_map.row_bytes // UNIT_BYTES)
    return buffer + (row_start + (unit ^ line) * UNIT_BYTES)
