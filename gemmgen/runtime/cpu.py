"""Runs CPU kernels on IREE's runtime."""

import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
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
    values[fields.NEXT_TILE] = 0
    for number in range(len(kernel.interface.launches)):
        values[fields.LAUNCH_NUMBER] = number
        blocks.append(packer.pack(values))
    try:
        pool = _pools.get(thread_count() if workers > 1 else 1)
    except _FAULTS as error:
        raise DeviceError(f"IREE's runtime failed: {error}") from error
    return partial(pool.run, kernel, workers, blocks)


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
    """`invoke` runs a kernel on the arguments that are then in the `block`."""

    block: Any
    invoke: Callable[[], None]


class _Pool:
    """One IREE device: the calling thread alone, or a set of worker threads."""

    def __init__(self, threads: int) -> None:
        import iree.runtime as rt

        self._rt = rt
        # A count, unlike IREE's default topology, does not pin the workers to cores.
        rt.flags.parse_flags(f"--task_topology_group_count={threads}")
        self._driver = rt._binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
        self._device = self._driver.create_default_device()
        rt.flags.parse_flags("--task_topology_group_count=0")
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, self._device)
        self._idle: defaultdict[tuple[Kernel, int], list[_Caller]] = defaultdict(list)

    def run(self, kernel: Kernel, workers: int, blocks: Sequence[bytes]) -> None:
        # A context serves one call at a time, and `invoke` lets other threads run.
        idle = self._idle[kernel, workers]
        try:
            try:
                caller = idle.pop()
            except IndexError:
                caller = self._load(kernel, workers, len(blocks[0]))
            for block in blocks:
                caller.block.raw = block
                caller.invoke()
        except _FAULTS as error:
            raise DeviceError(f"IREE's runtime failed: {error}") from error
        idle.append(caller)

    def _load(self, kernel: Kernel, workers: int, block_bytes: int) -> _Caller:
        rt, entry = self._rt, kernel.interface.launches[0]
        module = rt.VmModule.copy_buffer(self._instance, kernel.binary)
        token = self._device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL,
            rt.BufferUsage.DEFAULT,
            self._device,
            np.zeros(1, np.int32),
            rt.HalElementType.INT_32,
        )
        context = rt.VmContext(self._instance, [self._hal, module])
        block, arguments = ctypes.create_string_buffer(block_bytes), rt.VmVariantList(3)
        arguments.push_ref(token)
        arguments.push_int(ctypes.addressof(block))
        arguments.push_int(workers)
        function = module.lookup_function(entry.function)
        return _Caller(block, partial(context.invoke, function, arguments, rt.VmVariantList(1)))


class _Pools:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._pools: dict[int, _Pool] = {}

    def get(self, threads: int) -> _Pool:
        with self._lock:
            if threads not in self._pools:
                with delaying_forks():
                    self._pools[threads] = _Pool(threads)
            return self._pools[threads]

    def abandon(self) -> None:
        """A forked child has none of the workers. Using or freeing their pool would hang."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pools))
        self._lock, self._pools = threading.Lock(), {}


_workspace = _Workspace()
_pools = _Pools()
os.register_at_fork(after_in_child=_pools.abandon)
