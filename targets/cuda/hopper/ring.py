"""Slots in shared memory that one role fills and others drain, guarded by mbarriers."""

from dataclasses import dataclass

from iree.compiler.dialects import nvvm

from gemmgen.dialects.control import repeat_while
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.targets.cuda.threads import CLUSTER_SPACE, in_block

BARRIER_BYTES = 8


@dataclass(frozen=True)
class Barrier:
    place: Pointer

    def initialize(self, arrivals: int) -> None:
        nvvm.mbarrier_init(self.place.value, i32(arrivals))

    def arrive(self) -> None:
        nvvm.mbarrier_arrive(self.place.value, results=[])

    def arrive_in(self, rank: Int | int) -> None:
        """At the barrier that has this place in a block of the cluster."""
        nvvm.mbarrier_arrive(
            Pointer.at(in_block(self.place, rank), CLUSTER_SPACE).value, results=[]
        )

    def arrive_expecting(self, copied_bytes: Int | int) -> None:
        nvvm.mbarrier_arrive_expect_tx(self.place.value, i32(copied_bytes), results=[])

    def wait(self, parity: Int) -> None:
        """Until the phase of this parity has ended. A new barrier counts phase 1 as ended."""
        with repeat_while(lambda: ~Int(nvvm.mbarrier_try_wait(self.place.value, i32(parity)))):
            pass


@dataclass(frozen=True)
class Ring:
    """A position counts through two laps, since a barrier knows only its phase's parity."""

    slots: int
    slot_bytes: int
    data: Pointer
    barriers: Pointer

    def arrivals(self, drainers: int) -> dict[Barrier, int]:
        """Each of its barriers, and how many arrivals end a phase."""
        counts = [1] * self.slots + [drainers] * self.slots
        return {Barrier(self.barriers + i * BARRIER_BYTES): x for i, x in enumerate(counts)}

    def advance(self, position: Int, steps: Int | int = 1) -> Int:
        if isinstance(steps, Int):
            return ((position + steps) % (2 * self.slots)).to(32)
        moved = position + steps
        return (moved >= 2 * self.slots).select(moved - 2 * self.slots, moved)

    def slot(self, position: Int) -> Pointer:
        return self.data + self._index(position) * self.slot_bytes

    def full(self, position: Int) -> Barrier:
        return Barrier(self.barriers + self._index(position) * BARRIER_BYTES)

    def empty(self, position: Int) -> Barrier:
        return Barrier(self.barriers + (self._index(position) + self.slots) * BARRIER_BYTES)

    def wait_until_full(self, position: Int) -> None:
        self.full(position).wait(self._lap(position))

    def wait_until_empty(self, position: Int) -> None:
        self.empty(position).wait(self._lap(position) ^ 1)

    def _index(self, position: Int) -> Int:
        return (position >= self.slots).select(position - self.slots, position)

    def _lap(self, position: Int) -> Int:
        return (position >= self.slots).select(Int.of(1, 32), 0)
