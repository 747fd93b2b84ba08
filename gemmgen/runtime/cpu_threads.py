"""How many threads a CPU call may use."""

import os
from contextlib import suppress
from functools import cache
from math import ceil
from pathlib import Path

from gemmgen.model.configuration import current
from gemmgen.model.environment import getenv
from gemmgen.model.errors import ArgumentError
from gemmgen.model.thread_pool import MOST_THREADS

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def thread_count() -> int:
    ours, of_openmp = getenv(b"GEMMGEN_NUM_THREADS"), getenv(b"OMP_NUM_THREADS")
    return _count(current().threads, ours, of_openmp)


@cache
def _count(configured: int, ours: bytes | None, of_openmp: bytes | None) -> int:
    setting = os.fsdecode(ours or b"")
    if not (configured := configured or _positive(setting)) and setting.strip():
        raise ArgumentError(f"GEMMGEN_NUM_THREADS is {setting!r}; it must be a positive integer")
    # OpenMP's is a list, by depth of nesting. It is another's to refuse.
    outermost = _positive(os.fsdecode(of_openmp or b"").partition(",")[0])
    return min(configured or outermost or usable_cores(), MOST_THREADS)


def _positive(text: str) -> int:
    return int(text) if text.strip().isdecimal() else 0


def usable_cores() -> int:
    """How many cores affinity allows, or fewer if a container's quota would throttle them."""
    cores = len(os.sched_getaffinity(0))
    for folder in _own_cgroups():
        # Version 2 has one file, and version 1 two.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(x) for y in names for x in (folder / y).read_text().split())
                cores = min(cores, ceil(quota / period)) if quota > 0 else cores
    return cores


def _own_cgroups() -> list[Path]:
    """The folders of the process's groups and of all above them, since any may have a quota."""
    folders = []
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                folders += [_CGROUPS / controllers / x for x in (own, *own.parents)]
    return folders
