"""Copies a factor whose rows are picked, which no tensor map can describe.

The helper warps leave it swizzled as TMA would, with cp.async.
"""

from collections.abc import Iterator
from itertools import product

from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper.geometry import ROW_BYTES, UNIT_BYTES, UNITS_IN_A_ROW
from gemmgen.targets.cuda.hopper.layout import FactorBoxes, HopperLayout
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.gpu.hardware import GLOBAL_SPACE
from gemmgen.targets.parts.scope import Scope

_ROWS_IN_A_COPY = WARP // UNITS_IN_A_ROW
_ROWS_IN_A_BRANCH = 32
_MISSING = 1  # A bit in the address of a row that is to be zeros. Any other is aligned.
_NEAR_BITS = (2**32 - 1) * UNIT_BYTES  # Those of an offset that 32 bits hold, counted in units.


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
        self._window = tile.window(part.access)
        self._starts = self._addresses()
        origin, is_usual = self._window.start.address(), Int.of(1, 1)
        for start in self._starts:
            is_usual &= (start - origin & ~_NEAR_BITS).equals(0)
        self._is_usual = warp.tally(is_usual).equals(WARP)
        self._units = [((x - origin) // UNIT_BYTES).to(32) for x in self._starts]

    def _addresses(self) -> list[Int]:
        """Where this lane's rows start. Those past the output repeat the last."""
        layout, axis, lane, window = self._layout, self._part.axis, self._warp.lane(), self._window
        own = lane // _ROWS_IN_A_COPY * self._pitch + lane % _ROWS_IN_A_COPY + self._top
        last, found = self._tile.extent(axis).to(32) - 1, []
        for top in range(0, self._part.boxes * self._part.box, WARP * layout.helpers):
            row = {axis: layout.in_tile(axis, own + top).at_most(last)}
            address, holds = window.at(row).address(), window.holds(row)
            found.append(address if holds is None else holds.select(address, address | _MISSING))
        return found

    def copy(self, hardware: CudaHardware, stage: Pointer, step: Int) -> None:
        """Start to copy a step. A copy of a given size takes several times the instructions, and so
        does a long address. Most steps need neither."""
        part, lane = self._part, self._warp.lane()
        unit, line = lane % UNITS_IN_A_ROW, lane // UNITS_IN_A_ROW + self._top
        own = stage + (part.offset + line * ROW_BYTES + (unit ^ line) * UNIT_BYTES)
        first = step.to(64) * (part.planes * ROW_BYTES)
        left = self._tile.stop("k") * part.access.dtype.size - first
        usual, careful = either(self._is_usual & (left >= part.planes * ROW_BYTES))
        with usual:
            start = self._window.start + (first + unit * UNIT_BYTES)
            for is_inside, rows in self._rows(self._units):
                with when(is_inside):
                    for (top, units), plane in product(rows.items(), range(part.planes)):
                        source = start + units.unsigned() * UNIT_BYTES + plane * ROW_BYTES
                        place = own + (plane * part.plane_bytes + top * ROW_BYTES)
                        hardware.copy(place, source, UNIT_BYTES, None)
        with careful, loop(Int.of(0, 32), part.planes) as plane_number:
            byte = plane_number * ROW_BYTES + unit * UNIT_BYTES
            valid = (left - byte).at_least(0).at_most(UNIT_BYTES)
            further = (valid > 0).select(first + byte, 0)
            for is_inside, rows in self._rows(self._starts):
                with when(is_inside):
                    for top, address in rows.items():
                        size = (address & _MISSING).equals(0).select(valid, 0)
                        source = Pointer.at((address & ~_MISSING) + further, GLOBAL_SPACE)
                        place = own + (plane_number * part.plane_bytes + top * ROW_BYTES)
                        hardware.copy(place, source, UNIT_BYTES, size)

    def _rows(self, held: list[Int]) -> Iterator[tuple[Int, dict[int, Int]]]:
        """Some rows at a time: whether any is in the output, and for each what is `held` for it."""
        part, row = self._part, self._warp.lane() // UNITS_IN_A_ROW
        each = max(_ROWS_IN_A_BRANCH // part.planes, self._pitch)
        for first in range(0, height := part.boxes * part.box, each):
            rows = {}
            for top in range(first, min(first + each, height), self._pitch):
                number, holder = divmod(top // self._pitch * _ROWS_IN_A_COPY, WARP)
                rows[top] = self._warp.fetch(held[number], row + holder)
            place = self._layout.in_tile(part.axis, Int.of(first, 32))
            yield place < self._tile.extent(part.axis).to(32), rows
