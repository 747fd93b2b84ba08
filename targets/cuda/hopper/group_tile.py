"""A warpgroup's share of a tile: blocks of 64 rows, whose sums stay in registers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from gemmgen.dialects import types
from gemmgen.dialects.control import loop
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda.hopper import wgmma
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, DEPTH_BYTES, ROW_BYTES
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.sum_scales import SumScales
from gemmgen.targets.cuda.hopper.wgmma import (
    LANES_IN_A_ROW,
    WARP_ROWS,
    Accumulator,
    RegisterFactor,
    Rows,
    SharedFactor,
)
from gemmgen.targets.cuda.hopper.widened_rows import WidenedRows
from gemmgen.targets.cuda.threads import WARPS_IN_GROUP, Warp
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.scope import Scope

_WIDENED_AT_ONCE = 64  # Along k, for one block of rows. That takes 16 registers.


class GroupTile:
    """The sums of the first `blocks` of rows of a team's `group`th warpgroup. Each block has an
    Accumulator for each of the layout's `side_by_side` sets of products."""

    def __init__(
        self,
        tile: Scope,
        layout: HopperLayout,
        shared: Pointer,
        warp: Warp,
        group: Int,
        blocks: int,
        initial: Sequence[ir.Value],
    ) -> None:
        self._program, self._layout, self._group = tile.program, layout, group
        self._tile, self._shared, self._warp = tile, shared, warp
        starts = dict(zip(self._program.products, initial, strict=True))
        registers = [
            [starts[x] for x in products for _ in range(layout.product_columns // 2)]
            for products in layout.side_by_side
        ]
        self.sums = [list(map(Accumulator, registers)) for _ in range(blocks)]
        is_integer = self._program.products[0].factors[0].dtype == DType.INT8
        unset = llvm.mlir_undef(types.integer(32) if is_integer else initial[0].type)
        promoted = layout.promoted_columns // 2
        self._partial = Accumulator([unset] * promoted) if promoted else None

    def start_step(self, stage: Int, columns: int | None, release_last: Callable[[], None]) -> None:
        """Start a stage's wgmmas, in all columns or the first so many. Some stay in flight, so that
        the tensor cores never wait for this thread. Rows in registers go in pieces, so that one is
        loaded while the last is multiplied."""
        depth = length = self._program.tile["k"]
        if self._layout.has_rows_in_registers:
            blocks = self._layout.row_blocks * len(self._program.factors(self._layout.row_axis))
            length = min(depth // 2, _WIDENED_AT_ONCE // min(blocks, 2))
        for first in range(0, depth, length):
            self._start(stage, first, length, columns)
            nvvm.wgmma_wait_group_sync_aligned(1)
            if first == 0:
                release_last()

    def add_short_step(self, stage: Int, columns: int | None, inside: Int) -> None:
        """Add a step of widened rows of which only so much is inside k, a piece at a time."""
        length = _WIDENED_AT_ONCE // 2
        with loop(0, inside, length) as first:
            self._start(stage, first, length, columns, inside - first)
            nvvm.wgmma_wait_group_sync_aligned(0)

    def _start(
        self, stage: Int, k: Int | int, length: int, columns: int | None, inside: Int | None = None
    ) -> None:
        multiplications = self._multiplications(stage, k, length, inside) if columns != 0 else []
        nvvm.wgmma_fence_aligned()
        for sums, left, right in multiplications:
            sums.accumulate(left, right, columns or 0)
        nvvm.wgmma_commit_group_sync_aligned()

    def pin(self) -> None:
        for each in (x for block in self.sums for x in block):
            each.pin()

    def promote_step(self, stage: Int, release: Callable[[], None]) -> None:
        """Add a step, a chunk of k at a time if its scales change within it."""
        assert self._partial
        layout, depth = self._layout, self._program.tile["k"]
        length = min((x.chunk for x in layout.scale_tables), default=depth)
        sets = [(block, x) for block in range(len(self.sums)) for x in layout.side_by_side]
        is_released = False
        for k in range(0, depth, length):
            each = zip(sets, self._multiplications(stage, k, length), strict=True)
            for (block, products), (sums, rows, columns) in each:
                is_released = k + length == depth and (block, products) == sets[-1]
                if not layout.config.scaled:
                    sums.promote(self._partial, rows, columns, release if is_released else _pass)
                    continue
                start, lane = layout.scales(self._shared, stage), self._warp.lane()
                row = self._top(block) + self._row_in_block()
                scales = SumScales(layout, products, start, row, lane, k)
                is_released &= not scales.is_needed
                done = release if is_released else _pass
                sums.promote(self._partial, rows, columns, done, scales.add)
        if not is_released:
            self._warp.sync()
            release()

    def fragment(
        self, block: int, left: int, width: int, rows: Sequence[int], lane: Int
    ) -> Fragment:
        """The sums of a slab of the warp, in some of the thread's two `rows`. Its places count from
        the corner of what those rows hold."""
        layout, spread = self._layout, self._program.width(self._program.across)
        sums: list[ir.Value] = [
            each.slab(number * layout.product_columns + left * spread, width * spread, rows)
            for each, products in zip(self.sums[block], layout.side_by_side, strict=True)
            for number in range(len(products))
        ]
        own, first, columns = wgmma.places(lane, 0, 0, width * spread)
        return Fragment(own[: len(rows)], first, columns, wgmma.RUN, sums).unwoven(self._program)

    def _top(self, block: int) -> Int:
        """The first row of one of this warpgroup's blocks, in the stage."""
        return (block * self._layout.groups_in_team + self._group) * BLOCK_ROWS

    def _row_in_block(self) -> Int:
        warp = self._warp
        return warp.number % WARPS_IN_GROUP * WARP_ROWS + warp.lane() // LANES_IN_A_ROW

    def _multiplications(
        self, stage: Int, k: Int | int, length: int, inside: Int | None = None
    ) -> list[tuple[Accumulator, Rows, SharedFactor]]:
        """The sums and factors of each wgmma in a piece of a step. Where rows come from registers,
        this loads them."""
        layout, parts = self._layout, {x.access: x for x in self._layout.parts}
        size = self._program.products[0].factors[0].dtype.size
        plane, first = k // (ROW_BYTES // size), k % (ROW_BYTES // size)
        start = first if isinstance(first, int) else 0
        depths = range(start, start + length, DEPTH_BYTES // size)

        def in_place(access: Access) -> SharedFactor:
            part = parts[access]
            is_along_k = access.unit_axis == "k" or part in layout.transposed
            lines = stage * (layout.stage_bytes // ROW_BYTES) + part.offset // ROW_BYTES
            lines += plane * (part.plane_bytes // ROW_BYTES)
            whole = SharedFactor.at(self._shared, access.dtype, is_along_k).after(lines)
            return replace(whole, part=depths) if isinstance(first, int) else whole.deeper(first)

        @cache
        def rows(access: Access, block: int) -> Rows:
            part, top = parts[access], self._top(block)
            if access.widening:
                own = WidenedRows(self._tile, layout, self._shared, self._warp, part, stage, top)
                return RegisterFactor(own.words(k, length, inside), depths, access.dtype)
            if not part.is_misturned or part in layout.transposed:
                return in_place(access).after(top)
            offset = stage * layout.stage_bytes + (top * ROW_BYTES + part.offset)
            row, lane = self._row_in_block(), self._warp.lane()
            return RegisterFactor.load(self._shared + offset, row, lane, depths)

        return [
            (sums, rows(x.factor(layout.row_axis), block), in_place(x.factor(layout.column_axis)))
            for block, block_sums in enumerate(self.sums)
            for sums, (x, *_) in zip(block_sums, layout.side_by_side, strict=True)
        ]


def _pass() -> None:
    pass
