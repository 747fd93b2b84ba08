"""A card that is the lane runner, for tests to make ordinary calls on."""

import os
from functools import cache, lru_cache, partial

import numpy as np
import pytest

from gemmgen import cache as kernel_cache
from gemmgen.arrays import libraries, table
from gemmgen.arrays.array import Device
from gemmgen.arrays.numpy_library import NumpyLibrary
from gemmgen.calls import check, launch, lookup, machines
from gemmgen.calls.list_replays import ListReplays
from gemmgen.calls.replays import Replays
from gemmgen.compiler import client
from gemmgen.runtime.holds import Work
from gemmgen.targets.chip import chip_named
from tests.support.compiler import run_forked
from tests.support.fences import fenced_on_host
from tests.support.lanes.runner import Runner
from tests.support.places import Host, strided

_ALLOCATION_GRAIN = 256
_kernels = {}


class LaneArray(np.ndarray):
    """Host memory that gemmgen takes for a card's."""


class LaneLibrary(NumpyLibrary):
    workspace = np.empty(0, np.uint8)
    """That of the latest call to take one."""

    def view(self, name, array):
        return super().view(name, array)._replace(device=Device("cuda"), library=self)

    def empty(self, shape, dtype, device, stream):
        array = super().empty(shape, dtype, device, stream)
        array.reshape(-1).view(np.uint8)[...] = 0xFF
        return array.view(LaneArray)

    def scratch(self, size, device, stream):
        self.workspace = fenced_on_host(-(-size // _ALLOCATION_GRAIN) * _ALLOCATION_GRAIN)
        self.workspace[...] = 0xFF
        return self.workspace, self.workspace.ctypes.data

    def upload(self, values, device, stream):
        return values.copy().view(LaneArray)


class Lanes(Host):
    """`target` may change between calls, but a test that leaves the `only` chip is skipped.
    `edit` may change a kernel's LLVM IR before it runs."""

    dtype, other_dtype = "float16", "bfloat16"
    name = "lane runner"
    edit = None
    # Few, so that a block takes several tiles. Two clusters, since every other runs backward.
    multiprocessors, clusters_of_four = 4, 2

    def __init__(self, patch, only):
        super().__init__()
        self.only, self._target, self._library = only, only or "sm_80", LaneLibrary()
        library_of = libraries._library_of
        patch.setattr(
            libraries, "_library_of", lambda x: self._library if x is LaneArray else library_of(x)
        )
        for module in (table, check, launch, machines):
            patch.setattr(module, "card", lambda device: self)
        # The target may change between calls, which no real card does.
        patch.setattr(Replays, "remember", lambda *arguments: None)
        patch.setattr(ListReplays, "_remember_lists", lambda *arguments: None)
        patch.setattr(lookup, "prepared_for", lru_cache(0)(lookup.prepared_for.__wrapped__))
        # These kernels are no use to a real card, so they have a compiler and a cache of their own.
        patch.setattr(client, "_run", partial(run_forked, for_lanes=True))
        patch.setattr(kernel_cache, "_kernels", _kernels)
        patch.setenv("GEMMGEN_CACHE_DIR", os.path.join(os.environ["GEMMGEN_CACHE_DIR"], "lanes"))

    def put(self, values):
        return values.copy().view(LaneArray)

    def get(self, array):
        return np.asarray(array)

    def strided(self, memory, shape, strides, offset):
        return strided(memory, shape, strides, offset).view(LaneArray)

    def bound(self, kernel, values, stream):
        # It may be another target's, which the runner would give that one's memory.
        assert max(x.shared_bytes for x in kernel.interface.launches) <= self.shared_bytes
        runner = _runner(self.edit(kernel) if self.edit else kernel)
        return partial(runner.launch, values, self._library.workspace)

    def is_capturing(self, stream):
        return False

    def work_on(self, stream):
        return Work(self, lambda: True)

    def wait_for(self, stream):
        pass

    @property
    def target(self):
        return self._target

    @target.setter
    def target(self, name):
        if self.only not in (None, name):
            pytest.skip(f"this test is of {name}")
        self._target = name

    @property
    def shared_bytes(self):
        return chip_named(self.target).own_shared_bytes

    @property
    def architecture(self):
        return self.target.replace("sm_90a", "sm_90")


_runner = cache(Runner)
