"""Copies a factor whose rows are picked, which no tensor map can describe.

The helper warps leave it swizzled as TMA would, with cp.async.
"""

from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper.geometry import ROW_BYTES
from gemmgen.targets.cuda.hopper.layout import FactorBoxes, HopperLayout
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.gpu.hardware import GLOBAL_SPACE
from gemmgen.targets.parts.scope import Scope

_UNIT_BYTES = 16
_UNITS_IN_A_ROW = ROW_BYTES // _UNIT_BYTES
_ROWS_IN_A_COPY = WARP // _UNITS_IN_A_ROW
_ROWS_IN_A_BRANCH = 32
_MISSING = 1  # A bit in the address of a row that is to be zeros. Any other is aligned.


class Picker:
    """The `number`th warp's part in a tile. One copy takes a plane of four rows, and the warps take
    turns down the stage.

    It has too few registers for every row's address. So each lane finds those of a few rows, once
    for the tile, and they are passed round.
    """

    def __init__(
        self, tile: Scope, layout: HopperLayout, warp: Warp, number: Int, part: FactorBoxes
    ) -> None:
        self._tile, self._layout, self._warp, self._part = tile, layout, warp, part
        self._top, self._pitch = number * _ROWS_IN_A_COPY, layout.helpers * _ROWS_IN_A_COPY
        self._starts = self._addresses()

    def _addresses(self) -> list[Int]:
        """Where this lane's rows start. Those past the output repeat the last."""
        layout, axis = self._layout, self._part.axis
        lane, window = self._warp.lane(), self._tile.window(self._part.access)
        own = lane // _ROWS_IN_A_COPY * self._pitch + lane % _ROWS_IN_A_COPY + self._top
        last, found = self._tile.extent(axis).to(32) - 1, []
        for top in range(0, self._part.boxes * self._part.box, WARP * layout.helpers):
            row = {axis: layout.in_tile(axis, own + top).at_most(last)}
            address, holds = window.at(row).address(), window.holds(row)
            found.append(address if holds is None else holds.select(address, address | _MISSING))
        return found

    def copy(self, hardware: CudaHardware, stage: Pointer, step: Int) -> None:
        tile, part, lane = self._tile, self._part, self._warp.lane()
        row, unit, height = lane // _UNITS_IN_A_ROW, lane % _UNITS_IN_A_ROW, part.boxes * part.box
        planes = []
        for plane in range(part.planes):
            byte = (step.to(64) * part.planes + plane) * ROW_BYTES + unit * _UNIT_BYTES
            valid = (
                (tile.stop("k") * part.access.dtype.size - byte).at_least(0).at_most(_UNIT_BYTES)
            )
            planes.append((plane * part.plane_bytes, (valid > 0).select(byte, 0), valid))
        line = row + self._top
        own = stage + (part.offset + line * ROW_BYTES + (unit ^ line) * _UNIT_BYTES)
        each = _ROWS_IN_A_BRANCH // min(part.planes, _ROWS_IN_A_BRANCH // self._pitch)
        for first in range(0, height, each):
            place = self._layout.in_tile(part.axis, Int.of(first, 32))
            with when(place < tile.extent(part.axis).to(32)):
                for top in range(first, min(first + each, height), self._pitch):
                    held, holder = divmod(top // self._pitch * _ROWS_IN_A_COPY, WARP)
                    start = self._warp.fetch(self._starts[held], row + holder)
                    is_there = Int.of(1, 1)
                    if part.access.operand.taken:
                        is_there, start = (start.to(32) & _MISSING).equals(0), start & ~_MISSING
                    for offset, byte, valid in planes:
                        source, copied = (
                            Pointer.at(start + byte, GLOBAL_SPACE),
                            is_there.select(valid, 0),
                        )
                        hardware.copy(own + (offset + top * ROW_BYTES), source, _UNIT_BYTES, copied)
