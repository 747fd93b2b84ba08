"""Maps a 64-bit ELF library that imports nothing into memory.

dlopen would need a file that may be written and executed, which a sandbox need not allow.
"""

import ctypes
import mmap
import os
import struct
from typing import NamedTuple

_LOAD, _DYNAMIC = 1, 2
_HASH, _STRINGS, _SYMBOLS, _RELOCATIONS, _RELOCATION_BYTES = 4, 5, 6, 7, 8
_RELATIVE = (8, 1027)
"""The relocation that adds the library's address, on x86-64 and on AArch64."""
_PROTECTIONS = {4: mmap.PROT_READ, 2: mmap.PROT_WRITE, 1: mmap.PROT_EXEC}
_SEGMENT, _SYMBOL = struct.Struct("<IIQQ8xQQ8x"), struct.Struct("<I4xQ8x")


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    file_bytes: int
    memory_bytes: int


def load_function(library: bytes, name: bytes) -> int:
    """Loads a library for good, and returns the address of its function of this name."""
    first, count = struct.unpack_from("<32xQ16xH", library)
    segments = [
        _Segment(*x) for x in _SEGMENT.iter_unpack(library[first:][: count * _SEGMENT.size])
    ]
    loaded = [x for x in segments if x.kind == _LOAD]
    image = mmap.mmap(-1, max(x.address + x.memory_bytes for x in loaded), mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(image))
    for each in loaded:
        image.seek(each.address)
        image.write(library[each.offset :][: each.file_bytes])
    (dynamic,) = (library[x.offset :][: x.file_bytes] for x in segments if x.kind == _DYNAMIC)
    tables = dict(struct.iter_unpack("<QQ", dynamic))
    _relocate(image, base, tables)
    address = base + _symbol(image, tables, name)
    for each in loaded:
        _protect(base, each)
    # Not even the interpreter's exit may unmap it, since a daemon thread may be running it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(image))
    return address


def _relocate(image: mmap.mmap, base: int, tables: dict[int, int]) -> None:
    relocations = image[tables[_RELOCATIONS] :][: tables[_RELOCATION_BYTES]]
    for place, kind, addend in struct.iter_unpack("<QQq", relocations):
        if kind not in _RELATIVE:
            raise ValueError(f"its library has a relocation of type {kind:#x}")
        struct.pack_into("<Q", image, place, base + addend)


def _symbol(image: mmap.mmap, tables: dict[int, int], name: bytes) -> int:
    (count,) = struct.unpack_from("<4xI", image, tables[_HASH])
    for start, value in _SYMBOL.iter_unpack(image[tables[_SYMBOLS] :][: count * _SYMBOL.size]):
        if image[tables[_STRINGS] + start :].startswith(name + b"\0"):
            return int(value)
    raise ValueError(f"its library has no function {name!r}")


def _protect(base: int, segment: _Segment) -> None:
    """Gives a segment's pages their permissions.

    On AArch64, Linux brings the instruction cache up to date as a page first becomes code.
    """
    start = segment.address - segment.address % mmap.PAGESIZE
    size = segment.address + segment.memory_bytes - start
    protection = sum(x for flag, x in _PROTECTIONS.items() if segment.flags & flag)
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    if mprotect(ctypes.c_void_p(base + start), ctypes.c_size_t(size), protection):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
