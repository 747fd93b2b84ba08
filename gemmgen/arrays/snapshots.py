"""Tells that NumPy's arrays are just as they were, by comparing their structs' bytes.

That takes a quarter of the time of reading their attributes.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# After the object's header, NumPy's ABI has the data, rank, shape, strides, base, type and flags.
_FIELDS, _WORD = struct.Struct("PiPPPPi"), 8
_memory = memoryview((ctypes.c_char * 2**59).from_address(0)).cast("B")


class Snapshot(NamedTuple):
    """The bytes of some arrays' structs, as `copies`, and `windows` on the structs themselves.

    Arrays that have the `ids` are viewed as these were, if the `copies` equal the `windows`.

    It holds no array, so the windows may be read only then, and in order: a struct's comes before
    those of what it points to.
    """

    ids: tuple[int, ...] = ()
    copies: tuple[bytearray, ...] = ()
    windows: tuple[memoryview, ...] = ()
    dtypes: tuple[np.dtype, ...] = ()
    """Kept, so that no other type comes to have the address of one."""


def snapshot_of(arrays: Sequence[np.ndarray]) -> Snapshot:
    windows = list[memoryview]()
    for array in arrays:
        fields = _memory[id(array) + object.__basicsize__ :][: _FIELDS.size]
        _, rank, shape, strides, *_ = _FIELDS.unpack(fields)
        is_joined = strides == shape + rank * _WORD
        starts, size = ([shape], 2 * rank) if is_joined else ([shape, strides], rank)
        windows += fields, *(_memory[x:][: size * _WORD] for x in starts)
    dtypes = tuple([x.dtype for x in arrays])
    return Snapshot((*map(id, arrays),), (*map(bytearray, windows),), (*windows,), dtypes)
