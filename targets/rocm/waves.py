"""Waves, which are AMD's warps, and where a thread is among them."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable
from gemmgen.dialects.values import Int, i32, opaque


def intrinsic(name: str, result: ir.Type | None, *operands: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(result, f"llvm.amdgcn.{name}", operands, [], [])


def thread() -> Int:
    return Int(intrinsic("workitem.id.x", types.integer(32)))


def block() -> Int:
    return Int(intrinsic("workgroup.id.x", types.integer(32)))


def meet(barrier: str, scope: str) -> None:
    """A barrier between fences, since alone it does not wait for memory."""
    llvm.fence(llvm.AtomicOrdering.release, syncscope=scope)
    intrinsic(barrier, None)
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope=scope)


class Wave:
    """The running thread's wave. It is also the crew that walks the tiles."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.number = self.broadcast(thread() // size, 0)

    def lane(self) -> Int:
        return thread() % self.size

    def sync(self) -> None:
        meet("wave.barrier", "wavefront")

    def fetch(self, value: Int, lane: Int) -> Int:
        byte = i32(lane * 4)
        return _by_words(value, lambda x: intrinsic("ds.bpermute", x.type, byte, x))

    def broadcast(self, value: Int, lane: Int | int) -> Int:
        """A lane's value in a scalar register, as all that is made from such then is."""
        return _by_words(value, lambda x: intrinsic("readlane", x.type, x, i32(lane)))

    def variable(self, initial: Int | int, bits: int = 64) -> IntVariable:
        return _InVectorRegisters(initial, bits)

    def tally(self, condition: Int) -> Int:
        votes = intrinsic("ballot", types.integer(self.size), condition.value)
        return Int(llvm.intr_ctpop(votes)).to(32)


class _InVectorRegisters(IntVariable):
    """A wave's variable in vector registers. A tile's own work needs nearly all the scalar ones."""

    def __init__(self, initial: Int | int, bits: int) -> None:
        super().__init__(initial, bits)
        self.set(initial)

    def get(self) -> Int:
        return _by_words(super().get(), lambda x: intrinsic("readfirstlane", x.type, x))

    def set(self, number: Int | int) -> None:
        super().set(Int(opaque(Int.of(number, self._bits).value, "v")))


def _by_words(value: Int, move: Callable[[ir.Value], ir.Value]) -> Int:
    return value.by_words(lambda word: Int(move(word.value)))
