"""The epilogue's vectors, such as a bias, wait in a few registers while the tile is multiplied.

So no slab waits for a load, and none needs registers for addresses.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.wgmma import LANES_IN_A_ROW, RUN
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.parts.scope import Scope


class HeldVectors:
    """One warp's vectors, given the thread's `rows` in each block, along wgmma's rows.

    A thread holds its own elements of a vector along those rows. One along wgmma's columns is dealt
    to the lanes in runs, which they pass round.
    """

    def __init__(
        self, tile: Scope, layout: HopperLayout, warp: Warp, rows: Sequence[Sequence[Int]]
    ) -> None:
        self._tile, self._layout, self._warp, self._rows = tile, layout, warp, rows
        self._run = RUN // tile.program.width(layout.column_axis)
        self._own: dict[Access, list[list[ir.Value]]] = {}
        self._dealt: dict[Access, list[list[ir.Value]]] = {}
        for access in layout.held:
            if layout.column_axis in access.axes:
                firsts = range(0, layout.columns, WARP * self._run)
                self._dealt[access] = [self._load_run(access, x) for x in firsts]
            else:
                axis = layout.row_axis
                self._own[access] = [[self._load(access, axis, x) for x in y] for y in rows]

    def slab(self, block: int, left: int, width: int) -> dict[Access, list[list[ir.Value]]]:
        """The thread's elements in some of wgmma's columns, in order, for each of its rows."""
        firsts = range(left, left + width, LANES_IN_A_ROW * self._run)
        found = {
            access: [[x] * (len(firsts) * self._run) for x in held[block]]
            for access, held in self._own.items()
        }
        for access, held in self._dealt.items():
            row = [x for first in firsts for x in self._fetch(held, first // self._run)]
            found[access] = [row] * len(self._rows[block])
        return found

    def _load(self, access: Access, axis: str, place: Int, width: int = 1) -> ir.Value:
        """An element or a run of a vector. Clamping needs no branch. An aligned run that starts
        inside stays in its page."""
        window, last = self._tile.window(access), self._tile.extent(axis).to(32) - 1
        position = {axis: place.at_most(last & -width)}
        return window.masked(
            position, window.load(window.at(position), width if width > 1 else None)
        )

    def _load_run(self, access: Access, first: int) -> list[ir.Value]:
        """The lane's run, or its elements. Joining those now would wait for their loads."""
        axis, place = self._layout.column_axis, self._warp.lane() * self._run + first
        if self._layout.config.paired_reads and access.unit_axis == axis and self._run > 1:
            pair = self._load(access, axis, place, self._run)
            return [vectors.lane(pair, i) for i in range(self._run)]
        return [self._load(access, axis, place + i) for i in range(self._run)]

    def _fetch(self, held: list[list[ir.Value]], number: int) -> list[ir.Value]:
        """The thread's own among the four runs that start with this one."""
        run = vectors.from_lanes(held[number // WARP])
        bits = Int(llvm.bitcast(types.integer(self._run * run.type.element_type.width), run))
        source = self._warp.lane() % LANES_IN_A_ROW + number % WARP
        fetched = self._warp.fetch(bits.to(max(bits.bits, 32)), source).to(bits.bits)
        return [vectors.lane(llvm.bitcast(run.type, fetched.value), i) for i in range(self._run)]
