"""Warps, where a thread is among them, and its single instructions on memory."""

from iree.compiler.dialects import llvm, nvvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable
from gemmgen.dialects.values import Int, Pointer, i32

WARP = 32
WARPS_IN_GROUP = 4
WARPGROUP = WARP * WARPS_IN_GROUP
CLUSTER_SPACE = 7
_ALL_LANES = -1


def thread() -> Int:
    return Int(nvvm.read_ptx_sreg_tid_x())


def block() -> Int:
    return Int(nvvm.read_ptx_sreg_ctaid_x())


def blocks() -> Int:
    return Int(nvvm.read_ptx_sreg_nctaid_x())


def in_block(shared: Pointer, rank: Int | int) -> Int:
    """The address of the same place in a block of the cluster."""
    operands, mapa = [shared.address(32).value, i32(rank)], "mapa.shared::cluster.u32 $0, $1, $2;"
    return Int(llvm.inline_asm(types.integer(32), operands, mapa, "=r,r,r"))


def prefetch(place: Pointer) -> None:
    # LLVM selects its own intrinsic only from sm_90 on, though every card has the instruction.
    llvm.inline_asm(None, [place.value], "prefetch.global.L2 [$0];", "l", has_side_effects=True)


def fence_async_proxy() -> None:
    """Order this thread's accesses to shared memory with TMA's and wgmma's."""
    nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


class Warp:
    """The running thread's warp. It is also the crew that walks the tiles."""

    size = WARP

    def __init__(self) -> None:
        # After a shuffle, ptxas knows that all lanes agree, and uses the uniform registers.
        self.number = self.fetch(thread() // WARP, 0)

    def lane(self) -> Int:
        return thread() % WARP

    def is_leader(self) -> Int:
        """True in one lane, the same one every time. ptxas knows that it is only one."""
        return Int(nvvm.elect_sync())

    def sync(self) -> None:
        nvvm.bar_warp_sync(i32(_ALL_LANES))

    def fetch(self, value: Int, lane: Int | int) -> Int:
        lanes, kind = (i32(lane), i32(WARP - 1)), nvvm.ShflKind.idx
        return value.by_words(lambda x: Int(nvvm.shfl_sync(i32(_ALL_LANES), x.value, *lanes, kind)))

    broadcast = fetch

    def variable(self, initial: Int | int, bits: int = 64) -> IntVariable:
        return IntVariable(initial, bits)

    def tally(self, condition: Int) -> Int:
        votes = nvvm.vote_sync(i32(_ALL_LANES), condition.value, nvvm.VoteSyncKind.ballot)
        return Int(llvm.intr_ctpop(votes))
