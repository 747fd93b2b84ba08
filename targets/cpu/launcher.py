"""The machine code that shares a CPU kernel's workers among threads.

A caller locks a board, and offers a share of the workers on that board's ticket at each helper's
seat. A helper spins on its own tickets, so an offer and its answer each move one cache line. The
same helper gets the same share at every call, and finds its operands in its own cache. The caller
takes back any share that has not begun when its own is done, so it never waits for a wake-up.
"""

import re
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, either, loop, on_stack, repeat_while, when
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.model.thread_pool import BOARDS, SEAT_BYTES, SPACING, Job, Services
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.geometry import CACHE_LINE
from gemmgen.targets.cpu.shells import WORKER_IN_A_WORKGROUP

_WORD = 8
_IDLE, _OFFERED, _RUNNING, _AWAITED = range(4)
# Long enough for a call that follows at once to find the helpers awake. After the first part, a
# spinning thread gives way to any other that wants its core.
_NANOSECONDS_AWAKE, _NANOSECONDS_UNYIELDING, _SPINS_BETWEEN_CLOCKS = 100_000, 20_000, 16
# A helper also stays awake while the call lasts. Otherwise, calls that began with no helpers would
# stay too long for any to be awake at the next.
_NANOSECONDS_IN_A_CALL = 2_000_000
_WOKEN_BY_EACH = 4  # A wake-up takes microseconds, so those who are woken pass it on.
_FUTEX_WAIT, _FUTEX_WAKE, _MONOTONIC_CLOCK = 128, 129, 1
_FUTEX = {"x86_64": 202, "aarch64": 98}
_CONSTANTS_IN_A_DISPATCH, _STATE_BYTES, _CORE_SET_BYTES = 24, 128, 128
_ORDER = llvm.AtomicOrdering

# IREE's passes refuse an indirect call, and hide the entry's own arguments. So inline assembly
# stands in for both until they are done.
_STAND_INS = {
    r'llvm\.inline_asm [^"]*"call", "[^"]*" (%\w+), (.*) : \(!llvm.ptr, (.*)': (
        r"llvm.call \1(\2) : !llvm.ptr, (\3"
    ),
    r'llvm\.inline_asm [^"]*"argument".*': "llvm.ptrtoint %arg0 : !llvm.ptr to i64",
}


def without_stand_ins(lowered: str) -> str:
    for pattern, replacement in _STAND_INS.items():
        lowered = re.sub(pattern, replacement, lowered)
    return lowered


class _Share(NamedTuple):
    """Every so many `threads` of a launch's `workers`, from `first`, as a ticket has it."""

    entry: Int
    block: Int
    first: Int
    threads: Int
    workers: Int
    helpers: Int


