"""A consumer warpgroup: multiplies each tile's stages, then applies the epilogue and stores."""

from collections.abc import Sequence
from functools import partial

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import IntVariable, either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hopper.geometry import TMA_ALIGNMENT, heights
from gemmgen.targets.cuda.hopper.group_tile import GroupTile
from gemmgen.targets.cuda.hopper.held_vectors import HeldVectors
from gemmgen.targets.cuda.hopper.input_steps import InputSteps
from gemmgen.targets.cuda.hopper.layout import CONSUMER_WARPS, HopperLayout
from gemmgen.targets.cuda.hopper.ring import Cursor
from gemmgen.targets.cuda.hopper.slabs import Slabs
from gemmgen.targets.cuda.hopper.tile_queue import Receiver
from gemmgen.targets.cuda.hopper.transposing_storer import TransposingStorer
from gemmgen.targets.cuda.hopper.wgmma import LANES_IN_A_ROW, WARP_ROWS
from gemmgen.targets.cuda.threads import WARP, WARPGROUP, WARPS_IN_GROUP, Warp, fence_async_proxy
from gemmgen.targets.gpu.finishing import sums_of
from gemmgen.targets.gpu.geometry import LINE
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import Slice, finish_or_leave, initial_sums, own_steps
from gemmgen.targets.parts.tail import Share, fill_tails


