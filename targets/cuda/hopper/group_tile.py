"""A warpgroup's share of a tile: blocks of 64 rows, whose sums stay in registers."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda.hopper import wgmma
from gemmgen.targets.cuda.hopper.layout import Layout
from gemmgen.targets.cuda.hopper.shapes import BLOCK_ROWS
from gemmgen.targets.cuda.hopper.wgmma import SharedFactor, Sums
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.scope import Scope


class GroupTile:
    """Each block has Sums for each of the layout's `side_by_side` sets of products."""

    def __init__(self, tile: Scope, layout: Layout, top: Int, blocks: int) -> None:
        self._program, self._layout, self._top = tile.program, layout, top
        registers = layout.product_columns // 2
        initial = [
            [x for product in products for x in [tile.scalar(product.initial.value)] * registers]
            for products in layout.side_by_side
        ]
        self._sums = [[Sums(each) for each in initial] for _ in range(blocks)]
        unset = llvm.mlir_undef(initial[0][0].type)
        promoted = layout.promoted_columns // 2
        self._partial = Sums([unset] * promoted) if promoted else None

    def start_step(self, stage: Pointer) -> None:
        nvvm.wgmma_fence_aligned()
        for sums, down, across in self._multiplications(stage):
            sums.accumulate(down, across)
        nvvm.wgmma_commit_group_sync_aligned()

    def promote_step(self, stage: Pointer, release: Callable[[], None]) -> None:
        assert self._partial
        multiplications = self._multiplications(stage)
        for number, (sums, down, across) in enumerate(multiplications, 1):
            is_last = number == len(multiplications)
            sums.promote(self._partial, down, across, release if is_last else lambda: None)
        if not multiplications:
            release()

    def fragment(
        self, block: int, left: int, width: int, rows: Sequence[int], lane: Int
    ) -> Fragment:
        """Of a slab of the warp, in some of the thread's two `rows`. It counts from the corner of
        what those rows hold."""
        layout, spread = self._layout, self._program.width(self._program.across)
        sums: list[ir.Value] = [
            each.slab(number * layout.product_columns + left * spread, width * spread, rows)
            for each, products in zip(self._sums[block], layout.side_by_side, strict=True)
            for number in range(len(products))
        ]
        own, first, columns = wgmma.places(lane, 0, 0, width * spread)
        return Fragment(own[: len(rows)], first, columns, wgmma.RUN, sums).unwoven(self._program)

    def _multiplications(self, stage: Pointer) -> list[tuple[Sums, SharedFactor, SharedFactor]]:
        program, layout = self._program, self._layout

        def factor(access: Access) -> SharedFactor:
            start = stage + layout.factor_offsets[access]
            return SharedFactor(start, access.dtype, access.unit_axis == "k")

        return [
            (
                sums,
                factor(first.factor(program.down)).after(self._top + block * BLOCK_ROWS),
                factor(first.factor(program.across)),
            )
            for block, block_sums in enumerate(self._sums)
            for sums, (first, *_) in zip(block_sums, layout.side_by_side, strict=True)
        ]
