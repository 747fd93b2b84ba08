"""CuPy's arrays. This module is imported only once a caller has passed one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from gemmgen.arrays.array import (
    Allocator,
    Array,
    Device,
    InertArrays,
    Layout,
    Shortcuts,
    alignment_of,
    check_elements_aligned,
    matcher,
)
from gemmgen.arrays.driver_library import DriverLibrary
from gemmgen.arrays.numpy_library import NUMPY_DTYPES, dtype_of
from gemmgen.model.dtypes import FP8, DType
from gemmgen.model.errors import OutOfMemoryError
from gemmgen.runtime.cards import card

_KIND = "hip" if cupy.cuda.runtime.is_hip else "cuda"


class CupyLibrary(InertArrays):
    def view(self, name: str, array: cupy.ndarray) -> Array:
        address = array.data.ptr
        layout = Layout(
            dtype_of(name, array.dtype), array.shape, array.strides, alignment_of(address)
        )
        check_elements_aligned(name, layout)
        return Array(layout, address, Device(_KIND, array.device.id), self, array)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        with self._on(device, stream):
            try:
                # CuPy makes no fp8 array, but views bytes as one.
                made = cupy.empty(shape, NUMPY_DTYPES[DType.UINT8 if dtype in FP8 else dtype])
                return made.view(NUMPY_DTYPES[dtype]) if dtype in FP8 else made
            except MemoryError as error:
                raise OutOfMemoryError(str(error)) from error

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        """The driver's memory during a capture, as CuPy's pool would reuse a graph's scratch."""
        if card(device).is_capturing(stream):
            return DriverLibrary().scratch(size, device, stream)
        memory = self.empty((size,), DType.INT8, device, stream)
        return memory, memory.data.ptr

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> cupy.ndarray:
        with self._on(device, self.current_stream(device) if stream is None else stream):
            return cupy.array(values, blocking=stream is None)

    def download(self, array: cupy.ndarray) -> np.ndarray:
        return np.asarray(array.get())

    def current_stream(self, device: Device) -> int:
        return int(cupy.cuda.get_current_stream(device.ordinal).ptr)

    def shortcuts(self) -> Shortcuts:
        return Shortcuts(attrgetter("strides"), False, attrgetter("data.ptr"), len)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        return matcher(arrays, "ndim", "dtype", "data.device_id")

    def stream_finder(self, device: Device) -> Callable[[], int]:
        return partial(self.current_stream, device)

    def allocator(self, dtype: DType, device: Device, stream: int | None) -> Allocator:
        return lambda shape, strides: self.empty(
            shape, dtype, device, self.current_stream(device) if stream is None else stream
        )

    @contextmanager
    def _on(self, device: Device, stream: int) -> Iterator[None]:
        """Makes the device and the stream current, since the pool keeps memory by stream."""
        is_current = stream == self.current_stream(device)
        with cupy.cuda.Device(device.ordinal), nullcontext() if is_current else _wrapped(stream):
            yield


def _wrapped(stream: int) -> Any:
    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