class Consumer:
    def __init__(self, scope: Scope, layout: HopperLayout, shared: Pointer, warp: Warp) -> None:
        self._scope, self._program, self._config = scope, scope.program, layout.config
        self._layout, self._shared, self._warp = layout, shared, warp
        self._ring = layout.ring(shared)
        self._number = warp.number - WARPS_IN_GROUP
        group = self._number // WARPS_IN_GROUP
        self._team, self._group = group // layout.groups_in_team, group % layout.groups_in_team
        self._cursor, self._previous = Cursor(self._ring), IntVariable(0, 32)
        self._steps = IntVariable(0, 32)
        self._slice: Slice | None = None
        # The first team's first wait, for parity 1, passes at once.
        self._turn_parity = IntVariable(self._team ^ 1, 32)

    def run(self) -> None:
        layout, is_elastic, storer = self._layout, self._config.elastic, None
        tickets = layout.queue(self._shared)
        queue = Receiver(tickets, self._warp, self._scope, self._config, self._team, layout.teams)
        if is_elastic:
            storer = TransposingStorer(layout, self._warp, self._number, self._shared)
        with queue.each_ticket() as ticket:
            self._cursor.move_to(ticket.position)
            self._steps.set(ticket.steps)
            self._slice = ticket.slice
            self._prefetch_inputs(ticket.tile)
            if storer:
                self._compute_elastic(ticket.tile, storer)
            else:
                self._compute_inside(ticket.tile, layout.row_blocks)
        self._fill_tails(queue.covered())
        nvvm.cp_async_bulk_wait_group(0, read=True)

    def _prefetch_inputs(self, tile: Scope) -> None:
        """Bring into L2 the matrices that the epilogue reads itself, and waits for slab by slab."""
        down, across = self._program.down, self._program.across
        team = self._layout.groups_in_team * WARPGROUP
        for access in self._program.reads:
            if (
                access.unit_axis == across
                and down in access.axes
                and access not in self._layout.loaded
            ):
                window, run = tile.window(access), LINE // access.dtype.size
                lines = -(-self._program.tile[across] // run)
                with loop(threads.thread() % team, tile.extent(down).to(32) * lines, team) as line:
                    column = (line % lines * run).at_most(tile.last()[1])
                    threads.prefetch(window.at({down: line // lines, across: column}))

    def _compute_inside(self, tile: Scope, blocks: int) -> None:
        """Leave out row blocks that lie past the output, as in half of all ragged groups.

        Each count has its own code through to the store. If branches met while the sums were
        still in their registers, ptxas would serialize the wgmmas.
        """
        if blocks == self._layout.least_blocks:
            self._compute(tile, blocks)
            return
        inside, outside = either(self._is_inside(tile, blocks - 1))
        with inside:
            self._compute(tile, blocks)
        with outside:
            self._compute_inside(tile, blocks - 1)

    def _compute(self, tile: Scope, blocks: int) -> None:
        layout, sums = self._layout, self._initial(tile, blocks)
        buffers = layout.buffers_offset + self._number * (layout.buffers * layout.buffer_bytes)
        vectors = self._vectors(tile, blocks)
        self._await_turn()
        self._multiply(tile, sums)
        self._drain()
        matrices = InputSteps(layout, self._warp, self._cursor, self._release, blocks)
        slabs = Slabs(tile, self._slice, layout, self._warp, sums, self._top(0))
        slabs.store(self._shared + buffers, vectors, matrices)
        matrices.finish()

    def _compute_elastic(self, tile: Scope, storer: TransposingStorer) -> None:
        """Compute an elastic tile. A wgmma's width is fixed, so each height has its own loop."""
        layout, height = self._layout, tile.extent(self._program.down).to(32)
        sums = self._initial(tile, layout.row_blocks)
        # Constants would be put into their registers only after the loops, among the wgmmas.
        sums.pin()

        def among(widths: Sequence[int]) -> None:
            if len(widths) == 1:
                self._multiply(tile, sums, widths[0])
                return
            half = len(widths) // 2
            lower, higher = either(needed <= widths[half - 1])
            with lower:
                among(widths[:half])
            with higher:
                among(widths[half:])

        needed = self._is_inside(tile, 0).select(height, 0)
        vectors = self._vectors(tile, layout.row_blocks)
        self._await_turn()
        among(
            [0] * (not layout.least_blocks)
            + list(heights(layout.columns, layout.has_rows_in_registers, layout.widens))
        )
        self._drain()
        matrices = InputSteps(layout, self._warp, self._cursor, self._release, layout.row_blocks)

        def store() -> None:
            for block, own in enumerate(sums.sums):
                top = layout.top(block, self._group)
                storer.store(tile, top, own, partial(vectors.slab, block), matrices)

        def leave(place: Int) -> None:
            start = sums_of(tile, place, layout.set_up_workspace)
            for block, own in enumerate(sums.sums):
                storer.leave(tile, layout.top(block, self._group), own, start)

        finish_or_leave(tile, self._slice, store, leave)

    def _is_inside(self, tile: Scope, block: int) -> Int:
        layout = self._layout
        return (
            layout.top(block, self._group) < tile.extent(layout.row_axis).to(32) * layout.row_width
        )

    def _top(self, block: int) -> Int:
        """The first of this warp's rows in a block."""
        return self._layout.top(block, self._group) + self._number % WARPS_IN_GROUP * WARP_ROWS

    def _vectors(self, tile: Scope, blocks: int) -> HeldVectors:
        width, own = self._layout.row_width, self._warp.lane() // LANES_IN_A_ROW
        sides = range(0, WARP_ROWS // width, WARP_ROWS // 2)
        rows = [[self._top(block) // width + own + x for x in sides] for block in range(blocks)]
        return HeldVectors(tile, self._layout, self._warp, rows)

    def _initial(self, tile: Scope, blocks: int) -> GroupTile:
        initial = initial_sums(tile, self._slice)
        return GroupTile(tile, self._layout, self._shared, self._warp, self._group, blocks, initial)

    def _multiply(self, tile: Scope, sums: GroupTile, columns: int | None = None) -> None:
        layout, steps, depth = self._layout, self._steps.get(), self._program.tile["k"]
        promotes, inside = layout.promoted_columns > 0, self._widened_depth(tile)
        whole = steps if inside is None else steps.at_most(inside // depth)
        with loop(0, whole) as step:
            stage = self._next_stage()
            if promotes:
                sums.promote_step(stage, lambda: self._release(stage))
            else:
                sums.start_step(stage, columns, lambda: self._release_previous(step))
                self._previous.set(stage)
        if inside is not None:
            nvvm.wgmma_wait_group_sync_aligned(0)
            with loop(whole, steps) as step:
                self._release_previous(step)
                self._previous.set(stage := self._next_stage())
                sums.add_short_step(stage, columns, (inside - step * depth).at_least(0))
        self._pass_turn()
        if not promotes:
            nvvm.wgmma_wait_group_sync_aligned(0)

    def _next_stage(self) -> Int:
        stage = self._cursor.index()
        self._cursor.wait_until_ready()
        self._cursor.advance()
        if self._layout.picked:
            # Unlike TMA, cp.async does not write through the proxy that wgmma reads by.
            fence_async_proxy()
        return stage

    def _widened_depth(self, tile: Scope) -> Int | None:
        """How far widened rows reach from the first step. A matrix that is not picked has none."""
        if not self._layout.widens:
            return None
        first = own_steps(tile, self._slice)[0].to(64) * self._program.tile["k"]
        inside = (tile.stop("k") - first).at_least(0).to(32)
        exists = tile.whole(self._program.factors(self._layout.row_axis)[0]).exists
        return inside if exists is None else exists.select(inside, 0)

    def _drain(self) -> None:
        if not self._layout.promoted_columns:
            self._release_previous(self._steps.get())

    def _release_previous(self, step: Int) -> None:
        with when(step > 0):
            self._release(self._previous.get())

    def _release(self, stage: Int) -> None:
        """Free a stage. Every block of a cluster writes into it, so all are told."""
        empty, lane = self._ring.empty(stage), self._warp.lane()
        if self._layout.scale_tables:
            # Each lane has read scales, and racecheck would not take another's arrival for it.
            empty.arrive()
            for other in range(1, self._layout.cluster):
                with when(lane.equals(0)):
                    empty.arrive_in(self._layout.rank() ^ other)
        elif self._layout.cluster == 1:
            with when(self._warp.is_leader()):
                empty.arrive()
        else:
            with when(lane < self._layout.cluster):
                empty.arrive_in(lane)

    def _await_turn(self) -> None:
        """Wait for this team's turn: one that waited a lap early would take another's stage."""
        if self._layout.teams > 1:
            self._layout.turn(self._shared, self._team).wait(self._turn_parity.get())
            self._turn_parity.set(self._turn_parity.get() ^ 1)

    def _pass_turn(self) -> None:
        if self._layout.teams > 1:
            # Were an input step still on its way, the other team could be a lap early at its stage.
            for ahead in range(self._layout.input_steps):
                self._cursor.wait_until_ready(ahead)
            with when(self._warp.is_leader()):
                self._layout.turn(self._shared, self._team ^ 1).arrive()

    def _fill_tails(self, covered: Int) -> None:
        rows = Share(
            threads.block() * CONSUMER_WARPS + self._number, threads.blocks() * CONSUMER_WARPS
        )
        run_bytes = TMA_ALIGNMENT if self._config.storer == "tma" else 0
        fill_tails(self._scope, covered, rows, Share(self._warp.lane(), WARP), run_bytes)
