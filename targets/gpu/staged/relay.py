"""Brings a tile's steps to shared memory in order, each while the one before is multiplied."""

from collections.abc import Mapping

from gemmgen.dialects.control import either
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu.staged.direct_fetcher import DirectFetcher
from gemmgen.targets.gpu.staged.fetcher import Fetcher, NearFetcher, PlainFetcher
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.gpu.staged.step_scales import StepScales
from gemmgen.targets.gpu.staged.widening_fetcher import WideningFetcher
from gemmgen.targets.parts.scope import Scope

_Fetchers = Mapping[int, Fetcher | DirectFetcher]
"""By the offset of each one's panel."""


def general_fetcher(layout: StagedLayout, tile: Scope, access: Access) -> Fetcher:
    """A fetcher that works out its addresses at each step, and so can follow a segment."""
    return (WideningFetcher if access.widening else PlainFetcher)(layout, tile, access)


def _fetcher(layout: StagedLayout, tile: Scope, access: Access) -> Fetcher | DirectFetcher:
    if layout.is_direct(access):
        return DirectFetcher(layout, tile, access)
    if layout.is_aligned(access) and not (access.widening or "k" in access.picked):
        return NearFetcher(layout, tile, access)
    return general_fetcher(layout, tile, access)


class Relay:
    """The fetchers of `steps` steps, from the `first`.

    Most steps are plain: neither they nor the next need a mask, so aligned factors take a quick
    branch. Warps may differ in that, and meet all the same.
    """

    def __init__(
        self, layout: StagedLayout, tile: Scope, first: Int, steps: Int, scales: StepScales
    ) -> None:
        self._layout, self._hardware = layout, layout.hardware
        self._steps, self._scales, self._step_depth = steps, scales, tile.program.tile["k"]
        self._every = {at: _fetcher(layout, tile, x) for x, (_, at) in layout.panels.items()}
        self._quick = {
            at: x for at, x in self._every.items() if isinstance(x, DirectFetcher | NearFetcher)
        }
        self._start = first * self._step_depth
        # Counted from the start, since the step after the last may not fit in 32 bits.
        self._depth = (tile.stop("k") - self._start).at_most(steps.to(64) * self._step_depth).to(32)
        plain = self._depth // self._step_depth - bool(self._quick)
        for fetcher in self._quick.values():
            plain = fetcher.near.is_near.select(plain, 0)
        self._plain_steps = self._hardware.late(plain)

    def start(self, stage: Pointer) -> None:
        self._fetch(self._every, Int.of(0, 32), stage)
        self._scales.fetch(self._start)
        self._hardware.commit()

    def pass_on(self, step: Int, stage: Pointer, following: Pointer) -> None:
        """Have a step in its stage for all warps, and start to fetch the next."""
        if any(isinstance(x, DirectFetcher) for x in self._quick.values()):
            self._hardware.wait(0)
        plain, other = either(step < self._plain_steps)
        with plain:
            self._deposit(step, stage, cuts=False)
            for offset, fetcher in self._quick.items():
                fetcher.fetch_whole(self._k(step + 1), following + offset)
        with other:
            late = self._hardware.late(step)
            self._deposit(late, stage, cuts=True)
            self._fetch(self._quick, late + 1, following)
        slow = {at: x for at, x in self._every.items() if at not in self._quick}
        self._fetch(slow, step + 1, following)
        self._scales.fetch(self._k((step + 1 < self._steps).select(step + 1, 0)))
        self._hardware.commit()

    def _fetch(self, fetchers: _Fetchers, step: Int, stage: Pointer) -> None:
        for offset, fetcher in fetchers.items():
            fetcher.fetch(self._k(step), self._left(step), stage + offset)

    def _deposit(self, step: Int, stage: Pointer, cuts: bool) -> None:
        for offset, fetcher in self._every.items():
            fetcher.deposit(self._k(step), self._left(step), stage + offset, cuts)
        self._scales.deposit(step)
        self._hardware.meet(self._layout.threads)

    def _k(self, step: Int) -> Int:
        return self._start + step * self._step_depth

    def _left(self, step: Int) -> Int:
        return self._depth - step * self._step_depth
