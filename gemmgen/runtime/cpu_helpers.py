"""The helper threads that all callers share.

They never run Python, so neither the interpreter's lock nor its exit concerns them. Their code is
the launcher, which comes with the package, so that a loaded bundle needs no compiler.
"""

import ctypes
import mmap
import os
import platform
import signal
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from gemmgen.model.thread_pool import MOST_THREADS, POOL_BYTES, Job, Services
from gemmgen.runtime.cpu_library import entry_of

LAUNCHERS = Path(__file__).with_name("cpu_launchers")

_STACK_BYTES = 2**20
_JOB = struct.Struct(f"{len(Job._fields)}q")
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_libc = ctypes.CDLL(None)


class Pool:
    """The helper threads, and the memory that they share with callers.

    `run` makes a job's launches, and lets other threads run meanwhile. Ctrl-C waits for it.
    """

    def __init__(self) -> None:
        # A helper's own Job follows the pool. The system gives pages only as they are touched.
        memory = mmap.mmap(-1, POOL_BYTES + MOST_THREADS * _JOB.size, mmap.MAP_PRIVATE)
        # The helpers outlive the interpreter.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
        self._memory, self._address = memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._launcher = entry_of((LAUNCHERS / f"{platform.machine()}.vmfb").read_bytes())
        # Bytes pass as their address anyway, and sooner with no type to convert them to.
        self.run: Callable[[bytes], None] = ctypes.CFUNCTYPE(None)(self._launcher)
        self._empty()
        os.register_at_fork(after_in_child=self._empty)

    def job(self, entry: int, workers: int, helpers: int, blocks: Sequence[bytes]) -> bytes:
        head = _JOB.pack(self._address, helpers, entry, workers, len(blocks), len(blocks[0]))
        return b"".join([head, *blocks])

    def grow(self, helpers: int) -> None:
        """Starts threads until there are so many helpers.

        A thread that the system refuses is done without, since a caller takes back its share.
        """
        attributes, thread = (ctypes.c_int64 * 16)(), ctypes.c_void_p()
        _libc.pthread_attr_init(attributes)
        _libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        with self._lock:
            # A thread inherits this. Signals are then left to the program's own.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
                while self.helpers < helpers:
                    place = POOL_BYTES + self.helpers * _JOB.size
                    self.helpers += 1
                    _JOB.pack_into(self._memory, place, self._address, self.helpers, 0, 0, 0, 0)
                    start = map(ctypes.c_void_p, (self._launcher, self._address + place))
                    if not _libc.pthread_create(ctypes.byref(thread), attributes, *start):
                        _libc.pthread_setname_np(thread, b"gemmgen-helper")
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _libc.pthread_attr_destroy(attributes)

    def _empty(self) -> None:
        """Resets the pool. A forked child has no helpers, and no callers that hold boards."""
        self._lock, self.helpers = threading.Lock(), 0
        self._memory.madvise(mmap.MADV_DONTNEED)
        services = [ctypes.cast(getattr(_libc, x), ctypes.c_void_p).value for x in Services._fields]
        struct.pack_into(f"{len(services)}Q", self._memory, 0, *services)
