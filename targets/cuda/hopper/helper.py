"""The helper warps: fill the parts of each stage that TMA cannot."""

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.picker import Picker
from gemmgen.targets.cuda.hopper.producer import FIRST_PRODUCER_WARP
from gemmgen.targets.cuda.hopper.ring import Cursor
from gemmgen.targets.cuda.hopper.stager import Stager
from gemmgen.targets.cuda.hopper.tile_queue import Receiver
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import own_steps


class Helper:
    """A helper warp. Each thread's copies of picked rows count as one arrival at the stage's
    barrier, and so do its scales. racecheck would not follow those through one lane's arrival."""

    def __init__(self, scope: Scope, layout: HopperLayout, shared: Pointer, warp: Warp) -> None:
        self._layout, self._warp, self._cursor = layout, warp, Cursor(layout.ring(shared))
        self._shared = shared
        self._number = warp.number - (FIRST_PRODUCER_WARP + layout.producers)
        self._queue = Receiver(layout.queue(shared), warp, scope, layout.config, 0, 1)

    def run(self, hardware: CudaHardware) -> None:
        layout, warp, cursor = self._layout, self._warp, self._cursor
        with self._queue.each_ticket() as ticket:
            tile = ticket.tile.at({"k": Int.of(0)})
            first, thread = own_steps(tile, ticket.slice)[0], self._number * WARP + warp.lane()
            pickers = [Picker(tile, layout, warp, self._number, x) for x in layout.picked]
            stager = Stager(tile, layout, warp, thread) if layout.scale_tables else None
            with loop(0, ticket.steps + layout.input_steps) as step:
                is_along_k = step < ticket.steps
                if stager:
                    with when(is_along_k):
                        stager.load(first, step)
                cursor.wait_until_empty()
                with when(is_along_k):
                    for picker in pickers:
                        picker.copy(hardware, cursor.slot(), first + step)
                    if stager:
                        stager.store(step, layout.scales(self._shared, cursor.index()))
                if pickers:
                    nvvm.cp_async_mbarrier_arrive(cursor.full().place.value, noinc=True)
                if stager:
                    cursor.full().arrive()
                cursor.advance()
        # No copy or arrival may outlast its thread.
        hardware.commit()
        hardware.wait(0)
