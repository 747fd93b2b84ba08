"""Reads many arrays at once, where a warm call has lists of them."""

import struct
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from gemmgen.arrays.array import QuickLibrary

Reading = tuple[bytes, list[int]]
"""All the shapes and then all the strides, as int64 in their library's units; and the addresses."""

WORD = 8
_shape, _spread = attrgetter("shape"), chain.from_iterable
# Reading NumPy's structs costs about as much for this many arrays as reading their attributes does.
_FEW = 16
# What is made while so many are read stays in the cache, and below the size at which malloc gives
# memory back to the system, which costs the next call a fault for each page.
_MOST_AT_ONCE = 1024


def reader_like(library: QuickLibrary, arrays: Sequence[Any]) -> "Reader | _PartsReader":
    if len(arrays) > _MOST_AT_ONCE:
        return _PartsReader(library, arrays)
    is_many = len(arrays) > _FEW and all(type(x) is np.ndarray for x in arrays)
    return (_StructReader if is_many else Reader)(library, arrays)


class Reader:
    """Reads arrays that are, one by one, like these in all but sizes, strides and addresses."""

    def __init__(self, library: QuickLibrary, arrays: Sequence[Any]) -> None:
        self._types, self._matches = [*map(type, arrays)], library.matcher(arrays)
        self._strides, _, self._address, _ = library.shortcuts()
        self._pack = struct.Struct(f"{2 * sum(len(x.shape) for x in arrays)}q").pack

    def read(self, arrays: Sequence[Any]) -> Reading | None:
        """The arrays' geometry and addresses, or None if they are not alike."""
        if [*map(type, arrays)] != self._types:
            return None
        try:
            # Each tuple goes before the next is made, so that none starts a garbage collection.
            numbers = [*_spread(map(_shape, arrays)), *_spread(map(self._strides, arrays))]
        except RuntimeError:
            return None  # A nested tensor has no shape.
        if not self._matches(*arrays):
            return None
        return self._pack(*numbers), [*map(self._address, arrays)]

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        """The addresses of arrays that are known to be alike."""
        return [*map(self._address, arrays)]


class _PartsReader:
    """Reads a long sequence in parts, so that an array costs no more than in a short one."""

    def __init__(self, library: QuickLibrary, arrays: Sequence[Any]) -> None:
        parts = (slice(i, i + _MOST_AT_ONCE) for i in range(0, len(arrays), _MOST_AT_ONCE))
        self._parts = [(x, reader_like(library, arrays[x])) for x in parts]
        self._count = len(arrays)

    def read(self, arrays: Sequence[Any]) -> Reading | None:
        if len(arrays) != self._count:
            return None
        shapes, strides, addresses = [], [], list[int]()
        for part, reader in self._parts:
            if (reading := reader.read(arrays[part])) is None:
                return None
            geometry, half = memoryview(reading[0]), len(reading[0]) // 2
            shapes.append(geometry[:half])
            strides.append(geometry[half:])
            addresses += reading[1]
        return b"".join(shapes + strides), addresses

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return [*_spread(reader.addresses(arrays[part]) for part, reader in self._parts)]


# The words after an array's object header, as NumPy's ABI fixes them. The ints have 32 bits.
_DATA, _RANK, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_EVERY_FIELD = np.arange(_FLAGS + 1)[:, None]
_INT, _WRITEABLE = 2**32 - 1, 0x400
_EVERY_WORD = {"version": 3, "data": (WORD, True), "shape": (2**56,), "typestr": "=i8"}
_words_at = np.asarray(SimpleNamespace(__array_interface__=_EVERY_WORD)).take
"""Reads the process's words, counted from the second, since an array cannot start at null. The
array itself has no name, since a debugger that showed it would crash."""


class _StructReader(Reader):
    """Gathers the fields of NumPy's arrays from memory. Through attributes, the three arrays of a
    small problem would take as long to read as `@` takes to multiply them."""

    def __init__(self, library: QuickLibrary, arrays: Sequence[np.ndarray]) -> None:
        super().__init__(library, arrays)
        # Kept, so that no other type comes to have the address of one.
        self._dtypes = [x.dtype for x in arrays]
        self._likeness = self._fixed_parts(_fields_of(arrays))
        self._owners = np.repeat(np.arange(len(arrays)), [x.ndim for x in arrays])
        self._dimensions = np.array([i - 1 for x in arrays for i in range(x.ndim)], np.int64)

    def read(self, arrays: Sequence[Any]) -> Reading | None:
        if [*map(type, arrays)] != self._types:
            return None
        fields = _fields_of(arrays)
        if self._fixed_parts(fields) != self._likeness:
            return super().read(arrays)  # Equal types need not be one object.
        places = (fields[_SHAPE : _STRIDES + 1] // WORD).take(self._owners, 1) + self._dimensions
        return _words_at(places).tobytes(), fields[_DATA].tolist()

    def addresses(self, arrays: Sequence[Any]) -> list[int]:
        return _words_at(_first_fields(arrays)).tolist()  # type: ignore[no-any-return]

    @staticmethod
    def _fixed_parts(fields: np.ndarray) -> list[bytes]:
        parts = fields[_RANK] & _INT, fields[_DTYPE], fields[_FLAGS] & _WRITEABLE
        return [x.tobytes() for x in parts]


def _first_fields(arrays: Sequence[Any]) -> np.ndarray:
    objects = np.fromiter(map(id, arrays), np.int64, len(arrays))
    return objects // WORD + (object.__basicsize__ // WORD - 1)


def _fields_of(arrays: Sequence[Any]) -> np.ndarray:
    return np.asarray(_words_at(_first_fields(arrays) + _EVERY_FIELD))
