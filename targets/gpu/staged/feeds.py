"""The two ways in which a block runs through a tile's k steps."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from gemmgen.dialects.control import IntVariable, either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.gpu.staged.loader import Loader
from gemmgen.targets.gpu.staged.relay import Relay, general_fetcher
from gemmgen.targets.gpu.staged.step_scales import StepScales
from gemmgen.targets.gpu.staged.warp_tile import WarpTile
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.steps import Steps, depth_left

_CopyLater = Callable[[Int, Pointer], None]
"""Copies a step after the one that went first, if there is one of that number, to a stage."""


class Feed(NamedTuple):
    """Adds `steps` steps, from the `first`, to the `sums` of a warp that `is_busy`."""

    layout: StagedLayout
    tile: Scope
    shared: Pointer
    first: Int
    steps: Int
    scales: StepScales
    sums: WarpTile
    is_busy: Int

    def by_copies(self) -> None:
        """Run the steps with asynchronous copies. The last, which k may not fill, goes first. So
        the main loop has no branch, and the assembler can spread its copies among the
        arithmetic."""
        # A segment with no steps may have no member to look up.
        with when(self.steps > 0) if self.tile.program.is_joined else nullcontext():
            self._run_ring()

    def _run_ring(self) -> None:
        hardware, layout, tile, steps = self.layout.hardware, self.layout, self.tile, self.steps
        step_depth, ahead = tile.program.tile["k"], layout.stages - 1
        copy_later = self._start_segment() if tile.program.is_joined else self._start_product()
        filling = IntVariable(1, 32)

        def copy(step: Int) -> None:
            copy_later(step, self._stage(filling.get()))
            hardware.commit()
            filling.set(self._after(filling.get()))

        def meet(step: Int) -> None:
            self.scales.deposit(step)
            hardware.wait(ahead - 1)
            hardware.meet(layout.threads)
            self.scales.fetch((self.first + step) * step_depth)

        # An idle warp stays in the loop that fills the ring.
        with loop(0, self.is_busy.select(0, steps) + (ahead - 1)) as step:
            with when(step >= ahead - 1):
                meet(step - (ahead - 1))
            copy(step)
        pipeline = self.sums.pipelined(self.shared) if layout.config.pipelined else nullcontext()
        with when(self.is_busy), pipeline, loop(0, steps) as step:
            meet(step)
            stage = self._stage(self._after(filling.get()))
            self.sums.multiply_reading_ahead(stage, step, lambda: copy(step + (ahead - 1)))
        hardware.wait(0)
        hardware.barrier()

    def _start_product(self) -> _CopyLater:
        layout, tile, steps = self.layout, self.tile, self.steps
        loaders = self._loaders(tile)
        depth, step_depth = tile.stop("k").to(32), tile.program.tile["k"]
        with when(steps > 0):
            k = (self.first + steps - 1) * step_depth
            for offset, loader in loaders.items():
                loader.copy(k, depth - k, self.shared + offset)
            self.scales.fetch(k)
        layout.hardware.commit()
        for loader in loaders.values() if layout.config.prefetches else ():
            loader.prefetch(depth)

        def copy_later(step: Int, stage: Pointer) -> None:
            k = (self.first + step) * step_depth
            for offset, loader in loaders.items():
                loader.copy_if(step < steps - 1, k, stage + offset)

        return copy_later

    def _start_segment(self) -> _CopyLater:
        """Copy a segment's first step, and return what copies the later ones. Any step may end a
        member, so they go in order. The ring stays full between members."""
        along_k = Steps(self.tile, self.first)

        def copy_later(step: Int, stage: Pointer) -> None:
            exists = step < self.steps - 1
            # A small tile has too little arithmetic to hide copies of nothing.
            with nullcontext() if self.layout.config.pipelined else when(exists):
                here = along_k.here()
                k, depth = here.indices["k"].to(32), depth_left(here).to(32)
                for offset, loader in self._loaders(here).items():
                    loader.copy_if(exists, k, stage + offset, depth)
                along_k.advance()

        copy_later(Int.of(-1, 32), self.shared)
        self.layout.hardware.commit()
        return copy_later

    def _loaders(self, product: Scope) -> dict[int, Loader]:
        panels = self.layout.panels.items()
        return {offset: Loader(self.layout, product, x) for x, (_, offset) in panels}

    def _stage(self, number: Int) -> Pointer:
        return self.shared + number * self.layout.stage_bytes

    def _after(self, number: Int) -> Int:
        return number.equals(self.layout.stages - 1).select(0, number + 1)

    def through_registers(self) -> None:
        """Run the steps in order, each fetched while the one before is multiplied. One barrier for
        each is enough: no warp can be two behind."""
        hardware, layout, tile = self.layout.hardware, self.layout, self.tile
        if tile.program.is_joined:
            self._segment_through_registers()
            return
        relay = Relay(layout, tile, self.first, self.steps, self.scales)
        # Else each step would test the condition anew.
        busy_steps = hardware.late(self.is_busy.select(self.steps, 0))
        place = IntVariable(0, 32)
        with when(self.steps > 0):
            relay.start(self.shared)
            with loop(0, self.steps) as step:
                stage = self.shared + place.get()
                place.set(place.get() ^ layout.stage_bytes)
                relay.pass_on(step, stage, self.shared + place.get())
                with when(step < busy_steps):
                    self.sums.multiply(stage, step)
        hardware.barrier()

    def _segment_through_registers(self) -> None:
        hardware, along_k = self.layout.hardware, Steps(self.tile, self.first)
        panels = self.layout.panels.items()
        fetchers = {offset: general_fetcher(self.layout, self.tile, x) for x, (_, offset) in panels}

        def aimed() -> tuple[Int, Int]:
            here = along_k.here()
            for fetcher in fetchers.values():
                fetcher.aim(here)
            return here.indices["k"].to(32), depth_left(here).to(32)

        def fetch(step: Int) -> None:
            with when(step < self.steps):
                k, left = aimed()
                for offset, fetcher in fetchers.items():
                    fetcher.fetch(k, left, self._stage(step % self.layout.stages) + offset)

        fetch(Int.of(0, 32))
        with loop(0, self.steps) as step:
            stage, (k, left) = self._stage(step % self.layout.stages), aimed()
            arms = either(left < self.tile.program.tile["k"])
            for arm, cuts in zip(arms, (True, False), strict=True):
                with arm:
                    for offset, fetcher in fetchers.items():
                        fetcher.deposit(k, left, stage + offset, cuts)
            hardware.barrier()
            along_k.advance()
            fetch(step + 1)
            with when(self.is_busy):
                self.sums.multiply(stage, step)
        hardware.barrier()
