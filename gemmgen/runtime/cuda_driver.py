"""A card, through the CUDA driver."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from gemmgen.model.errors import DeviceError


@cache
def driver() -> Any:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise DeviceError("NVIDIA cards need the cuda extra: install gemmgen[cuda]") from error
    try:
        checked(bindings.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise DeviceError("there is no NVIDIA driver on this machine") from error
    return bindings


def checked(function: Callable[..., Any], *arguments: object) -> Any:
    """Call the driver, and return the one result that follows its status, if there is one."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


def card_count() -> int:
    try:
        return int(checked(driver().cuDeviceGetCount))
    except DeviceError:
        return 0


@cache
def card(ordinal: int) -> "Card":
    return Card(ordinal)


class Card:
    """Uses the device's primary context, as PyTorch and CuPy do."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = cuda = driver()
        device = checked(cuda.cuDeviceGet, ordinal)
        self._context = checked(cuda.cuDevicePrimaryCtxRetain, device)

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cuda.cuDeviceGetAttribute, which, device))

        self.name: str = checked(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        self.capability = (
            attribute("COMPUTE_CAPABILITY_MAJOR"),
            attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call the driver in this card's context. A thread may have another current, or none."""
        cuda = self._cuda
        if int(checked(cuda.cuCtxGetCurrent)) == int(self._context):
            return checked(function, *arguments)
        checked(cuda.cuCtxPushCurrent, self._context)
        try:
            return checked(function, *arguments)
        finally:
            checked(cuda.cuCtxPopCurrent)

    def is_capturing(self, stream: int) -> bool:
        return bool(self.call(self._cuda.cuStreamIsCapturing, stream))

    def allocate(self, size: int, stream: int) -> int:
        return int(self.call(self._cuda.cuMemAllocAsync, max(size, 1), stream))

    def free(self, address: int, stream: int) -> None:
        # After a fault every call fails, and the fault has been reported.
        with suppress(DeviceError):
            self.call(self._cuda.cuMemFreeAsync, address, stream)

    def copy_to_device(self, address: int, host: np.ndarray) -> None:
        self.call(self._cuda.cuMemcpyHtoD, address, host.ctypes.data, host.nbytes)

    def copy_to_host(self, host: np.ndarray, address: int) -> None:
        self.call(self._cuda.cuMemcpyDtoH, host.ctypes.data, address, host.nbytes)

    def wait_for(self, stream: int) -> None:
        self.call(self._cuda.cuStreamSynchronize, stream)

    def synchronize(self) -> None:
        self.call(self._cuda.cuCtxSynchronize)
