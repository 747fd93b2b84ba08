"""Arrays taken straight from a card's driver, so that the command line needs no PyTorch."""

import weakref
from dataclasses import dataclass

import numpy as np

from gemmgen.arrays.array import Array, Device, InertArrays, Layout, alignment_of
from gemmgen.arrays.numpy_library import NUMPY_DTYPES, NumpyLibrary
from gemmgen.model.dtypes import DType
from gemmgen.runtime.cards import Card, card


class DeviceCopy:
    """A card's copy of a contiguous NumPy array."""

    def __init__(self, host: np.ndarray, device: Device, stream: int = 0) -> None:
        self.host, self.device = host, device
        self.card: Card = card(device)
        self.address = self.card.allocate(host.nbytes, stream)
        weakref.finalize(self, self.card.free, self.address, stream)

    def send(self) -> None:
        self.card.copy_to_device(self.address, self.host)

    def fetch(self) -> None:
        self.card.copy_to_host(self.host, self.address)

    def view(self, window: np.ndarray) -> "DriverArray":
        """The card's counterpart of a view of the host array."""
        layout = NumpyLibrary().view("window", window).layout
        address = self.address + window.ctypes.data - self.host.ctypes.data
        return DriverArray(self, address, layout._replace(alignment=alignment_of(address)))


@dataclass(frozen=True)
class DriverArray:
    memory: DeviceCopy
    address: int
    layout: Layout


class DriverLibrary(InertArrays):
    def view(self, name: str, array: DriverArray) -> Array:
        return Array(array.layout, array.address, array.memory.device, self, array)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> DriverArray:
        memory = DeviceCopy(np.empty(shape, NUMPY_DTYPES[dtype]), device, stream)
        return memory.view(memory.host)

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        memory = self.empty((size,), DType.INT8, device, stream)
        return memory, memory.address

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> DriverArray:
        memory = DeviceCopy(values, device)
        memory.send()
        return memory.view(values)

    def download(self, array: DriverArray) -> np.ndarray:
        memory, layout = array.memory, array.layout
        memory.fetch()
        start = array.address - memory.address
        dtype = NUMPY_DTYPES[layout.dtype]
        return np.ndarray(layout.shape, dtype, memory.host.data, start, layout.strides)

    def current_stream(self, device: Device) -> int:
        return 0
