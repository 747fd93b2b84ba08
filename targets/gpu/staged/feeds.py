"""The two ways in which a block runs through a tile's k steps."""

from collections.abc import Callable
from typing import NamedTuple

from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.gpu.hardware import Hardware
from gemmgen.targets.gpu.pipeline import run_steps
from gemmgen.targets.gpu.staged.fetcher import Fetcher
from gemmgen.targets.gpu.staged.layout import Layout
from gemmgen.targets.gpu.staged.loader import Loader
from gemmgen.targets.scope import Scope


class Feed(NamedTuple):
    """Gives `multiply` the stage of each of `steps` steps, from the `first`."""

    hardware: Hardware
    layout: Layout
    tile: Scope
    shared: Pointer
    first: Int
    steps: Int
    multiply: Callable[[Pointer], None]

    def by_copies(self, prefetches: bool) -> None:
        hardware, layout, tile = self.hardware, self.layout, self.tile
        loaders = {
            offset: Loader(hardware, layout.threads, tile, access, panel, layout.alignment(access))
            for access, (panel, offset) in layout.panels.items()
        }
        depth = tile.stop("k").to(32)
        for loader in loaders.values() if prefetches else ():
            loader.prefetch(depth)

        def copy(step: Int, stage: Int) -> None:
            k = (self.first + step) * tile.program.tile["k"]
            for offset, loader in loaders.items():
                loader.copy(k, depth - k, self.shared + (stage * layout.stage_bytes + offset))

        def multiply(stage: Int) -> None:
            self.multiply(self.shared + stage * layout.stage_bytes)

        run_steps(hardware, self.steps, layout.stages, copy, multiply)

    def through_registers(self) -> None:
        """With two stages, one barrier a step is enough: no warp can be two steps behind."""
        hardware, layout, tile = self.hardware, self.layout, self.tile
        fetchers = {
            offset: Fetcher(hardware, layout.threads, tile, access, panel, layout.alignment(access))
            for access, (panel, offset) in layout.panels.items()
        }
        step_depth = tile.program.tile["k"]
        start = self.first * step_depth
        # Counted from the start, since the step after the last may not fit in 32 bits.
        depth = (tile.stop("k") - start).at_most(self.steps.to(64) * step_depth).to(32)

        def fetch(k: Int, left: Int) -> None:
            for fetcher in fetchers.values():
                fetcher.fetch(k, left)
            hardware.commit()

        with when(self.steps > 0):
            fetch(start, depth)
            with loop(0, self.steps) as step:
                k, left = start + step * step_depth, depth - step * step_depth
                stage = self.shared + step % layout.stages * layout.stage_bytes
                for offset, fetcher in fetchers.items():
                    fetcher.deposit(k, left, stage + offset)
                hardware.barrier()
                fetch(k + step_depth, left - step_depth)
                self.multiply(stage)
        hardware.barrier()
