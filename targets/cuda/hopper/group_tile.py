"""A warpgroup's share of a tile: blocks of 64 rows, whose sums stay in registers."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hopper import wgmma
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, ROW_BYTES
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.wgmma import Accumulator, SharedFactor
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.scope import Scope


class GroupTile:
    """The sums of the first `blocks` of rows of a team's `group`th warpgroup. Each block has an
    Accumulator for each of the layout's `side_by_side` sets of products."""

    def __init__(
        self,
        tile: Scope,
        layout: HopperLayout,
        shared: Pointer,
        group: Int,
        blocks: int,
        initial: Sequence[ir.Value],
    ) -> None:
        self._program, self._layout, self._group = tile.program, layout, group
        self._shared = shared
        starts = dict(zip(self._program.products, initial, strict=True))
        registers = [
            [starts[x] for x in products for _ in range(layout.product_columns // 2)]
            for products in layout.side_by_side
        ]
        self.sums = [list(map(Accumulator, registers)) for _ in range(blocks)]
        unset = llvm.mlir_undef(initial[0].type)
        promoted = layout.promoted_columns // 2
        self._partial = Accumulator([unset] * promoted) if promoted else None

    def start_step(self, stage: Int, columns: int | None) -> None:
        """Start a stage's wgmmas, in all columns or the first so many."""
        nvvm.wgmma_fence_aligned()
        for sums, left, right in self._multiplications(stage) if columns != 0 else ():
            sums.accumulate(left, right, columns or 0)
        nvvm.wgmma_commit_group_sync_aligned()

    def promote_step(self, stage: Int, release: Callable[[], None]) -> None:
        assert self._partial
        multiplications = self._multiplications(stage)
        for number, (sums, rows, columns) in enumerate(multiplications, 1):
            is_last = number == len(multiplications)
            sums.promote(self._partial, rows, columns, release if is_last else lambda: None)
        if not multiplications:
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

    def _multiplications(self, stage: Int) -> list[tuple[Accumulator, SharedFactor, SharedFactor]]:
        layout = self._layout
        whole = {
            access: SharedFactor.at(self._shared, access.dtype, access.unit_axis == "k").after(
                stage * (layout.stage_bytes // ROW_BYTES) + offset // ROW_BYTES
            )
            for access, _, offset, *_ in layout.parts
        }
        return [
            (
                sums,
                whole[first.factor(layout.row_axis)].after(
                    (block * layout.groups_in_team + self._group) * BLOCK_ROWS
                ),
                whole[first.factor(layout.column_axis)],
            )
            for block, block_sums in enumerate(self.sums)
            for sums, (first, *_) in zip(block_sums, layout.side_by_side, strict=True)
        ]
