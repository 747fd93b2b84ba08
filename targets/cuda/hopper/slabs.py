"""Cuts a warp's finished sums into the slabs that its storer takes."""

from dataclasses import replace
from functools import partial
from math import gcd

from gemmgen.dialects import vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hopper.bulk_storer import BulkStorer
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS
from gemmgen.targets.cuda.hopper.group_tile import GroupTile
from gemmgen.targets.cuda.hopper.held_vectors import HeldVectors
from gemmgen.targets.cuda.hopper.input_steps import InputSteps
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.tma_storer import TmaStorer, read_slab
from gemmgen.targets.cuda.hopper.wgmma import LANES_IN_A_ROW, WARP_ROWS
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.gpu.finishing import sums_of, tile_sums
from gemmgen.targets.gpu.reducing import Lanes, SlabReducer
from gemmgen.targets.gpu.row_storer import RowStorer
from gemmgen.targets.parts.epilogue import Epilogue, Fragment, Neighbours
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import Slice, finish_or_leave

_HALF = WARP_ROWS // 2
# The epilogue keeps what it reads for all of a fragment in registers.
_LARGEST_FRAGMENT = 512
_LANES = Lanes(WARP - LANES_IN_A_ROW, LANES_IN_A_ROW - 1)


class Slabs:
    """A warp's sums, whose rows start at `top` in the first block. A slab is named by its block and
    its first column."""

    def __init__(
        self,
        tile: Scope,
        own: Slice | None,
        layout: HopperLayout,
        warp: Warp,
        sums: GroupTile,
        top: Int,
    ) -> None:
        self._tile, self._layout, self._warp, self._sums, self._top = tile, layout, warp, sums, top
        self._slice = own
        self._width, self._lane = layout.slab_width, warp.lane()
        self._pitch = BLOCK_ROWS * layout.groups_in_team * layout.cluster
        lefts = range(0, layout.columns, self._width)
        self._slabs = [(block, left) for block in range(len(sums.sums)) for left in lefts]

    def store(self, buffers: Pointer, held: HeldVectors, matrices: InputSteps) -> None:
        finish = partial(self._finish, buffers, held, matrices)
        finish_or_leave(self._tile, self._slice, finish, self._leave_in_the_workspace)

    def _finish(self, buffers: Pointer, held: HeldVectors, matrices: InputSteps) -> None:
        config = self._layout.config
        if config.storer == "tma":
            self._by_tma(buffers, held, matrices)
        elif config.storer == "bulk":
            self._in_bulk(buffers)
        elif self._slabs:
            self._by_rows(buffers)

    def _leave_in_the_workspace(self, place: Int) -> None:
        own = sums_of(self._tile, place, self._layout.set_up_workspace)
        buffer = tile_sums(self._tile.program)
        for block, left in self._slabs:
            slab = self._sums.fragment(block, left, self._width, (0, 1), self._lane)
            buffer.fill(own + buffer.offset(self._top + block * self._pitch, left), slab)

    def _by_tma(self, buffers: Pointer, held: HeldVectors, matrices: InputSteps) -> None:
        tile = self._tile
        epilogue = Epilogue(tile, self._layout.config.paired_reads)
        storer, last = TmaStorer(tile, self._layout, self._warp, buffers), tile.last()
        for block, left in self._slabs:
            top = self._top + block * self._pitch
            slab = self._sums.fragment(block, left, self._width, (0, 1), self._lane)
            rows = [top + x for x in slab.rows]
            shared = Neighbours(self._warp, LANES_IN_A_ROW, slab.run)
            placed = replace(slab, rows=rows, left=slab.left + left, last=last, neighbours=shared)
            given = matrices.next(partial(read_slab, self._warp, slab))
            for access, by_row in held.slab(block, left, self._width).items():
                firsts = range(0, len(by_row[0]), slab.run)
                runs = [row[first : first + slab.run] for first in firsts for row in by_row]
                given[access] = vectors.from_lanes([x for run in runs for x in run])
            results = epilogue.apply(placed, given)
            epilogue.write_scales(placed, results)
            # First, so that these values need no registers during the stores.
            if every := self._layout.partials:
                columns = [x + i for x in slab.columns for i in range(slab.run)]
                reducer = SlabReducer(tile, every, self._warp, _LANES, top, len(columns))
                reducer.add(placed, results)
                reducer.finish(placed.left, columns)
            storer.store(top, left, slab, results[: len(tile.program.writes)])
        storer.finish()

    def _in_bulk(self, buffers: Pointer) -> None:
        height = self._layout.images.rows
        width = gcd(self._width, _LARGEST_FRAGMENT // height)

        def fragment(block: int, left: int, top: int, first: int) -> Fragment:
            halves = range(top // _HALF, (top + height) // _HALF)
            own = self._sums.fragment(block, left + first, width, halves, self._lane)
            return replace(own, columns=[first + x for x in own.columns])

        # All sums are read before the first branch. MLIR would merge like blocks that read
        # different ones, and so leave them on the stack.
        images = {
            (*slab, top): [fragment(*slab, top, x) for x in range(0, self._width, width)]
            for slab in self._slabs
            for top in range(0, WARP_ROWS, height)
        }
        storer = BulkStorer(self._tile, self._warp, buffers, self._layout.images)
        for (block, left, top), fragments in images.items():
            storer.store(self._top + (block * self._pitch + top), left, fragments)

    def _by_rows(self, buffers: Pointer) -> None:
        halves = [
            self._sums.fragment(*slab, self._width, [half], self._lane)
            for slab in self._slabs
            for half in range(2)
        ]

        def corner(number: Int) -> tuple[Int, Int]:
            slab, across = number // 2, self._layout.columns // self._width
            top = self._top + slab // across * self._pitch + number % 2 * _HALF
            return top, slab % across * self._width

        RowStorer(self._tile, self._warp, self._layout.slab, buffers).store(halves, corner)
