"""The hopper kernel: one persistent block on each multiprocessor, whose warps have roles.

A scheduler warp walks the tiles and queues them. A producer warp copies their k steps into a
ring of stages with TMA. Two consumer warpgroups multiply and store them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import IntVariable, either, loop, repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.config import HopperConfig
from gemmgen.model.kernel import TENSOR_MAP_BYTES, Launch, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hopper.consumer import Consumer, step_count
from gemmgen.targets.cuda.hopper.layout import CONSUMER_GROUPS, Layout
from gemmgen.targets.cuda.hopper.ring import BARRIER_BYTES, Barrier
from gemmgen.targets.cuda.hopper.shapes import TMA_ALIGNMENT
from gemmgen.targets.cuda.hopper.tensor_maps import ArrayMap, TableMap
from gemmgen.targets.cuda.hopper.tile_queue import Receiver, Sender, Ticket
from gemmgen.targets.cuda.hopper.wgmma import RUN
from gemmgen.targets.cuda.threads import WARP, WARPGROUP, WARPS_IN_GROUP, Warp
from gemmgen.targets.gpu.hardware import Entries, Entry, Precondition
from gemmgen.targets.scope import Group, Scope
from gemmgen.targets.walkers import gathered_sizes, make_walker

THREADS = (1 + CONSUMER_GROUPS) * WARPGROUP
# Every thread starts with 168 registers, and the first warpgroup gives up what it does not need.
_HELPER_REGISTERS, _CONSUMER_REGISTERS = 56, 224
_PRODUCER_WARP, _SCHEDULER_WARP = 0, 1
# A band's factor is reread by every wave across it, so it must outlast them in the H100's L2.
_ROWS_IN_A_BAND = 1024


def hopper_entries(program: TileProgram, config: HopperConfig, chip: CudaChip) -> Entries:
    layout = Layout(program, config, chip)
    maps = tuple(
        x.description(program.split) for x in layout.maps.values() if isinstance(x, ArrayMap)
    )

    def entry(launch: Launch, body: Callable[[Hopper], None]) -> Entry:
        return Entry(launch, lambda scope, shared: body(Hopper(scope, config, layout, shared)))

    entries = [
        entry(
            Launch("multiply", fields.WORKERS, THREADS, layout.shared_bytes, starts_early=not maps),
            Hopper.multiply,
        )
    ]
    if not maps:
        drafts = WARP * len(layout.maps)
        launch = Launch("describe", fields.SET_UP_BLOCKS, drafts, drafts * TENSOR_MAP_BYTES)
        entries.insert(0, entry(launch, Hopper.describe))
    workspace = Workspace(per_problem=(len(layout.maps) - len(maps)) * TENSOR_MAP_BYTES)
    return Entries(entries, _preconditions(program, config, layout), workspace, maps)


def _preconditions(
    program: TileProgram, config: HopperConfig, layout: Layout
) -> tuple[Precondition, ...]:
    stored = program.outputs()
    needs = [
        Precondition(x.operand.name, TMA_ALIGNMENT, TMA_ALIGNMENT if x in stored else 1)
        for x in layout.maps
    ]
    for access in program.reads if config.paired_reads else ():
        if access.unit_axis == program.across:
            needs.append(Precondition(access.operand.name, RUN * access.dtype.size))
    return tuple(needs)


@dataclass(frozen=True)
class Hopper:
    scope: Scope
    config: HopperConfig
    layout: Layout
    shared: Pointer

    def multiply(self) -> None:
        warp = Warp()
        self._set_up(warp)
        helpers, consumers = either(warp.number < WARPS_IN_GROUP)
        with helpers:
            nvvm.setmaxregister(_HELPER_REGISTERS, nvvm.SetMaxRegisterAction.decrease)
            with when(warp.number.equals(_PRODUCER_WARP)):
                self._produce(warp)
            with when(warp.number.equals(_SCHEDULER_WARP)):
                self._schedule(warp)
        with consumers:
            nvvm.setmaxregister(_CONSUMER_REGISTERS, nvvm.SetMaxRegisterAction.increase)
            Consumer(self.scope, self.config, self.layout, self.shared, warp).run()

    def describe(self) -> None:
        """Before `multiply`, for tables: a lane for each problem, a warp for each map."""
        gather, index = self.scope.program.gather, threads.block() * WARP + threads.thread() % WARP
        assert gather
        nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)
        with when(index < self.scope.stop("p")):
            group = Group(Int.of(0), gathered_sizes(self.scope, gather, index))
            draft = self.shared + threads.thread() * TENSOR_MAP_BYTES
            for box_map in self._table_maps():
                with when((threads.thread() // WARP).equals(box_map.number)):
                    box_map.write(self.scope.at({"p": index}, group), draft)
            nvvm.fence_proxy_release(nvvm.MemScopeKind.GPU)

    def _set_up(self, warp: Warp) -> None:
        layout, thread = self.layout, threads.thread()
        warps_in_team = layout.groups_in_team * WARPS_IN_GROUP
        # The producer reads each ticket too.
        for ring, drainers in (
            (layout.ring(self.shared), warps_in_team),
            (layout.queue(self.shared), warps_in_team + 1),
        ):
            with when(thread < ring.slots):
                ring.initialize(thread, drainers)
        with when(thread < layout.teams):
            Barrier(layout.turns(self.shared) + thread * BARRIER_BYTES).initialize(warps_in_team)
        with when(thread.equals(WARP)):
            for box_map in layout.maps.values():
                if isinstance(box_map, ArrayMap):
                    box_map.prefetch(self.scope)
        nvvm.fence_mbarrier_init()
        nvvm.barrier()

    def _schedule(self, warp: Warp) -> None:
        layout, ring = self.layout, self.layout.ring(self.shared)
        walker = make_walker(self.scope, warp, _ROWS_IN_A_BAND // layout.rows)
        queue = Sender(layout.queue(self.shared), warp)
        number, position, acquired = (
            IntVariable(threads.block()),
            IntVariable(0, 32),
            IntVariable(-1),
        )
        if self._table_maps():
            # The first search overlaps the launch that writes the maps.
            walker.seek(number.get())
            nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
        with repeat_while(lambda: walker.seek(number.get())):
            tile = walker.tile(number.get())
            # This warp runs tiles ahead of the others, so they never wait for a map's fence.
            # A prefetch here would stall the copies in flight.
            with when(tile.indices["p"] > acquired.get()):
                for box_map in self._table_maps():
                    box_map.acquire(tile)
            acquired.set(tile.indices["p"])
            queue.send(Ticket(tile, position.get()))
            position.set(ring.advance(position.get(), step_count(tile)))
            number.set(number.get() + threads.blocks())
        for _ in range(layout.teams):
            queue.close(walker.covered())

    def _produce(self, warp: Warp) -> None:
        layout, ring, program = self.layout, self.layout.ring(self.shared), self.scope.program
        queue = Receiver(layout.queue(self.shared), warp, self.scope, 0, 1)
        position = IntVariable(0, 32)
        with queue.each_ticket() as ticket, loop(0, step_count(ticket.tile)) as step:
            tile = ticket.tile.at({"k": step * program.tile["k"]})
            stage, arrival = ring.slot(position.get()), ring.full(position.get())
            ring.wait_until_empty(position.get())
            with when(warp.is_leader()):
                arrival.arrive_expecting(layout.stage_bytes)
                for access, offset in layout.factor_offsets.items():
                    box_map = layout.maps[access]
                    extent = program.tile[box_map.inner] * access.width(box_map.inner)
                    for box in range(extent // box_map.width):
                        buffer = stage + (offset + box * box_map.box_bytes)
                        box_map.load(tile, {box_map.inner: box * box_map.width}, buffer, arrival)
            position.set(ring.advance(position.get()))

    def _table_maps(self) -> list[TableMap]:
        return [x for x in self.layout.maps.values() if isinstance(x, TableMap)]
