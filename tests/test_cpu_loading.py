"""How a CPU kernel gets from its module into the process, and onto the helper threads."""

import ctypes
import zipfile

import pytest

import gemmgen
from gemmgen.runtime.cpu_elf import load_function
from gemmgen.runtime.cpu_helpers import LAUNCHERS
from gemmgen.runtime.cpu_library import entry_of
from gemmgen.targets.chip import chip_named
from gemmgen.targets.cpu.backend import launcher
from tests.write_launchers import OLDEST_CHIPS


@pytest.mark.parametrize(("machine", "chip"), OLDEST_CHIPS.items())
def test_the_launchers_are_what_the_pinned_compiler_makes(machine, chip):
    is_current = (LAUNCHERS / f"{machine}.vmfb").read_bytes() == launcher(chip_named(chip))
    assert is_current, "run python -m tests.write_launchers"


@pytest.mark.parametrize("machine", OLDEST_CHIPS)
def test_each_architectures_library_can_be_mapped(machine):
    with zipfile.ZipFile(LAUNCHERS / f"{machine}.vmfb") as archive:
        (library,) = (archive.read(x) for x in archive.namelist() if x.endswith(".so"))
    address = load_function(library, b"iree_hal_executable_library_query")
    assert ctypes.string_at(address, 16) in library
    with pytest.raises(ValueError, match="has no function b'other'"):
        load_function(library, b"other")


def test_a_module_with_no_library_is_an_error():
    with pytest.raises(gemmgen.Error, match="a CPU kernel cannot be loaded"):
        entry_of(b"not an archive")
