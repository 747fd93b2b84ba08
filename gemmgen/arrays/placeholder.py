"""Arrays with no memory, for planning."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmgen.arrays.array import NOWHERE, Array, Device, Layout, packed_strides, parse_dtype
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import WIDEST_ACCESS


class Placeholder:
    """Stands for an array in `gemmgen.plan`, so that a target can be planned with no device.

    `strides` count elements, and default to packed row-major. Its start counts as aligned.
    """

    def __init__(
        self, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None
    ) -> None:
        self._shape = integers("shape", shape)
        self._dtype = parse_dtype("dtype", dtype)
        if any(size < 0 for size in self._shape):
            raise ArgumentError(f"shape is {self._shape}; sizes cannot be negative")
        self._strides = (
            packed_strides(self._shape, 1) if strides is None else integers("strides", strides)
        )
        if len(self._strides) != len(self._shape):
            raise ArgumentError(
                f"strides is {self._strides} and shape is {self._shape}; their lengths must agree"
            )

    def __repr__(self) -> str:
        return f"Placeholder({self._shape}, {self._dtype.value!r}, {self._strides})"


def integers(name: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentTypeError(
            f"{name} is {values!r}; it must be a sequence of integers"
        ) from None


class PlaceholderLibrary:
    def view(self, name: str, array: Placeholder) -> Array:
        strides = tuple(stride * array._dtype.size for stride in array._strides)
        return Array(
            Layout(array._dtype, array._shape, strides, WIDEST_ACCESS), 0, NOWHERE, self, array
        )

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> Placeholder:
        return Placeholder(shape, dtype)

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> Placeholder:
        return Placeholder(values.shape, values.dtype)

    def download(self, array: Placeholder) -> np.ndarray:
        raise ArgumentTypeError(f"{array!r} has no values to read")

    def current_stream(self, device: Device) -> int:
        return 0

    def note_write(self, array: Placeholder) -> None:
        pass


PLACEHOLDERS = PlaceholderLibrary()
