"""The segments, or slices of them, that a tiny block adds up side by side."""

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.config import TinyConfig
from gemmgen.targets.gpu.hardware import Hardware
from gemmgen.targets.gpu.tiny.geometry import ROSTER_BYTES
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.segments import MEMBER
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.slices import Slice, own_steps
from gemmgen.targets.parts.walkers import make_walker

_WORD = 4


class Roster:
    """A block's pieces of work. Each thread finds the piece of work in its `own` place. The one
    that `is_first` there notes it in shared memory for those who copy, since finding a slice takes
    a search. A step is one member."""

    def __init__(
        self,
        scope: Scope,
        config: TinyConfig,
        hardware: Hardware,
        shared: Pointer,
        own: Int,
        is_first: Int,
    ) -> None:
        self._shared, warp = shared, hardware.warp()
        slices = make_slice_walker(scope, warp, Order()) if config.sliced else None
        walker = slices or make_walker(scope, warp, Order())
        number = hardware.block().to(64) * config.problems + own
        self.exists = walker.seek(number)
        number = self.exists.select(number, 0)
        self.tile = walker.tile(number).at({"k": Int.of(0)})
        self.slice: Slice | None = slices.slice(number) if slices else None
        first, steps = own_steps(self.tile, self.slice)
        self.steps = self.exists.select(steps, 0)
        with when(is_first):
            words = self.tile.indices["p"], self.tile.segment().first + first, self.steps
            for i, word in enumerate(words):
                self._word(own, i).store(word.to(32).value, _WORD)
        hardware.barrier()
        longest = IntVariable(0, 32)
        with loop(Int.of(0, 32), config.problems) as place:
            longest.set(longest.get().at_least(self._read(place, 2)))
        self.longest = longest.get()

    def member(self, place: Int, step: Int) -> tuple[Scope, Int]:
        """The product that a place takes at a step, and whether it has one."""
        problem, first, steps = (self._read(place, x) for x in range(3))
        return self.tile.at({"p": problem, MEMBER: first + step}), step < steps

    def _word(self, place: Int, number: int) -> Pointer:
        return self._shared + (place.to(32) * ROSTER_BYTES + number * _WORD)

    def _read(self, place: Int, number: int) -> Int:
        return Int(self._word(place, number).load(types.integer(32), _WORD))
