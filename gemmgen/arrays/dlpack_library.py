"""The arrays of any other library, by way of DLPack."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gemmgen.arrays.array import (
    Allocator,
    Array,
    Device,
    InertArrays,
    Shortcuts,
    check_elements_aligned,
    matcher,
)
from gemmgen.arrays.dlpack import Export
from gemmgen.arrays.driver_library import DriverLibrary
from gemmgen.arrays.numpy_library import NumpyLibrary
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError


class Foreign(InertArrays):
    """The base of the DLPack libraries. DLPack has no allocator and no current stream, so new
    memory is NumPy's or the driver's."""

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        if device.is_card:
            raise ArgumentError(
                f"out is None, but DLPack cannot make an array on {device}; the call needs out"
            )
        return NumpyLibrary().empty(shape, dtype, device, stream)

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        return _own(device).scratch(size, device, stream)

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> Any:
        return _own(device).upload(values, device, stream)

    def current_stream(self, device: Device) -> int:
        return 0

    def allocator(self, dtype: DType, device: Device, stream: int | None) -> Allocator:
        return lambda shape, strides: self.empty(shape, dtype, device, 0)

    def _viewed(self, name: str, export: Export, owner: Any) -> Array:
        layout = export.layout
        if export.device.is_card:
            check_elements_aligned(name, layout)
        library: Any = self
        return Array(layout, export.address, export.device, library, owner, export.writable)


class DlpackLibrary(Foreign):
    """The library of any object with `__dlpack__`.

    Each view has an instance of its own, which holds the export and so keeps the memory alive.
    """

    def __init__(self, export: Export | None = None) -> None:
        self._export = export

    def view(self, name: str, array: Any) -> Array:
        export = Export(name, array)
        return DlpackLibrary(export)._viewed(name, export, array)

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(Export("an array", array))


class ExportLibrary(Foreign):
    """The library of an Export that is given as an operand.

    Its maker answers for its life and for the order of streams, so calls can be warm.
    """

    def view(self, name: str, array: Export) -> Array:
        return self._viewed(name, array, array)

    def download(self, array: Export) -> np.ndarray:
        return np.asarray(array)

    def shortcuts(self) -> Shortcuts:
        return Shortcuts(attrgetter("strides"), False, attrgetter("address"), len)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        kinds, ranks = matcher(arrays, "dtype", "device", "writable"), _ranks(arrays)
        return lambda *others: kinds(*others) and _ranks(others) == ranks

    def stream_finder(self, device: Device) -> Callable[[], int]:
        return int


DLPACK = DlpackLibrary()
"""The one that holds no export, and so may be kept."""


def _ranks(arrays: Sequence[Export]) -> list[int]:
    return [len(x.shape) for x in arrays]


def _own(device: Device) -> DriverLibrary | NumpyLibrary:
    return DriverLibrary() if device.is_card else NumpyLibrary()
