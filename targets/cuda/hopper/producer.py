"""The producer warps: copy each tile's k steps into the ring of stages."""

from itertools import product

from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hopper.claims import Claims
from gemmgen.targets.cuda.hopper.geometry import ROW_BYTES
from gemmgen.targets.cuda.hopper.input_steps import load_inputs
from gemmgen.targets.cuda.hopper.layout import FactorBoxes, HopperLayout
from gemmgen.targets.cuda.hopper.ring import Cursor
from gemmgen.targets.cuda.hopper.tensor_maps import Shift
from gemmgen.targets.cuda.hopper.tile_queue import Receiver
from gemmgen.targets.cuda.threads import Warp
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import own_steps
from gemmgen.targets.parts.steps import Steps

FIRST_PRODUCER_WARP = 1
# A claim, and the search for its tile, take about as long as this many steps.
_STEPS_TO_CLAIM_AHEAD = 6
_WIDEST_BESIDE_A_PASSING_FACTOR = 128


class Producer:
    """A producer warp. It leaves out boxes that lie wholly past the output: what the stage holds in
    their place reaches only sums that are never stored.

    Each stage has one producer. One that came to a stage on only some laps could take an earlier
    lap's parity for its own.
    """

    def __init__(self, scope: Scope, layout: HopperLayout, shared: Pointer, warp: Warp) -> None:
        self._layout, self._warp = layout, warp
        self._cursor, self._number = Cursor(layout.ring(shared)), warp.number - FIRST_PRODUCER_WARP
        self._queue = Receiver(layout.queue(shared), warp, scope, layout.config, 0, 1)
        self._claims = Claims(layout.claims(shared), layout.cluster)

    def run(self) -> None:
        with self._queue.each_ticket() as ticket:
            first, steps = own_steps(ticket.tile, ticket.slice)[0], ticket.steps
            asking = (steps - _STEPS_TO_CLAIM_AHEAD).at_least(0)
            self._ask(asking.equals(0))
            along_k = Steps(ticket.tile, first)
            with loop(0, steps) as step:
                with when(self._owns_the_stage()):
                    self._copy(along_k.here())
                along_k.advance()
                self._cursor.advance()
                self._ask((step + 1).equals(asking))
            if self._layout.input_steps:
                self._copy_inputs(ticket.tile)

    def _owns_the_stage(self) -> Int:
        return (self._cursor.index() % self._layout.producers).equals(self._number)

    def _copy_inputs(self, tile: Scope) -> None:
        with loop(Int.of(0, 32), self._layout.input_steps) as step:
            with when(self._owns_the_stage()):
                self._cursor.wait_until_empty()
                with when(self._warp.is_leader()):
                    load_inputs(tile, self._layout, step, self._cursor)
            self._cursor.advance()

    def _ask(self, is_time: Int) -> None:
        if self._layout.config.claims:
            with when(is_time & self._number.equals(0)), when(self._warp.is_leader()):
                self._claims.ask()

    def _copy(self, step: Scope) -> None:
        layout = self._layout
        counts = {
            part: self._boxes_inside(step, part)
            for part in layout.parts
            if part not in layout.picked
        }
        self._cursor.wait_until_empty()
        with when(self._warp.is_leader()):
            copied = sum(x * (part.planes * part.box_bytes) for part, x in counts.items())
            self._cursor.full().arrive_expecting(copied)
            for part, count in counts.items():
                if (is_passing := _is_passing(step, part)) is None:
                    self._load(step, part, count, is_passing=False)
                    continue
                for branch, hint in zip(either(is_passing), (True, False), strict=True):
                    with branch:
                        self._load(step, part, count, hint)

    def _load(self, step: Scope, part: FactorBoxes, count: Int, is_passing: bool) -> None:
        """Load a factor's boxes. A cluster's blocks have their own rows, and take turns to load the
        columns for all. Each step starts with the next block, so that all load as many."""
        layout, stage, arrival = self._layout, self._cursor.slot(), self._cursor.full()
        is_shared, box_map = part.axis == layout.column_axis, layout.maps[part.access]
        sharers = layout.cluster if is_shared else 1
        turn = (layout.rank() + (step.indices["k"] // step.program.tile["k"]).to(32)) % sharers
        for in_stage in (turn + x for x in range(0, part.boxes, sharers)):
            in_tile = in_stage if is_shared else in_stage * layout.cluster + layout.rank()
            buffer = stage + (part.offset + in_stage * part.box_bytes)
            with when(in_stage < count):
                # A swizzled row is too short for a whole box of TF32 that does not run along k.
                firsts = range(0, part.box, box_map.width if part.is_misturned else part.box)
                for plane, first in product(range(part.planes), firsts):
                    shift: Shift = {part.axis: in_tile * part.box + first}
                    shift["k"] = plane * step.program.tile["k"] // part.planes
                    place = buffer + (plane * part.plane_bytes + first * ROW_BYTES)
                    box_map.load(step, shift, place, arrival, sharers, is_passing)

    def _boxes_inside(self, tile: Scope, part: FactorBoxes) -> Int:
        """How many of the boxes that this block's stage takes lie inside the output."""
        layout = self._layout
        boxes = (tile.extent(part.axis).to(32) * part.access.width(part.axis)).divided_up(part.box)
        if part.axis == layout.row_axis:
            return (boxes - layout.rank()).divided_up(layout.cluster)
        return boxes


def _is_passing(tile: Scope, part: FactorBoxes) -> Int | None:
    """Whether no other tile reads this factor, and it outweighs the results. In L2 it would only
    push out what is of more use."""
    other = "m" if part.axis == "n" else "n"
    if other == tile.program.split or tile.program.tile[other] > _WIDEST_BESIDE_A_PASSING_FACTOR:
        return None
    return tile.extent(other).equals(tile.size(other)) & (tile.size(other) * 2 <= tile.stop("k"))
