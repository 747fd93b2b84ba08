"""An NVIDIA card, through the CUDA driver."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from gemmgen.model.errors import DeviceError
from gemmgen.model.forks import delaying_forks
from gemmgen.model.kernel import Kernel
from gemmgen.runtime.block import Values
from gemmgen.runtime.cuda_kernel import LoadedKernel
from gemmgen.runtime.cuda_work import work_on
from gemmgen.runtime.holds import Work
from gemmgen.runtime.status import checked

# The first that assembles PTX 8.5, which the kernels are written in.
_OLDEST_DRIVER = 12050
_HOPPER = 9
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n\0"


@cache
def driver() -> Any:
    try:
        with delaying_forks():
            from cuda.bindings import driver as bindings
    except ImportError as error:
        raise DeviceError("NVIDIA cards need the cuda extra: install gemmgen[cuda]") from error
    try:
        _check_versions(checked(bindings.cuDriverGetVersion), bindings.CUDA_VERSION)
        checked(bindings.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise DeviceError("there is no NVIDIA driver on this machine") from error
    return bindings


def _check_versions(installed: int, bindings: int) -> None:
    """Refuses a driver that is too old. CUDA numbers version 12.5 as 12050."""
    major, needed = installed // 1000, bindings // 1000
    found = f"the NVIDIA driver is for CUDA {major}.{installed % 1000 // 10}"
    if installed < _OLDEST_DRIVER:
        raise DeviceError(f"{found}; install one for CUDA {max(needed, 12.5)} or later")
    if major < needed:
        raise DeviceError(
            f"{found}, but cuda-bindings is for CUDA {needed};"
            f" install 'cuda-bindings<{major + 1}', or a newer driver"
        )


class CudaCard:
    """An NVIDIA card, in its primary context, which PyTorch and CuPy use too."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = cuda = driver()
        device = checked(cuda.cuDeviceGet, ordinal)
        self._context = checked(cuda.cuDevicePrimaryCtxRetain, device)

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cuda.cuDeviceGetAttribute, which, device))

        self.name: str = checked(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self.architecture = f"sm_{major}{minor}"
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.clusters_of_four = self._clusters(4, self.shared_bytes) if major == _HOPPER else 0
        self._loaded = cache(lambda kernel: LoadedKernel(kernel, cuda, self.call))

    def _clusters(self, size: int, shared_bytes: int) -> int:
        """How many clusters of a size run at once, if each block takes so much shared memory."""
        cuda = self._cuda
        module = self.call(cuda.cuModuleLoadData, _EMPTY_KERNEL)
        function = self.call(cuda.cuModuleGetFunction, module, b"empty")
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
        cluster, config = cuda.CUlaunchAttribute(), cuda.CUlaunchConfig()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
        config.blockDimX = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [cluster], 1
        return int(self.call(cuda.cuOccupancyMaxActiveClusters, function, config))

    @staticmethod
    def count() -> int:
        return int(checked(driver().cuDeviceGetCount))

    def bound(self, kernel: Kernel, values: Values, stream: int) -> Callable[[], None]:
        return self._loaded(kernel).bound(values, stream)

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

    def work_on(self, stream: int) -> Work:
        return work_on(self._cuda, self.call, stream)

    def capture(self, record: Callable[[int], None]) -> Callable[[], None]:
        cuda = self._cuda
        stream = int(self.call(cuda.cuStreamCreate, 0))
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call(cuda.cuStreamBeginCapture, stream, mode)
        record(stream)
        graph = self.call(cuda.cuGraphInstantiate, self.call(cuda.cuStreamEndCapture, stream), 0)
        return lambda: self.call(cuda.cuGraphLaunch, graph, stream)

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
