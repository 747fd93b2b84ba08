"""The number 1 as a factor, by which a sum becomes a product."""

from functools import cache
from typing import Any

import numpy as np

from gemmgen.arrays.array import Device, Library, QuickLibrary
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.model.dtypes import DType


def has_ones(x: Any) -> bool:
    """Whether `one_like` can make a 1 in this operand's library."""
    return is_array(x) and issubclass(type(view("an operand", x).library), QuickLibrary)


def one_like(x: Any) -> Any:
    """A 0-d array of 1 to go with `x`. It is real, which halves the work beside a complex one."""
    array = view("an operand", x)
    return _one(array.library, array.device, array.layout.dtype.real)  # type: ignore[arg-type]


@cache
def _one(library: Library, device: Device, dtype: DType) -> Any:
    return library.upload(np.ones(1, NUMPY_DTYPES[dtype]), device, None)[0, ...]
