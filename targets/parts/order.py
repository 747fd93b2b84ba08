"""The order of one problem's tiles."""

from dataclasses import dataclass, replace

from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.targets.parts.scope import Scope, Span

_TILES_IN_A_RUN = 32  # About as many as the multiprocessors that share one of a chip's caches.


def kept_together(block: Int, blocks: Int, caches: int) -> Int:
    """A block's number, where the chip deals blocks to its `caches` in turn. Each cache gets runs
    of consecutive numbers, whose tiles share their operands. Short runs keep the work even."""
    if caches == 1:
        return block
    inner = block % (caches * _TILES_IN_A_RUN)
    first = block - inner
    run = ((blocks - first) // caches).at_most(_TILES_IN_A_RUN)
    return (inner < run * caches).select(first + inner % caches * run + inner // caches, block)


@dataclass(frozen=True)
class Order:
    """An order of tiles. Tiles are numbered down a band of `band` tile rows and then across it, so
    that tiles with near numbers share their operands in the cache.

    With a `grain` they are elastic: they share a problem's rows evenly, in multiples of that.
    """

    band: int = 1
    grain: int = 0

    def count(self, problem: Scope) -> Int:
        return self.rows(problem) * problem.stop(problem.program.across)

    def place(self, problem: Scope, number: Int) -> Scope:
        down, across = problem.program.down, problem.program.across
        # No memory holds a problem with more tiles than 32 bits count, and 64-bit division is slow.
        number, rows = number.to(32), self.rows(problem).to(32)
        tiles_in_band = problem.stop(across).to(32) * rows.at_most(self.band)
        top = number // tiles_in_band * self.band
        height = (rows - top).at_most(self.band)
        inner = number % tiles_in_band
        tile = problem.at({down: top + inner % height, across: inner // height})
        return replace(tile, span=self._span(tile, rows)) if self.grain else tile

    def rows(self, problem: Scope) -> Int:
        down = problem.program.down
        if not self.grain:
            return problem.stop(down)
        height = problem.arguments.integer(fields.TILE_HEIGHT).to(32)
        return problem.size(down).to(32).divided_up(height).to(64)

    def _span(self, tile: Scope, rows: Int) -> Span:
        down = tile.program.down
        return self.share(Span(Int.of(0, 32), tile.size(down).to(32)), tile.indices[down], rows)

    def share(self, whole: Span, number: Int, count: Int) -> Span:
        """One of `count` parts. There must be a grain for each."""
        grains = whole.height.divided_up(self.grain)
        each, spare = grains // count, grains % count
        top = (number * each + number.at_most(spare)) * self.grain
        height = (number < spare).select(each + 1, each) * self.grain
        return Span(whole.top + top, height.at_most(whole.height - top))
