"""Runs CPU kernels."""

import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from gemmgen.model import fields
from gemmgen.model.kernel import Kernel
from gemmgen.runtime.block import FieldPacker
from gemmgen.runtime.cpu_helpers import Pool
from gemmgen.runtime.cpu_library import entry_of
from gemmgen.runtime.cpu_threads import thread_count

_CACHE_LINE = 64


def workspace(size: int) -> int:
    """The address of the calling thread's scratch memory, of at least this size."""
    return _workspace.address(size)


def bound(kernel: Kernel, values: dict[str, float]) -> Callable[[], None]:
    workers, packer, blocks = int(values[fields.WORKERS]), _packer(kernel), []
    values[fields.NEXT_TILE] = values[fields.NEXT_WORKER] = 0
    for number in range(len(kernel.interface.launches)):
        values[fields.LAUNCH_NUMBER] = number
        blocks.append(packer.pack(values))
    if not _pools:
        _pools.append(Pool())
    pool, helpers = _pools[0], thread_count() - 1 if workers > 1 else 0
    job, run = pool.job(entry_of(kernel.binary), workers, helpers, blocks), pool.run

    def launch() -> None:
        # The exit frees a daemon thread's own data under a running kernel, but not its frames'.
        _scratch = _workspace.memory
        if pool.helpers < helpers:
            pool.grow(helpers)
        run(job)

    return launch


@cache
def _packer(kernel: Kernel) -> FieldPacker:
    return FieldPacker(kernel.interface.fields)


class _Workspace(threading.local):
    """Scratch memory that each calling thread keeps, since fresh pages cost a fault each."""

    def __init__(self) -> None:
        self._size = self._address = 0
        self.memory: np.ndarray | None = None

    def address(self, size: int) -> int:
        if size > self._size:
            self.memory = np.empty(size + _CACHE_LINE, np.uint8)
            self._size, self._address = size, (self.memory.ctypes.data | _CACHE_LINE - 1) + 1
        return self._address


_workspace = _Workspace()
_pools: list[Pool] = []
"""The first is the one that all use. Threads that race may each add one."""
