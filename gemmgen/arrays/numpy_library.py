"""NumPy's arrays."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np

from gemmgen.arrays.array import (
    CPU,
    Allocator,
    Array,
    Device,
    InertArrays,
    Layout,
    Shortcuts,
    alignment_of,
    matcher,
    parse_dtype,
)
from gemmgen.model.dtypes import OF_ARRAYS, DType
from gemmgen.model.errors import ArgumentTypeError, OutOfMemoryError

NUMPY_DTYPES: dict[DType, np.dtype] = {
    dtype: np.dtype(getattr(ml_dtypes, dtype, dtype.value)) for dtype in OF_ARRAYS
}
_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}
_FEW = 8
_after_headers = (
    memoryview((ctypes.c_char * 2**59).from_address(object.__basicsize__)).cast("B").cast("Q")
)
"""The process's words, counted so that an object's address over 8 gives its first field."""


def dtype_of(name: str, dtype: np.dtype) -> DType:
    if not dtype.isnative:
        raise ArgumentTypeError(
            f"{name} has type {dtype}, whose bytes are in the wrong order for this machine;"
            f" convert it with .astype({dtype.name!r})"
        )
    return _DTYPES.get(dtype) or parse_dtype(name, dtype)


def _address(array: np.ndarray) -> int:
    """The address of an array's data, read from its struct. `array.ctypes` is ten times slower."""
    return _after_headers[id(array) >> 3]


@lru_cache(maxsize=256)
def _matcher_of_few(kinds: tuple[tuple[int, np.dtype, bool], ...]) -> Callable[..., bool]:
    """A matcher written out as one expression, since a loop would take three times as long."""
    tests = [
        f"x{i}.ndim == {rank} and ((t := x{i}.dtype) is t{i} or t == t{i})"
        f" and x{i}.flags.writeable is {is_writable}"
        for i, (rank, _, is_writable) in enumerate(kinds)
    ]
    source = (
        f"lambda {', '.join(f'x{i}' for i in range(len(kinds)))}: {' and '.join(tests) or True}"
    )
    return eval(source, {f"t{i}": x[1] for i, x in enumerate(kinds)})  # type: ignore[no-any-return]


class NumpyLibrary(InertArrays):
    def view(self, name: str, array: np.ndarray) -> Array:
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise ArgumentTypeError(
                f"{name} is a {type(array).__name__}, and a kernel would ignore its mask;"
                " pass its .filled(0) or its .data"
            )
        dtype, address = dtype_of(name, array.dtype), _address(array)
        layout = Layout(dtype, array.shape, array.strides, alignment_of(address))
        return Array(layout, address, CPU, self, array, array.flags.writeable)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> np.ndarray:
        try:
            return np.empty(shape, NUMPY_DTYPES[dtype])
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"there is no memory for a {dtype} result of {shape}") from None

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        memory = self.empty((size,), DType.INT8, device, stream)
        return memory, _address(memory)

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> np.ndarray:
        return values

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def current_stream(self, device: Device) -> int:
        return 0

    def shortcuts(self) -> Shortcuts:
        return Shortcuts(attrgetter("strides"), False, _address, len)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        if len(arrays) > _FEW:
            return matcher(arrays, "ndim", "dtype", "flags.writeable")
        return _matcher_of_few(tuple((x.ndim, x.dtype, x.flags.writeable) for x in arrays))

    def stream_finder(self, device: Device) -> Callable[[], int]:
        return int

    def allocator(self, dtype: DType, device: Device, stream: int | None) -> Allocator:
        return lambda shape, strides: self.empty(shape, dtype, device, 0)
