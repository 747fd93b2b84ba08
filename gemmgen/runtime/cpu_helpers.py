"""Shares a CPU kernel's work between the calling thread and IREE's worker threads.

Those run the launcher, a module that only calls a function. It is all the bytecode that IREE's
runtime sees, and it comes with the package, so that it is always the pinned release's.
"""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable
from functools import partial
from operator import call
from pathlib import Path

import numpy as np

from gemmgen.model.errors import DeviceError
from gemmgen.model.forks import delaying_forks
from gemmgen.runtime.cpu_exit import POLL_SECONDS, run_unless_exiting
from gemmgen.runtime.cpu_library import Work

LAUNCHERS = Path(__file__).with_name("cpu_launchers")

_TASK_FLAGS = "--task_topology_group_count={} --task_worker_spin_us={}"
# Long enough for a call that follows at once to find the helpers awake.
_MICROSECONDS_AWAKE = 100
_FAULTS = (RuntimeError, ValueError, ImportError, OSError)

Step = Callable[[], object]


class _Job(ctypes.Structure):
    """The launcher's block. Each worker calls the work's function, and then counts itself."""

    _fields_ = (("words", ctypes.c_void_p * 4), ("finished", ctypes.c_int64))


class SharedWork:
    """The calling thread is one of the workers. Were it only to wait, Linux would often wake two
    helpers on one core."""

    def __init__(self, work: Work, workers: int, helpers: int) -> None:
        self._work, self._others, self._helpers = work, workers - 1, helpers
        self._job = _Job(work.words)
        self._steps: tuple[Step, Step, Step] | None = None

    def run(self) -> None:
        try:
            if self._steps is None:
                run_unless_exiting(self._load)
            if self._steps is None:
                self._run_alone()
            elif threading.current_thread().daemon:
                self._run_as_a_daemon(*self._steps)
            else:
                # With no Python between the steps, Ctrl-C cannot leave the helpers running.
                list(map(call, self._steps))
        except _FAULTS as error:
            raise DeviceError(f"IREE's runtime failed: {error}") from error

    def _load(self) -> None:
        # IREE's bindings import modules as they go.
        with delaying_forks():
            start, finish = _pools.get(self._helpers).calls(self._job, self._others)
        self._steps = start, self._work.run, finish

    def _run_as_a_daemon(self, start: Step, own: Step, finish: Step) -> None:
        """Once the program is ending, the call still completes: an exit handler may wait for it."""
        self._job.finished = 0
        if not run_unless_exiting(start):
            self._run_alone()
            return
        own()
        if not run_unless_exiting(finish):
            while self._job.finished < self._others:
                time.sleep(POLL_SECONDS)

    def _run_alone(self) -> None:
        """No worker waits for another, so one thread can stand in for all."""
        for _ in range(self._others + 1):
            self._work.run()


class _Pool:
    """One of IREE's devices: a set of worker threads, which all callers share."""

    def __init__(self, threads: int) -> None:
        import iree.runtime as rt

        self._rt = rt
        # A count, unlike IREE's default topology, does not pin the workers to cores.
        rt.flags.parse_flags(*_TASK_FLAGS.format(threads, _MICROSECONDS_AWAKE).split())
        self._driver = rt._binding.create_hal_driver("local-task")
        self._device = self._driver.create_default_device()
        rt.flags.parse_flags(*_TASK_FLAGS.format(0, 0).split())
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, self._device)
        launcher = (LAUNCHERS / f"{platform.machine()}.vmfb").read_bytes()
        self._launcher = rt.VmModule.copy_buffer(self._instance, launcher)

    def calls(self, job: _Job, workers: int) -> tuple[Step, Step]:
        """A step that starts the workers and one that waits for them, for one call at a time."""
        rt = self._rt
        token = self._device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL,
            rt.BufferUsage.DEFAULT,
            self._device,
            np.zeros(1, np.int32),
            rt.HalElementType.INT_32,
        )
        context = rt.VmContext(self._instance, [self._hal, self._launcher])
        arguments, fence, nothing = map(rt.VmVariantList, (3, 1, 1))
        arguments.push_ref(token)
        arguments.push_int(ctypes.addressof(job))
        arguments.push_int(workers)
        start, finish = map(self._launcher.lookup_function, ("start", "finish"))
        return (
            partial(context.invoke, start, arguments, fence),
            partial(context.invoke, finish, fence, nothing),
        )


class _Pools:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: dict[int, _Pool] = {}

    def get(self, threads: int) -> _Pool:
        with self._lock:
            if threads not in self._pools:
                self._pools[threads] = _Pool(threads)
            return self._pools[threads]

    def abandon(self) -> None:
        """A forked child has none of the helpers. Using or freeing their device would hang."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pools))
        self._lock, self._pools = threading.Lock(), {}


_pools = _Pools()
os.register_at_fork(after_in_child=_pools.abandon)
