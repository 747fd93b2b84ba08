"""How a CPU kernel gets from its module into the process, and onto IREE's threads."""

import os

import numpy as np
import pytest

import gemmgen
from gemmgen.runtime.cpu_helpers import LAUNCHERS
from gemmgen.runtime.cpu_library import Work
from gemmgen.targets.chip import chip_named
from gemmgen.targets.cpu.backend import launcher
from tests.write_launchers import OLDEST_CHIPS


@pytest.mark.parametrize(("machine", "chip"), OLDEST_CHIPS.items())
def test_the_launchers_are_what_the_pinned_compiler_makes(machine, chip):
    is_current = (LAUNCHERS / f"{machine}.vmfb").read_bytes() == launcher(chip_named(chip))
    assert is_current, "run python -m tests.write_launchers"


def test_each_kernel_is_its_own_library_and_keeps_no_file_open():
    a = np.ones((8, 8), np.float32)
    module = gemmgen.plan(gemmgen.gemm, a, a)._first.kernel.binary
    before = os.listdir("/proc/self/fd")
    # An archive may be followed by anything, so these count as different modules.
    entries = {Work(module + bytes(padding), 64).words[0] for padding in range(1, 21)}
    assert (len(entries), os.listdir("/proc/self/fd")) == (20, before)


def test_a_module_with_no_library_is_an_error():
    with pytest.raises(gemmgen.Error, match="a CPU kernel cannot be loaded"):
        Work(b"not an archive", 64)
