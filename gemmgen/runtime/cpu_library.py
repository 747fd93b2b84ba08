"""Loads a CPU kernel's machine code.

Its module is a zip archive of bytecode and a shared library that imports nothing. IREE's runtime
takes only its own release's bytecode, so only the library is used, and a stored kernel outlives it.
"""

import io
import zipfile
from ctypes import CFUNCTYPE, POINTER, Structure, c_int64, c_uint32, c_void_p
from functools import cache

from gemmgen.model.errors import DeviceError
from gemmgen.model.forks import delaying_forks
from gemmgen.runtime.cpu_elf import load_function

# The version of `_Library`, which `bundles/c/cpu.c` has too. Stored kernels have this layout.
_LIBRARY_VERSION = 6
_UNREAD = (c_int64 * 16)()


class _Library(Structure):
    _fields_ = (("unread", c_void_p * 4), ("entries", POINTER(c_void_p)))


_Query = CFUNCTYPE(POINTER(_Library), c_uint32, c_void_p)


@cache
def entry_of(module: bytes) -> int:
    """Loads a module's machine code, and returns the address of its function."""
    try:
        # Reading an archive imports a codec.
        with delaying_forks(), zipfile.ZipFile(io.BytesIO(module)) as archive:
            (name,) = (x for x in archive.namelist() if x.endswith(".so"))
            query = _Query(load_function(archive.read(name), b"iree_hal_executable_library_query"))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise DeviceError(f"a CPU kernel cannot be loaded: {error}") from error
    return int(query(_LIBRARY_VERSION, _UNREAD).contents.entries[0])
