"""A consumer warpgroup: multiplies each tile's stages, then applies the epilogue and stores."""

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import IntVariable, either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.config import HopperConfig
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.choose import TMA_ALIGNMENT
from gemmgen.targets.cuda.layout import CONSUMER_WARPS, Layout
from gemmgen.targets.cuda.ring import BARRIER_BYTES, Barrier
from gemmgen.targets.cuda.threads import WARP, WARPS_IN_GROUP, Warp
from gemmgen.targets.cuda.tile_queue import Receiver, Ticket
from gemmgen.targets.cuda.tma_storer import TmaStorer
from gemmgen.targets.cuda.wgmma import BLOCK_ROWS, WARP_ROWS, SharedFactor, Sums
from gemmgen.targets.epilogue import Epilogue, Fragment
from gemmgen.targets.gpu.element_storer import ElementStorer
from gemmgen.targets.scope import Scope
from gemmgen.targets.tail import Share, fill_tails


def step_count(tile: Scope) -> Int:
    return tile.stop("k").divided_up(tile.program.tile["k"]).to(32)


class Consumer:
    def __init__(
        self, scope: Scope, config: HopperConfig, layout: Layout, shared: Pointer, warp: Warp
    ) -> None:
        self._scope, self._program, self._config = scope, scope.program, config
        self._layout, self._shared, self._warp = layout, shared, warp
        self._ring = layout.ring(shared)
        self._number = warp.number - WARPS_IN_GROUP
        group = self._number // WARPS_IN_GROUP
        self._team = group // layout.groups_in_team
        self._top = group % layout.groups_in_team * (layout.row_blocks * BLOCK_ROWS)
        # The first team's first wait, for parity 1, passes at once.
        self._turn_parity = IntVariable(self._team ^ 1, 32)

    def run(self) -> None:
        layout = self._layout
        queue = Receiver(
            layout.queue(self._shared), self._warp, self._scope, self._team, layout.teams
        )
        with queue.each_ticket() as ticket:
            if layout.groups_in_team == 1:
                self._compute(ticket)
            else:
                # Half of a ragged group's last tiles have no rows for the second warpgroup.
                inside, outside = either(self._top < ticket.tile.extent(self._program.down))
                with inside:
                    self._compute(ticket)
                with outside, self._each_stage(ticket) as (_, position):
                    self._release(position)
        self._fill_tails(queue.covered())
        nvvm.cp_async_bulk_wait_group(0, read=True)

    def _compute(self, ticket: Ticket) -> None:
        tile, layout = ticket.tile, self._layout
        sums = [
            [Sums(layout.columns, tile.scalar(x.initial.value)) for x in self._program.products]
            for _ in range(layout.row_blocks)
        ]
        previous = IntVariable(0, 32)
        with self._in_turn(), self._each_stage(ticket) as (step, position):
            self._multiply(sums, self._ring.slot(position))
            # One step stays in flight, so that the tensor cores never wait for this thread.
            nvvm.wgmma_wait_group_sync_aligned(1)
            with when(step > 0):
                self._release(previous.get())
            previous.set(position)
        nvvm.wgmma_wait_group_sync_aligned(0)
        with when(step_count(tile) > 0):
            self._release(previous.get())
        self._finish(tile, sums)

    @contextmanager
    def _each_stage(self, ticket: Ticket) -> Iterator[tuple[Int, Int]]:
        position = IntVariable(ticket.position, 32)
        with loop(0, step_count(ticket.tile)) as step:
            self._ring.wait_until_full(position.get())
            yield step, position.get()
            position.set(self._ring.advance(position.get()))

    def _release(self, position: Int) -> None:
        with when(self._warp.is_leader()):
            self._ring.empty(position).arrive()

    @contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Teams multiply in turn: one that waited a lap early would take another's stage."""
        if self._layout.teams == 1:
            yield
            return
        turns = self._layout.turns(self._shared)
        Barrier(turns + self._team * BARRIER_BYTES).wait(self._turn_parity.get())
        self._turn_parity.set(self._turn_parity.get() ^ 1)
        yield
        with when(self._warp.is_leader()):
            Barrier(turns + (self._team ^ 1) * BARRIER_BYTES).arrive()

    def _multiply(self, sums: list[list[Sums]], stage: Pointer) -> None:
        program, depth = self._program, self._program.tile["k"]

        def factor(access: Access, skipped: Int | int) -> SharedFactor:
            dtype = access.operand.dtype
            start = stage + self._layout.factor_offsets[access] + skipped * (depth * dtype.size)
            return SharedFactor(start, dtype, access.unit_axis == "k")

        nvvm.wgmma_fence_aligned()
        for block, block_sums in enumerate(sums):
            for product, product_sums in zip(program.products, block_sums, strict=True):
                down = factor(product.factor(program.down), self._top + block * BLOCK_ROWS)
                product_sums.accumulate(down, factor(product.factor(program.across), 0), depth)
        nvvm.wgmma_commit_group_sync_aligned()

    def _finish(self, tile: Scope, sums: list[list[Sums]]) -> None:
        layout, program, width = self._layout, self._program, self._layout.slab_width
        epilogue = Epilogue(tile, self._config.paired_reads)
        last = tile.extent(program.down).to(32) - 1, tile.extent(program.across).to(32) - 1
        own_buffers = layout.buffers_offset + self._number * (layout.buffers * layout.buffer_bytes)
        storer = (
            TmaStorer(tile, layout, self._warp, self._shared + own_buffers)
            if self._config.storer == "tma"
            else ElementStorer(tile)
        )
        for block, block_sums in enumerate(sums):
            top = self._top + self._number % WARPS_IN_GROUP * WARP_ROWS + block * BLOCK_ROWS
            for left in range(0, layout.columns, width):
                rows, columns = Sums.places(self._warp.lane(), top, left, width)
                values = [product_sums.slab(left, width) for product_sums in block_sums]
                fragment = Fragment(rows, columns, Sums.RUN, values, last)
                if isinstance(storer, TmaStorer):
                    storer.store(top, left, epilogue.apply(fragment))
                else:
                    storer.store(fragment, epilogue.apply(fragment))

    def _fill_tails(self, covered: Int) -> None:
        rows = Share(
            threads.block() * CONSUMER_WARPS + self._number, threads.blocks() * CONSUMER_WARPS
        )
        element = self._program.writes[0].access.operand.dtype.size
        run = TMA_ALIGNMENT // element if self._config.storer == "tma" else 1
        fill_tails(self._scope, covered, rows, Share(self._warp.lane(), WARP), run)
