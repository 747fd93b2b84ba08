"""Loads a CPU kernel's machine code.

Its module is a zip archive of bytecode and a shared library that imports nothing. IREE's runtime
takes only its own release's bytecode, so only the library is used, and a stored kernel outlives it.
"""

import ctypes
import io
import zipfile
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, addressof, c_int, c_int64, c_uint32, c_void_p
from functools import cache, partial

from gemmgen.model.errors import DeviceError
from gemmgen.model.forks import delaying_forks
from gemmgen.runtime.cpu_elf import load_function

# Of the two structures below, which `bundles/c/cpu.c` has too. Stored kernels have this layout.
_LIBRARY_VERSION = 6
_UNREAD = (c_int64 * 16)()


class _Library(Structure):
    _fields_ = (("unread", c_void_p * 4), ("entries", POINTER(c_void_p)))


class _Dispatch(Structure):
    _fields_ = (
        ("unread", c_uint32 * 6),
        ("constants", POINTER(c_void_p)),
        ("unread_bindings", c_void_p * 2),
    )


_Query = CFUNCTYPE(POINTER(_Library), c_uint32, c_void_p)
_Entry = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)


class Work:
    """`run` does one worker's part, on the arguments that are then in the `block`, and lets other
    threads run meanwhile. `words` are its function and that function's three arguments."""

    def __init__(self, module: bytes, block_bytes: int) -> None:
        self.block = ctypes.create_string_buffer(block_bytes)
        self._dispatch = _Dispatch(constants=ctypes.pointer(c_void_p(addressof(self.block))))
        entry, arguments = _entry(module), [*map(addressof, (_UNREAD, self._dispatch, _UNREAD))]
        self.words = entry, *arguments
        self.run: Callable[[], object] = partial(_Entry(entry), *map(c_void_p, arguments))


@cache
def _entry(module: bytes) -> int:
    try:
        # Reading an archive imports a codec.
        with delaying_forks(), zipfile.ZipFile(io.BytesIO(module)) as archive:
            (name,) = (x for x in archive.namelist() if x.endswith(".so"))
            query = _Query(load_function(archive.read(name), b"iree_hal_executable_library_query"))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise DeviceError(f"a CPU kernel cannot be loaded: {error}") from error
    return int(query(_LIBRARY_VERSION, _UNREAD).contents.entries[0])
