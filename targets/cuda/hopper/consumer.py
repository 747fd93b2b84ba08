"""A consumer warpgroup: multiplies each tile's stages, then applies the epilogue and stores."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import IntVariable, either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.config import HopperConfig
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hopper.group_tile import GroupTile
from gemmgen.targets.cuda.hopper.layout import CONSUMER_WARPS, Layout
from gemmgen.targets.cuda.hopper.ring import BARRIER_BYTES, Barrier
from gemmgen.targets.cuda.hopper.shapes import BLOCK_ROWS, TMA_ALIGNMENT
from gemmgen.targets.cuda.hopper.tile_queue import Receiver
from gemmgen.targets.cuda.hopper.tma_storer import TmaStorer
from gemmgen.targets.cuda.hopper.wgmma import WARP_ROWS
from gemmgen.targets.cuda.threads import WARP, WARPGROUP, WARPS_IN_GROUP, Warp
from gemmgen.targets.epilogue import Epilogue
from gemmgen.targets.gpu.row_storer import RowStorer
from gemmgen.targets.scope import Scope
from gemmgen.targets.tail import Share, fill_tails

_CACHE_LINE = 128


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
        self._position, self._previous = IntVariable(0, 32), IntVariable(0, 32)
        # The first team's first wait, for parity 1, passes at once.
        self._turn_parity = IntVariable(self._team ^ 1, 32)

    def run(self) -> None:
        layout = self._layout
        queue = Receiver(
            layout.queue(self._shared), self._warp, self._scope, self._team, layout.teams
        )
        with queue.each_ticket() as ticket:
            self._position.set(ticket.position)
            self._prefetch_inputs(ticket.tile)
            self._compute_inside(ticket.tile, layout.row_blocks)
        self._fill_tails(queue.covered())
        nvvm.cp_async_bulk_wait_group(0, read=True)

    def _prefetch_inputs(self, tile: Scope) -> None:
        """The epilogue waits for its loads slab by slab, so the matrices had better be in L2."""
        down, across = self._program.down, self._program.across
        team = self._layout.groups_in_team * WARPGROUP
        for access in self._program.reads:
            if access.unit_axis == across and down in access.axes:
                window, run = tile.window(access), _CACHE_LINE // access.dtype.size
                lines = -(-self._layout.columns // run)
                with loop(threads.thread() % team, tile.extent(down).to(32) * lines, team) as line:
                    column = (line % lines * run).at_most(tile.last()[1])
                    threads.prefetch(window.at({down: line // lines, across: column}))

    def _compute_inside(self, tile: Scope, blocks: int) -> None:
        """Leave out row blocks that lie past the output, as in half of all ragged groups.

        Each count has its own code through to the store. If branches met while the sums were
        still in their registers, ptxas would serialize the wgmmas.
        """
        always_inside = 1 if self._layout.groups_in_team == 1 else 0
        if blocks == always_inside:
            self._compute(tile, blocks)
            return
        last_top = self._top + (blocks - 1) * BLOCK_ROWS
        inside, outside = either(last_top < tile.extent(self._program.down))
        with inside:
            self._compute(tile, blocks)
        with outside:
            self._compute_inside(tile, blocks - 1)

    def _compute(self, tile: Scope, blocks: int) -> None:
        steps, sums = step_count(tile), GroupTile(tile, self._layout, self._top, blocks)
        promotes = self._layout.promoted_columns > 0
        with self._in_turn(), loop(0, steps) as step:
            position = self._position.get()
            self._ring.wait_until_full(position)
            if promotes:
                sums.promote_step(self._ring.slot(position), lambda: self._release(position))
            else:
                sums.start_step(self._ring.slot(position))
                # One step stays in flight, so that the tensor cores never wait for this thread.
                nvvm.wgmma_wait_group_sync_aligned(1)
                with when(step > 0):
                    self._release(self._previous.get())
                self._previous.set(position)
            self._position.set(self._ring.advance(position))
        if not promotes:
            nvvm.wgmma_wait_group_sync_aligned(0)
            with when(steps > 0):
                self._release(self._previous.get())
        self._finish(tile, sums, blocks)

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

    def _finish(self, tile: Scope, sums: GroupTile, blocks: int) -> None:
        layout, width, lane = self._layout, self._layout.slab_width, self._warp.lane()
        own_buffers = layout.buffers_offset + self._number * (layout.buffers * layout.buffer_bytes)
        buffers = self._shared + own_buffers
        top = self._top + self._number % WARPS_IN_GROUP * WARP_ROWS
        slabs = [(block, x) for block in range(blocks) for x in range(0, layout.columns, width)]
        if self._config.storer == "tma":
            epilogue = Epilogue(tile, self._config.paired_reads)
            storer, last = TmaStorer(tile, layout, self._warp, buffers), tile.last()
            for block, left in slabs:
                row, slab = (
                    top + block * BLOCK_ROWS,
                    sums.fragment(block, left, width, (0, 1), lane),
                )
                placed = replace(
                    slab, rows=[row + x for x in slab.rows], left=slab.left + left, last=last
                )
                storer.store(row, left, slab, epilogue.apply(placed))
            storer.finish()
        elif slabs:
            halves = [
                sums.fragment(*slab, width, [half], lane) for slab in slabs for half in range(2)
            ]

            def corner(number: Int) -> tuple[Int, Int]:
                slab, across = number // 2, layout.columns // width
                return (
                    top + slab // across * BLOCK_ROWS + number % 2 * layout.slab.rows,
                    slab % across * width,
                )

            RowStorer(tile, self._warp, layout.slab, buffers).store(halves, corner)

    def _fill_tails(self, covered: Int) -> None:
        rows = Share(
            threads.block() * CONSUMER_WARPS + self._number, threads.blocks() * CONSUMER_WARPS
        )
        run_bytes = TMA_ALIGNMENT if self._config.storer == "tma" else 0
        fill_tails(self._scope, covered, rows, Share(self._warp.lane(), WARP), run_bytes)
