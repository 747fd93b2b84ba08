"""Finds the library that an argument belongs to."""

import sys
from functools import cache
from typing import Any

import numpy as np

from gemmgen.arrays.array import Array, Library
from gemmgen.arrays.dlpack import Export
from gemmgen.arrays.dlpack_library import DLPACK, ExportLibrary
from gemmgen.arrays.driver_library import DriverArray, DriverLibrary
from gemmgen.arrays.numpy_library import NumpyLibrary
from gemmgen.arrays.placeholder import PLACEHOLDERS, Placeholder
from gemmgen.model.errors import ArgumentTypeError
from gemmgen.model.forks import delaying_forks


def is_array(value: object) -> bool:
    kind: type = type(value)
    return _library_of(kind) is not None


def view(name: str, array: Any) -> Array:
    kind: type = type(array)
    library = _library_of(kind)
    if library is None:
        raise ArgumentTypeError(
            f"{name} is a {kind.__name__}; it must be a NumPy or CuPy array, a PyTorch tensor,"
            " or have __dlpack__"
        )
    return library.view(name, array)


@cache
def _library_of(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return NumpyLibrary()
    if issubclass(kind, Placeholder):
        return PLACEHOLDERS
    if issubclass(kind, DriverArray):
        return DriverLibrary()
    if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
        with delaying_forks():
            from gemmgen.arrays.torch_library import TorchLibrary
        return TorchLibrary()
    if "cupy" in sys.modules and issubclass(kind, sys.modules["cupy"].ndarray):
        with delaying_forks():
            from gemmgen.arrays.cupy_library import CupyLibrary
        return CupyLibrary()
    if issubclass(kind, Export):
        return ExportLibrary()
    return DLPACK if hasattr(kind, "__dlpack__") else None
