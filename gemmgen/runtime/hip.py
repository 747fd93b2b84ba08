"""An AMD card, through the HIP runtime."""

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from gemmgen.model.errors import DeviceError
from gemmgen.model.forks import delaying_forks
from gemmgen.model.kernel import Kernel, Launch
from gemmgen.runtime.block import FieldPacker, Values
from gemmgen.runtime.holds import Work
from gemmgen.runtime.status import checked


@cache
def runtime() -> Any:
    try:
        with delaying_forks():
            from hip import hip
            from rocm.bindings.util import paths
    except ImportError as error:
        raise DeviceError("AMD cards need the rocm extra: install gemmgen[rocm]") from error
    # PyTorch's wheels bring a runtime, whose streams and memory would mean nothing to another.
    # hip-python asks this function for its own at its first call.
    find, loaded = paths.get_library_path, _loaded_runtimes()
    if loaded:
        paths.get_library_path = lambda name: os.fsencode(loaded[0])
    try:
        checked(hip.hipGetDeviceCount)
    except (RuntimeError, DeviceError) as error:
        raise DeviceError(f"no AMD card can be used here: {error}") from error
    finally:
        paths.get_library_path = find
    return hip


class HipCard:
    # A code object runs on one chip only, so none asks how much shared memory there is.
    clusters_of_four = shared_bytes = 0

    def __init__(self, ordinal: int) -> None:
        self._hip, self._ordinal = runtime(), ordinal
        loaded = _loaded_runtimes()
        if len(loaded) > 1:
            raise DeviceError(
                f"two HIP runtimes are loaded, {' and '.join(loaded)};"
                " import PyTorch before anything else that uses HIP"
            )
        self._library = ctypes.CDLL(loaded[0])
        properties = checked(self._hip.hipGetDeviceProperties, ordinal)
        self.name: str = properties.name
        # Such as "gfx942:sramecc+:xnack-". A code object that names neither feature suits both.
        self.architecture: str = properties.gcnArchName.partition(":")[0]
        self.multiprocessors: int = properties.multiProcessorCount
        self._loaded = cache(self._load)

    @staticmethod
    def count() -> int:
        return int(checked(runtime().hipGetDeviceCount))

    def bound(self, kernel: Kernel, values: Values, stream: int) -> Callable[[], None]:
        return partial(self._launch, kernel, values, stream)

    def _launch(self, kernel: Kernel, values: Values, stream: int) -> None:
        packer, functions = self._loaded(kernel)
        # A kernel has one parameter, the block, which HIP copies before it returns.
        parameters = ctypes.c_char_p(packer.pack(values))
        for entry, function in functions:
            shape = values[entry.grid], 1, 1, entry.threads, 1, 1, entry.shared_bytes
            self._call(
                self._hip.hipModuleLaunchKernel,
                function,
                *shape,
                stream,
                ctypes.addressof(parameters),
                None,
            )

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call(self._hip.hipStreamIsCapturing, stream))

    def work_on(self, stream: int) -> Work:
        hip = self._hip
        if self.is_capturing(stream):
            # Held for good: HIP's graph instances are not known to keep user objects, as CUDA's do.
            return Work("graphs", lambda: False)
        event = self._call(hip.hipEventCreateWithFlags, hip.hipEventDisableTiming)
        self._call(hip.hipEventRecord, event, stream)
        return Work((self, stream), partial(self._has_passed, event))

    def _has_passed(self, event: Any) -> bool:
        # In the default mode, a query would spoil a capture that any thread has under way.
        # hip-python's form of this function takes no mode.
        hip, exchange = self._hip, self._library.hipThreadExchangeStreamCaptureMode
        mode = ctypes.c_int(hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed)
        exchange(ctypes.byref(mode))
        try:
            if hip.hipEventQuery(event)[0] == hip.hipError_t.hipErrorNotReady:
                # PyTorch would take that for the failure of its own next launch.
                hip.hipGetLastError()
                return False
            hip.hipEventDestroy(event)
            return True
        finally:
            exchange(ctypes.byref(mode))

    def capture(self, record: Callable[[int], None]) -> Callable[[], None]:
        hip = self._hip
        stream = int(self._call(hip.hipStreamCreateWithFlags, 0))
        mode = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed
        self._call(hip.hipStreamBeginCapture, stream, mode)
        record(stream)
        recorded = self._call(hip.hipStreamEndCapture, stream)
        graph = self._call(hip.hipGraphInstantiateWithFlags, recorded, 0)
        return lambda: self._call(hip.hipGraphLaunch, graph, stream)

    def allocate(self, size: int, stream: int) -> int:
        return int(self._call(self._hip.hipMallocAsync, max(size, 1), stream))

    def free(self, address: int, stream: int) -> None:
        # After a fault every call fails, and the fault has been reported.
        with suppress(DeviceError):
            self._call(self._hip.hipFreeAsync, address, stream)

    def copy_to_device(self, address: int, host: np.ndarray) -> None:
        self._call(self._hip.hipMemcpyHtoD, address, host.ctypes.data, host.nbytes)

    def copy_to_host(self, host: np.ndarray, address: int) -> None:
        self._call(self._hip.hipMemcpyDtoH, host.ctypes.data, address, host.nbytes)

    def wait_for(self, stream: int) -> None:
        self._call(self._hip.hipStreamSynchronize, stream)

    def synchronize(self) -> None:
        self._call(self._hip.hipDeviceSynchronize)

    def _load(self, kernel: Kernel) -> tuple[FieldPacker, list[tuple[Launch, Any]]]:
        """Loads a kernel. HIP may read the code object later, and the cache keeps it alive."""
        hip, interface = self._hip, kernel.interface
        module = self._call(hip.hipModuleLoadData, kernel.binary)
        return FieldPacker(interface.fields), [
            (entry, self._call(hip.hipModuleGetFunction, module, entry.function.encode()))
            for entry in interface.launches
        ]

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls HIP with this card current, since modules and the null stream are that device's."""
        hip = self._hip
        current = checked(hip.hipGetDevice)
        if current == self._ordinal:
            return checked(function, *arguments)
        checked(hip.hipSetDevice, self._ordinal)
        try:
            return checked(function, *arguments)
        finally:
            checked(hip.hipSetDevice, current)


def _loaded_runtimes() -> list[str]:
    return sorted(set(re.findall(r"/.*/libamdhip64\.so.*", Path("/proc/self/maps").read_text())))