class Launcher:
    def __init__(self, chip: CpuChip) -> None:
        self._architecture = chip.architecture
        self._argument = Pointer.at(_stand_in("argument"))
        self._job = Job(*_words(self._argument, len(Job._fields)))
        self._pool = Pointer.at(self._job.pool)
        self._services = Services(*_words(self._pool, len(Services._fields)))

    def emit(self) -> None:
        helper, caller = either(self._job.entry.equals(0))
        with helper:
            self._serve(self._seat(self._job.helpers - 1))
        with caller:
            self._call()

    def _call(self) -> None:
        job, board = self._job, IntVariable(BOARDS)
        threads = job.workers.at_most(job.helpers + 1)
        with when(threads > 1):
            board.set(0)
            with repeat_while(lambda: self._is_refused(board.get())):
                board.set(board.get() + 1)
        threads = (board.get() < BOARDS).select(threads, 1)
        # A kernel counts in its block, and other threads may be making the same call.
        block = Pointer(
            llvm.alloca(types.pointer(), job.block_bytes.value, types.integer(8), alignment=SPACING)
        )
        with loop(0, job.launches) as number:
            given = self._argument + len(job) * _WORD + number * job.block_bytes
            with loop(0, job.block_bytes, _WORD) as offset:
                (block + offset).store((given + offset).load(types.integer(64)))
            own = _Share(job.entry, block.address(), Int.of(0), threads, job.workers, job.helpers)
            self._launch(own, board.get())
        with when(board.get() < BOARDS):
            _release(self._lock(board.get()), 0)

    def _is_refused(self, board: Int) -> Int:
        """Try to lock a board, and say whether that failed. A lock that is held has its caller's
        core, counted from 2. An unknown one is -1."""
        is_refused = IntVariable(0, 1)
        with when(board < BOARDS):
            is_refused.set(~_replace(self._lock(board), 0, self._core() + 2))
        return is_refused.get()

    def _launch(self, own: _Share, board: Int) -> None:
        # From the last, so that a helper who passes on a wake-up does so after that one's offer.
        with loop(1, own.threads) as count:
            share = own._replace(first=own.threads - count)
            ticket = self._seat_for(share, board) + board * SPACING
            for place, word in enumerate(share, 1):
                (ticket + place * _WORD).store(word.value)
            _release(ticket, _OFFERED)
        llvm.fence(_ORDER.seq_cst)
        self._wake_followers(own, board)
        self._work(own)
        # The last are woken last, so they are the least likely to begin.
        with loop(1, own.threads) as count:
            share = own._replace(first=own.threads - count)
            ticket = self._seat_for(share, board) + board * SPACING
            with when(_acquire(ticket).equals(_OFFERED)), when(_replace(ticket, _OFFERED, _IDLE)):
                self._wake_followers(share, board)
                self._work(share)
        with loop(1, own.threads) as first:
            self._join(self._seat_for(own._replace(first=first), board) + board * SPACING)

    def _join(self, ticket: Pointer) -> None:
        with when(~_acquire(ticket).equals(_IDLE)):
            # A helper's last tile may well take less time than a caller's wake-up would.
            self._spin(lambda: _acquire(ticket).equals(_IDLE), lambda: Int.of(1, 1))
            with when(_acquire(ticket).equals(_RUNNING)):
                _replace(ticket, _RUNNING, _AWAITED)
            with repeat_while(lambda: ~_acquire(ticket).equals(_IDLE)):
                self._futex(ticket, _FUTEX_WAIT, _AWAITED)

    def _serve(self, seat: Pointer) -> None:
        def has_an_offer() -> Int:
            states = (_acquire(seat + board * SPACING) for board in range(BOARDS))
            return reduce(Int.__or__, (x.equals(_OFFERED) for x in states))

        def look_at_the_callers() -> Int:
            """Leave any caller's core, and say whether there are any callers."""
            locks, core = [_acquire(self._lock(Int.of(x))) for x in range(BOARDS)], self._core()
            with when(reduce(Int.__or__, (x.equals(core + 2) for x in locks))):
                self._leave(core)
            return reduce(Int.__or__, locks) > 0

        asleep = seat + BOARDS * SPACING
        with repeat_while(lambda: Int.of(1, 1)):
            self._spin(has_an_offer, look_at_the_callers)
            with when(~has_an_offer()):
                _exchange(asleep, 1)
                llvm.fence(_ORDER.seq_cst)
                with when(~has_an_offer()):
                    self._futex(asleep, _FUTEX_WAIT, 1)
                _exchange(asleep, 0)
                look_at_the_callers()
            with loop(0, BOARDS) as board:
                ticket = seat + board * SPACING
                with (
                    when(_acquire(ticket).equals(_OFFERED)),
                    when(_replace(ticket, _OFFERED, _RUNNING)),
                ):
                    share = _Share(*_words(ticket + _WORD, len(_Share._fields)))
                    for line in range(4):
                        (Pointer.at(share.block) + line * CACHE_LINE).prefetch(level=1)
                    self._wake_followers(share, board)
                    self._work(share)
                    with when(_exchange(ticket, _IDLE).equals(_AWAITED)):
                        self._futex(ticket, _FUTEX_WAKE, 1)

    def _work(self, share: _Share) -> None:
        """Calls the kernel as IREE's runtime would, with all that it reads of those structures."""
        dispatch, workgroup, constants = (
            on_stack(types.integer(8), _STATE_BYTES, 16) for _ in range(3)
        )
        constants.store(share.block.value)
        (dispatch + _CONSTANTS_IN_A_DISPATCH).store(constants.value)
        with loop(share.first, share.workers, share.threads) as worker:
            (workgroup + WORKER_IN_A_WORKGROUP).store(i32(worker + 1))
            _call(share.entry, dispatch.address(), dispatch.address(), workgroup.address())

    def _wake_followers(self, share: _Share, board: Int) -> None:
        first = share.first * _WOKEN_BY_EACH + 1
        with loop(first, share.threads.at_most(first + _WOKEN_BY_EACH)) as follower:
            asleep = self._seat_for(share._replace(first=follower), board) + BOARDS * SPACING
            with when(_acquire(asleep).equals(1)), when(_exchange(asleep, 0).equals(1)):
                self._futex(asleep, _FUTEX_WAKE, 1)

    def _spin(self, is_over: Callable[[], Int], is_busy: Callable[[], Int]) -> None:
        """Spin until it is over, or the thread should sleep. That is put off while it `is_busy`."""
        start, waited, spins = self._now(), IntVariable(0), IntVariable(0)
        limit = IntVariable(_NANOSECONDS_AWAKE)
        with repeat_while(lambda: ~is_over() & (waited.get() < limit.get())):
            if self._architecture == "x86_64":
                llvm.call_intrinsic(None, "llvm.x86.sse2.pause", [], [], [])
            else:
                llvm.call_intrinsic(None, "llvm.aarch64.hint", [i32(1)], [], [])
            spins.set(spins.get() + 1)
            with when((spins.get() % _SPINS_BETWEEN_CLOCKS).equals(0)):
                waited.set(self._now() - start)
                with when(waited.get() > _NANOSECONDS_UNYIELDING):
                    with when(is_busy()):
                        limit.set(waited.get().at_most(_NANOSECONDS_IN_A_CALL) + _NANOSECONDS_AWAKE)
                    _call(self._services.sched_yield, 0)

    def _leave(self, core: Int) -> None:
        """Move off a core. Where no core is idle, Linux wakes a thread on its waker's, and leaves
        one there that yields. So a helper that finds itself beside a caller bans that core for a
        moment."""
        cores, services = on_stack(types.integer(8), _CORE_SET_BYTES, _WORD), self._services
        is_known = _call(services.sched_getaffinity, 0, _CORE_SET_BYTES, cores.address()).equals(0)
        with when(is_known & core.is_in_range(8 * _CORE_SET_BYTES)):
            byte = Int((place := cores + core // 8).load(types.integer(8)))
            bit = Int(arith.shli(Int.of(1, 8).value, (core % 8).to(8).value))
            for allowed in (byte & ~bit, byte):
                place.store(allowed.value)
                _call(services.sched_setaffinity, 0, _CORE_SET_BYTES, cores.address())

    def _core(self) -> Int:
        return _call(self._services.sched_getcpu, 0)

    def _now(self) -> Int:
        time = on_stack(types.integer(64), 2)
        _call(self._services.clock_gettime, _MONOTONIC_CLOCK, time.address())
        seconds, nanoseconds = _words(time, 2)
        return seconds * 10**9 + nanoseconds

    def _futex(self, word: Pointer, operation: int, value: int) -> None:
        number = _FUTEX[self._architecture]
        _call(self._services.syscall, number, word.address(), operation, value, 0)

    def _lock(self, board: Int) -> Pointer:
        return self._pool + (board + 1) * SPACING

    def _seat(self, helper: Int) -> Pointer:
        return self._pool + (helper + 1) * SEAT_BYTES

    def _seat_for(self, share: _Share, board: Int) -> Pointer:
        """The seat of a share's helper. Each board starts at another helper, so that small calls at
        once use different ones."""
        helper = share.first - 1 + board * share.helpers // BOARDS
        return self._seat((helper < share.helpers).select(helper, helper - share.helpers))


def _words(start: Pointer, count: int) -> list[Int]:
    return [Int((start + x * _WORD).load(types.integer(64))) for x in range(count)]


def _stand_in(name: str, *operands: ir.Value) -> Int:
    constraints = ",".join(["=r", *"r" * len(operands)])
    return Int(
        llvm.inline_asm(types.integer(64), list(operands), name, constraints, has_side_effects=True)
    )


def _call(function: Int, *arguments: Int | int) -> Int:
    words = (Int.of(x).value for x in arguments)
    return _stand_in("call", Pointer.at(function).value, *words).to(32)


def _acquire(word: Pointer) -> Int:
    return Int(llvm.load(types.integer(32), word.value, alignment=4, ordering=_ORDER.acquire))


def _release(word: Pointer, value: int) -> None:
    llvm.store(i32(value), word.value, alignment=4, ordering=_ORDER.release)


def _exchange(word: Pointer, value: int) -> Int:
    return Int(llvm.atomicrmw(llvm.AtomicBinOp.xchg, word.value, i32(value), _ORDER.seq_cst))


def _replace(word: Pointer, old: int, new: Int | int) -> Int:
    """Write `new` if the word holds the `old` value, and say whether it did."""
    pair = llvm.cmpxchg(word.value, i32(old), i32(new), _ORDER.seq_cst, _ORDER.acquire)
    return Int(llvm.extractvalue(types.integer(1), pair, [1]))
