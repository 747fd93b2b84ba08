"""Elementwise work in an array's own library, as far as NumPy, CuPy and PyTorch spell it alike."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import Any

import numpy as np

from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentTypeError


class Arithmetic:
    """Operations on arrays of the library and the device of `like`.

    None waits for that device, or copies from the host.
    """

    def __init__(self, name: str, like: Any) -> None:
        for library, kind in (("numpy", "ndarray"), ("torch", "Tensor"), ("cupy", "ndarray")):
            if library in sys.modules and isinstance(like, getattr(sys.modules[library], kind)):
                self.library, self.functions, self._like = library, sys.modules[library], like
                self._kind = getattr(self.functions, kind)
                return
        raise ArgumentTypeError(f"{name} is a {type(like).__name__}, which has no values to read")

    def holds(self, array: Any) -> bool:
        return isinstance(array, self._kind) and array.device == self._like.device

    def entered(self) -> AbstractContextManager[Any]:
        """A context that makes CuPy's device current, or silences NumPy's warnings."""
        if self.library == "numpy":
            return np.errstate(all="ignore")
        return self._like.device if self.library == "cupy" else nullcontext()

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        if self.library == "torch":
            return self._like.new_empty(shape, dtype=self._type(dtype))
        return self.functions.empty_like(self._like, self._type(dtype), "C", shape=shape)

    def integers(self, count: int) -> Any:
        place = {"device": self._like.device} if self.library == "torch" else {}
        return self.functions.arange(count, dtype=self._type(DType.INT32), **place)

    def bits_as(self, array: Any, dtype: DType) -> Any:
        return array.view(self._type(dtype))

    def converted(self, array: Any, dtype: DType) -> Any:
        """A row-major copy of an array, in another type."""
        result = self.empty(array.shape, dtype)
        result[...] = array
        return result

    def _type(self, dtype: DType) -> Any:
        is_torch = self.library == "torch"
        return getattr(self.functions, dtype.value) if is_torch else NUMPY_DTYPES[dtype]


def in_blocks(whole: Any, block: Sequence[int | None], each: Any) -> Iterator[tuple[Any, Any]]:
    """Views of the last two axes as (blocks, rows, blocks, columns), with those of an array that
    has one value for `each` block. The whole blocks are one view, and each kind of partial one
    another, so nothing is padded."""
    *batch, rows, columns = whole.shape
    for down, across in product(_stretches(rows, block[0]), _stretches(columns, block[1])):
        (top, high, height), (left, wide, width) = down, across
        first_row, first_column = top * (block[0] or 0), left * (block[1] or 0)
        part = whole[
            ..., first_row : first_row + high * height, first_column : first_column + wide * width
        ]
        own = each[..., top : top + high, None, left : left + wide, None]
        yield part.reshape(*batch, high, height, wide, width), own


def _stretches(size: int, side: int | None) -> list[tuple[int, int, int]]:
    """For each run of equal blocks: the first, how many they are, and their side."""
    count, rest = (size // side, size % side) if side else (0, size)
    return [x for x in ((0, count, side or 0), (count, 1, rest)) if x[1] and x[2]]
