"""Tiles of unequal cost are claimed from a counter, each as late as keeps the producer busy.

So blocks end together. And tiles with near numbers start together, and share factors in L2.
"""

from dataclasses import dataclass

from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, either, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hopper.ring import BARRIER_BYTES, Barrier
from gemmgen.targets.cuda.threads import Warp
from gemmgen.targets.parts.scope import Scope

_NUMBER_BYTES = 8
CLAIMS_BYTES = 2 * BARRIER_BYTES + _NUMBER_BYTES
_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [$0], $1, [$2];"


def reset_counter(scope: Scope) -> None:
    scope.arguments.pointer(fields.WORKSPACE).store(Int.of(0).value, _NUMBER_BYTES)


@dataclass(frozen=True)
class Claims:
    """A cluster's claims, made by its first block once every producer has asked. A producer asks
    only when it has the tile before, so one place is enough to send the number to."""

    place: Pointer
    cluster: int

    def arrivals(self) -> dict[Barrier, int]:
        return {self._asked: self.cluster, self._sent: 1}

    def ask(self) -> None:
        """Ask for the next tile. One thread of each block's producers calls this."""
        if self.cluster == 1:
            self._asked.arrive()
        else:
            self._asked.arrive_in(0)

    def next(self, scope: Scope, warp: Warp, parity: Int) -> Int:
        """Claim a tile, and return the count before it. `parity` is that of the block's claims."""
        number = IntVariable(0)
        first, other = either((threads.block() % self.cluster).equals(0))
        with first:
            self._asked.wait(parity)
            with when(warp.lane().equals(0)):
                counter = scope.arguments.pointer(fields.WORKSPACE).value
                add, relaxed = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
                one = Int.of(1).value
                number.set(Int(llvm.atomicrmw(add, counter, one, relaxed, syncscope="device")))
                for rank in range(1, self.cluster):
                    self._send(number.get(), rank)
        with other, when(warp.lane().equals(0)):
            self._sent.arrive_expecting(_NUMBER_BYTES)
            self._sent.wait(parity)
            number.set(Int(self._number.load(types.integer(64), _NUMBER_BYTES)))
        return warp.broadcast(number.get(), 0)

    def _send(self, number: Int, rank: int) -> None:
        slot, sent = (threads.in_block(x, rank) for x in (self._number, self._sent.place))
        operands = [slot.value, number.value, sent.value]
        llvm.inline_asm(None, operands, _SEND, "r,l,r,~{memory}", has_side_effects=True)

    @property
    def _asked(self) -> Barrier:
        return Barrier(self.place)

    @property
    def _sent(self) -> Barrier:
        return Barrier(self.place + BARRIER_BYTES)

    @property
    def _number(self) -> Pointer:
        return self.place + 2 * BARRIER_BYTES
