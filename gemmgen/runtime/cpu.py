"""Runs CPU kernels on IREE's runtime."""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from operator import call
from typing import Any, NamedTuple

import numpy as np

from gemmgen.model import fields
from gemmgen.model.errors import ArgumentError, DeviceError
from gemmgen.model.forks import delaying_forks
from gemmgen.model.kernel import Kernel
from gemmgen.runtime.block import FieldPacker

_CACHE_LINE = 64
# One IREE executor holds no more workers.
_MOST_THREADS = 256
_TASK_FLAGS = "--task_topology_group_count={} --task_worker_spin_us={}"
# Long enough for a call that follows at once to find the helpers awake.
_MICROSECONDS_AWAKE = 100
_FAULTS = (RuntimeError, ValueError, ImportError)


def thread_count() -> int:
    return _parse_thread_count(os.environ.get("GEMMGEN_NUM_THREADS", ""))


@cache
def _parse_thread_count(setting: str) -> int:
    if not setting.strip():
        return min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    if not setting.strip().isdecimal() or int(setting) < 1:
        raise ArgumentError(f"GEMMGEN_NUM_THREADS is {setting!r}; it must be a positive integer")
    return min(int(setting), _MOST_THREADS)


def workspace(size: int) -> int:
    """The address of the calling thread's."""
    return _workspace.address(size)


def bound(kernel: Kernel, values: dict[str, float]) -> Callable[[], None]:
    workers, packer, blocks = int(values[fields.WORKERS]), _packer(kernel), []
    values[fields.NEXT_TILE] = values[fields.NEXT_WORKER] = 0
    for number in range(len(kernel.interface.launches)):
        values[fields.LAUNCH_NUMBER] = number
        blocks.append(packer.pack(values))
    try:
        team = _teams.get(thread_count() - 1 if workers > 1 else 0)
    except _FAULTS as error:
        raise DeviceError(f"IREE's runtime failed: {error}") from error
    return partial(team.run, kernel, workers, blocks)


@cache
def _packer(kernel: Kernel) -> FieldPacker:
    return FieldPacker(kernel.interface.fields)


class _Workspace(threading.local):
    """Each calling thread keeps its scratch memory, since fresh pages cost a fault each."""

    def __init__(self) -> None:
        self._size = self._address = 0

    def address(self, size: int) -> int:
        if size > self._size:
            self._memory = np.empty(size + _CACHE_LINE, np.uint8)
            self._size, self._address = size, (self._memory.ctypes.data | _CACHE_LINE - 1) + 1
        return self._address


class _Caller(NamedTuple):
    """The `steps` run a kernel on the arguments that are then in the `block`."""

    block: Any
    steps: Sequence[Callable[[], None]]


class _Device:
    """One of IREE's: a set of worker threads, or with none the calling thread."""

    def __init__(self, threads: int) -> None:
        import iree.runtime as rt

        self._rt = rt
        # A count, unlike IREE's default topology, does not pin the workers to cores.
        rt.flags.parse_flags(*_TASK_FLAGS.format(threads, _MICROSECONDS_AWAKE).split())
        self._driver = rt._binding.create_hal_driver("local-task" if threads else "local-sync")
        self._device = self._driver.create_default_device()
        rt.flags.parse_flags(*_TASK_FLAGS.format(0, 0).split())
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, self._device)

    def calls(
        self, kernel: Kernel, block: int, workers: int, *functions: str
    ) -> list[Callable[[], None]]:
        """Each function after the first takes what the one before returned."""
        rt = self._rt
        module = rt.VmModule.copy_buffer(self._instance, kernel.binary)
        token = self._device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL,
            rt.BufferUsage.DEFAULT,
            self._device,
            np.zeros(1, np.int32),
            rt.HalElementType.INT_32,
        )
        context = rt.VmContext(self._instance, [self._hal, module])
        lists = [rt.VmVariantList(3), *(rt.VmVariantList(1) for _ in functions)]
        lists[0].push_ref(token)
        lists[0].push_int(block)
        lists[0].push_int(workers)
        return [
            partial(context.invoke, module.lookup_function(name), *each)
            for name, each in zip(functions, pairwise(lists), strict=True)
        ]


class _Team:
    """The calling thread and its helpers. Were it only to wait, Linux would often wake two
    helpers on one core."""

    def __init__(self, helpers: int) -> None:
        self._own, self._helpers = _Device(0), _Device(helpers) if helpers else None
        self._idle: defaultdict[tuple[Kernel, int], list[_Caller]] = defaultdict(list)

    def run(self, kernel: Kernel, workers: int, blocks: Sequence[bytes]) -> None:
        # A context serves one call at a time, and invoking it lets other threads run.
        idle = self._idle[kernel, workers]
        try:
            try:
                caller = idle.pop()
            except IndexError:
                # IREE's bindings import modules as they go.
                with delaying_forks():
                    caller = self._load(kernel, workers, len(blocks[0]))
            for block in blocks:
                caller.block.raw = block
                # With no Python between the steps, Ctrl-C cannot leave the helpers running.
                list(map(call, caller.steps))
        except _FAULTS as error:
            raise DeviceError(f"IREE's runtime failed: {error}") from error
        idle.append(caller)

    def _load(self, kernel: Kernel, workers: int, block_bytes: int) -> _Caller:
        block = ctypes.create_string_buffer(block_bytes)
        steps = self._own.calls(kernel, ctypes.addressof(block), 1, "run")
        if self._helpers:
            start, finish = self._helpers.calls(
                kernel, ctypes.addressof(block), workers - 1, "start", "finish"
            )
            steps = [start, *steps, finish]
        return _Caller(block, steps)


class _Teams:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._teams: dict[int, _Team] = {}

    def get(self, helpers: int) -> _Team:
        with self._lock:
            if helpers not in self._teams:
                with delaying_forks():
                    self._teams[helpers] = _Team(helpers)
            return self._teams[helpers]

    def abandon(self) -> None:
        """A forked child has none of the helpers. Using or freeing their device would hang."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._teams))
        self._lock, self._teams = threading.Lock(), {}


_workspace = _Workspace()
_teams = _Teams()
os.register_at_fork(after_in_child=_teams.abandon)
