"""The loader that passes the registers by, in a loop that takes the steps in order."""

from collections.abc import Iterator
from functools import partial

from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu import realign
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.gpu.staged.near_units import (
    NearUnits,
    clamped,
    cut,
    last_unit,
    late_thread,
    late_tile,
)
from gemmgen.targets.parts.scope import Scope


class DirectFetcher:
    """One factor's loader. A warp's lanes can fill only consecutive places. So each takes the unit
    that the swizzle puts in its own, and it is the addresses in memory that are shuffled."""

    def __init__(self, layout: StagedLayout, tile: Scope, access: Access) -> None:
        panel, _ = layout.panels[access]
        self._hardware, self._panel, self._warp = layout.hardware, panel, layout.hardware.warp()
        self._access, self._late_tile = access, partial(late_tile, layout.hardware, tile, access)
        self._rounds = range(0, panel.size, layout.threads * WIDEST_ACCESS)
        self._first = self._warp.number * (self._warp.size * WIDEST_ACCESS)
        units = [panel.held_at(x) for x in self._places(self._hardware.thread())]
        self.near = NearUnits(self._hardware, tile, access, units)

    def fetch_whole(self, k: Int, stage: Pointer) -> None:
        for place, source in zip(self._rounds, self.near.at(k), strict=True):
            self._hardware.copy_in_line(stage + self._first + place, source)

    def fetch(self, k: Int, depth: Int, stage: Pointer) -> None:
        with when(depth > 0):
            tile, access = self._late_tile(), self._access
            step, last = tile.window(access).moved({"k": k}), last_unit(tile, access, depth)
            for place, own in zip(self._rounds, self._places(late_thread(self._warp)), strict=True):
                unit = clamped(self._panel.held_at(own), last)
                self._hardware.copy_in_line(stage + self._first + place, step.at(unit))

    def deposit(self, k: Int, depth: Int, stage: Pointer, cuts: bool) -> None:
        """Finish a step that has arrived. If it `cuts`, each thread clears what must be zeros."""
        if not cuts:
            return
        panel, window = self._panel, self._late_tile().window(self._access)
        for own in self._places(late_thread(self._warp)):
            words, unit = realign.load_words(stage + own), panel.held_at(own)
            left = depth.at_most(panel.sizes["k"]) - unit["k"]
            words = cut(words, left, panel.inner, panel.dtype.size)
            (stage + own).store(window.masked(unit, words), WIDEST_ACCESS)

    def _places(self, thread: Int) -> Iterator[Int]:
        return (thread * WIDEST_ACCESS + x for x in self._rounds)
