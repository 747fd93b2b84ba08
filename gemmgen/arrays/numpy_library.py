"""NumPy's arrays."""

import ml_dtypes
import numpy as np

from gemmgen.arrays.array import CPU, Array, Device, Layout, alignment_of, parse_dtype
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import OutOfMemoryError

NUMPY_DTYPES: dict[DType, np.dtype] = {
    dtype: np.dtype(getattr(ml_dtypes, dtype, dtype.value)) for dtype in DType
}
_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}


class NumpyLibrary:
    def view(self, name: str, array: np.ndarray) -> Array:
        dtype = _DTYPES.get(array.dtype) or parse_dtype(name, array.dtype)
        address = array.ctypes.data
        layout = Layout(dtype, array.shape, array.strides, alignment_of(address))
        return Array(layout, address, CPU, self, array, array.flags.writeable)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> np.ndarray:
        try:
            return np.empty(shape, NUMPY_DTYPES[dtype])
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"there is no memory for a {dtype} result of {shape}") from None

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> np.ndarray:
        return values

    def download(self, array: np.ndarray) -> np.ndarray:
        return array

    def current_stream(self, device: Device) -> int:
        return 0

    def note_write(self, array: np.ndarray) -> None:
        pass
