"""The hopper kernel: one persistent block on each multiprocessor, whose warps have roles.

A scheduler warp walks the tiles and queues them. Producer warps copy their k steps into a
ring of stages with TMA. Two spare warps may turn a factor there, or else copy picked rows and load
scales. Two consumer warpgroups multiply and store them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import either, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.config import HopperConfig
from gemmgen.model.kernel import TENSOR_MAP_BYTES, Launch, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper import geometry
from gemmgen.targets.cuda.hopper.claims import Claims, reset_counter
from gemmgen.targets.cuda.hopper.consumer import Consumer
from gemmgen.targets.cuda.hopper.geometry import CONSUMER_GROUPS, TMA_ALIGNMENT
from gemmgen.targets.cuda.hopper.helper import Helper
from gemmgen.targets.cuda.hopper.layout import CONSUMER_WARPS, HopperLayout
from gemmgen.targets.cuda.hopper.producer import FIRST_PRODUCER_WARP, Producer
from gemmgen.targets.cuda.hopper.scheduler import Scheduler
from gemmgen.targets.cuda.hopper.transposer import Transposer
from gemmgen.targets.cuda.hopper.wgmma import RUN
from gemmgen.targets.cuda.threads import WARP, WARPGROUP, WARPS_IN_GROUP, Warp
from gemmgen.targets.gpu.finishing import finishing, tile_sums
from gemmgen.targets.gpu.hardware import Entries, Entry, Precondition
from gemmgen.targets.parts.scan import gathered_sizes
from gemmgen.targets.parts.scope import Group, Scope

THREADS = (1 + CONSUMER_GROUPS) * WARPGROUP
# Every thread starts with 168 registers, and the first warpgroup gives up what it does not need.
_HELPER_REGISTERS, _CONSUMER_REGISTERS = 56, 224
_SCHEDULER_WARP, _PREFETCHING_WARP = 0, WARPS_IN_GROUP - 1


def entries(program: TileProgram, config: HopperConfig, hardware: CudaHardware) -> Entries:
    layout = HopperLayout(program, config, hardware.chip)

    def entry(launch: Launch, body: Callable[[Hopper], None], cluster: int = 1) -> Entry:
        def build(scope: Scope, shared: Pointer) -> None:
            body(Hopper(scope, layout, hardware, shared))

        return Entry(launch, build, cluster=cluster)

    found, workspace = [], layout.set_up_workspace
    if workspace.fixed:
        size = WARP * max(len(layout.table_maps), 1)
        drafts = geometry.PROBLEMS_IN_A_SET_UP_BLOCK * workspace.per_problem
        found.append(entry(Launch("set_up", fields.SET_UP_BLOCKS, size, drafts), Hopper.set_up))
    is_second = bool(found or config.repacked)
    launch = Launch("multiply", fields.WORKERS, THREADS, layout.shared_bytes, is_second)
    found.append(entry(launch, Hopper.multiply, config.cluster))
    if config.sliced:
        found.append(finishing(program, hardware, layout.order, workspace))
        workspace = Workspace(workspace.per_problem, tile_sums(program).size, workspace.fixed)
    maps = tuple(x.description(program.split) for x in layout.array_maps)
    return Entries(found, _preconditions(program, layout), workspace, maps, layout.partials)


def _preconditions(program: TileProgram, layout: HopperLayout) -> tuple[Precondition, ...]:
    stored = program.outputs()
    needs = [
        Precondition(x.operand.name, TMA_ALIGNMENT, TMA_ALIGNMENT if x in stored else 1)
        for x in (*layout.maps, *(part.access for part in layout.picked))
    ]
    for access in program.reads if layout.config.paired_reads else ():
        if access.unit_axis == program.across:
            needs.append(Precondition(access.operand.name, RUN * access.dtype.size))
    return tuple(needs)


@dataclass(frozen=True)
class Hopper:
    scope: Scope
    layout: HopperLayout
    hardware: CudaHardware
    shared: Pointer

    def multiply(self) -> None:
        warp = Warp()
        role = self.scope, self.layout, self.shared, warp
        if self.layout.config.sliced:
            self.hardware.let_next_launch_start()
        helpers, consumers = either(warp.number < WARPS_IN_GROUP)
        with helpers:
            nvvm.setmaxregister(_HELPER_REGISTERS, nvvm.SetMaxRegisterAction.decrease)
            scheduler, others = either(warp.number.equals(_SCHEDULER_WARP))
            with scheduler:
                Scheduler(*role).run(self.hardware, self._meet)
            with others:
                with when(warp.number.equals(_PREFETCHING_WARP) & warp.is_leader()):
                    for box_map in self.layout.array_maps:
                        box_map.prefetch(self.scope)
                self._meet()
                producers, rest = either(warp.number < FIRST_PRODUCER_WARP + self.layout.producers)
                with producers:
                    Producer(*role).run()
                with rest:
                    if self.layout.transposers:
                        Transposer(*role).run()
                    elif self.layout.helpers:
                        Helper(*role).run(self.hardware)
        with consumers:
            self._initialize(warp)
            self._meet()
            nvvm.setmaxregister(_CONSUMER_REGISTERS, nvvm.SetMaxRegisterAction.increase)
            Consumer(*role).run()
        if self.layout.cluster > 1:
            # A block's barriers must outlast the other's arrivals.
            self._meet_the_cluster()

    def set_up(self) -> None:
        """The launch before `multiply`, which zeroes the counter and writes a table's maps."""
        self.hardware.let_next_launch_start()
        with when((threads.block() | threads.thread()).equals(0)):
            reset_counter(self.scope)
        if self.layout.table_maps:
            self._describe()

    def _describe(self) -> None:
        """Write tensor maps, with a lane for each problem and a warp for each map."""
        gather, count = self.scope.program.gather, geometry.PROBLEMS_IN_A_SET_UP_BLOCK
        warp, lane = threads.thread() // WARP, threads.thread() % WARP
        index = threads.block() * count + lane
        assert gather
        with when((lane < count) & (index < self.scope.stop("p"))):
            group = Group(Int.of(0), gathered_sizes(self.scope, gather, index))
            draft = self.shared + (warp * count + lane) * TENSOR_MAP_BYTES
            for box_map in self.layout.table_maps:
                with when(warp.equals(box_map.number)):
                    box_map.write(self.scope.at({"p": index}, group), draft)
            nvvm.fence_proxy_release(nvvm.MemScopeKind.GPU)

    def _initialize(self, warp: Warp) -> None:
        """Set up the barriers. A warp does one at a time, so all the consumers take a share."""
        layout, shared, number = self.layout, self.shared, warp.number - WARPS_IN_GROUP
        warps_in_team = layout.groups_in_team * WARPS_IN_GROUP
        ticket_readers = warps_in_team + layout.producers + layout.transposers + layout.helpers
        fillers = 1 + layout.helpers * WARP * (bool(layout.picked) + bool(layout.scale_tables))
        drainers = warps_in_team * (layout.cluster + (WARP - 1) * bool(layout.scale_tables))
        barriers = [
            *layout.ring(shared).arrivals(drainers, fillers).items(),
            *layout.queue(shared).arrivals(ticket_readers).items(),
            *((layout.turn(shared, team), warps_in_team) for team in range(layout.teams)),
            *Claims(layout.claims(shared), layout.cluster).arrivals().items(),
        ]
        for share in range(CONSUMER_WARPS):
            with when(number.equals(share)), when(warp.is_leader()):
                for barrier, arrivals in barriers[share::CONSUMER_WARPS]:
                    barrier.initialize(arrivals)
        nvvm.fence_mbarrier_init()
        warp.sync()

    def _meet(self) -> None:
        """Wait for the whole cluster, at a barrier that each role reaches in its own code."""
        self.hardware.meet(THREADS)
        if self.layout.cluster > 1:
            self._meet_the_cluster()

    def _meet_the_cluster(self) -> None:
        nvvm.cluster_arrive_relaxed()
        nvvm.cluster_wait()
