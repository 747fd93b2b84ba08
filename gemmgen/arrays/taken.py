"""An array whose rows or matrices are picked by an index, with no copy."""

from __future__ import annotations

from typing import Any

from gemmgen.arrays.array import Array, Picking
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.placeholder import outline, swapped
from gemmgen.arrays.quantized import Quantized
from gemmgen.model.dtypes import NIBBLES
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import LARGEST_SIZE

_INDEX_TYPES = "int32", "int64"


class Taken:
    """The `source`, with the dimensions of the `index` in place of its `axis`.

    Only gemmgen's own calls give an index of several dimensions, and then the axis is 0.
    """

    __slots__ = "axis", "index", "source"

    def __init__(self, source: Any, index: Any, axis: int) -> None:
        self.source, self.index, self.axis = source, index, axis

    @property
    def shape(self) -> tuple[Any, ...]:
        whole = outline(self.source)[0]
        return *whole[: self.axis], *outline(self.index)[0], *whole[self.axis + 1 :]

    @property
    def dtype(self) -> Any:
        return outline(self.source)[1]

    @property
    def T(self) -> Taken:
        rank, result = len(self.shape), self
        for first in range(rank // 2):
            result = result._swapped(first, rank - 1 - first)
        return result

    @property
    def mT(self) -> Taken:
        if (rank := len(outline(_values_of(self.source))[0])) < 2:
            raise ArgumentError(f"mT needs two dimensions, but the shape is {self.shape}")
        return self._swapped(rank - 2, rank - 1)

    def __repr__(self) -> str:
        return f"<taken along axis {self.axis}: {self.dtype} of shape {self.shape}>"

    def _swapped(self, first: int, second: int) -> Taken:
        x, axis = self.source, {first: second, second: first}.get(self.axis, self.axis)
        if not isinstance(x, Quantized):
            return Taken(swapped(x, first, second), self.index, axis)
        return Taken(x.mT if second == first + 1 else x.T, self.index, axis)


def take(x: Any, index: Any) -> Taken:
    """Stand for `x[index]` in `gemm` or `gemm_ragged`, as any operand, without the copy.

    Args:
        x: A matrix, whose rows are picked, or a stack of matrices or of other values. It may be
            `Quantized`, if a matrix's blocks are one row high.
        index: A 1-D int32 or int64 array on `x`'s device, which is read at each launch. An entry
            of -1 reads as zeros, and is not written.

    Returns:
        An object with `shape`, `dtype`, `T` and `mT`.

    Example:
        >>> import numpy as np, gemmgen
        >>> rows = np.array([[1, 1], [2, 2]], np.float32)
        >>> picked = gemmgen.take(rows, np.array([1, -1, 0]))
        >>> gemmgen.gemm(picked, np.ones(2, np.float32)).tolist()
        [4.0, 0.0, 2.0]
    """
    for name, given in (("x", x), ("index", index)):
        if not (is_array(given) or (name == "x" and isinstance(given, Quantized))):
            raise ArgumentTypeError(
                f"take's {name} is a {type(given).__name__}; it must be an array or a Placeholder"
            )
    if not (rank := len(x.shape if isinstance(x, Quantized) else outline(x)[0])):
        raise ArgumentError("take's x has shape (); it must have rows")
    if rank == 2 and isinstance(x, Quantized):
        check_whole_rows(x)
    shape, dtype = outline(index)
    if len(shape) != 1:
        raise ArgumentError(f"take's index has shape {tuple(shape)}; it must be 1-D")
    # NumPy takes microseconds to name a type.
    if dtype not in _INDEX_TYPES and str(dtype).rpartition(".")[2] not in _INDEX_TYPES:
        raise ArgumentTypeError(f"take's index has type {dtype}; it must be int32 or int64")
    return Taken(x, index, 0)


def _values_of(x: Any) -> Any:
    return x.values if isinstance(x, Quantized) else x


def check_whole_rows(x: Quantized) -> None:
    if x.block[0] != 1:
        raise ArgumentError(f"take's x has blocks of {x.block}; each row needs scales of its own")
    if x.element in NIBBLES and x.packed_axis == -2:
        raise ArgumentError("take's x has two rows in each byte; each needs bytes of its own")


def taken_view(name: str, taken: Taken, source: Array) -> Array:
    """An Array with the shape of `x[index]` and the strides of `x`, whose view, or that of one of
    its parts, is the `source`."""
    lengths, axis = view(name, taken.index).layout.shape, taken.axis
    shape, strides, block = source.layout.shape, source.layout.strides, source.layout.block
    if shape[axis] > LARGEST_SIZE:
        raise ArgumentError(f"{name} is taken from {shape[axis]} rows; the limit is {LARGEST_SIZE}")
    if not shape[axis] and 0 not in lengths:
        raise ArgumentError(f"{name} is taken from an array of shape {shape}, which has nothing")
    layout = source.layout._replace(
        shape=(*shape[:axis], *lengths, *shape[axis + 1 :]),
        strides=(*strides[:axis], *[0] * (len(lengths) - 1), *strides[axis:]),
        picking=Picking(axis + len(lengths) - 1, shape[axis]),
        block=block and (*block[:axis], *[1] * (len(lengths) - 1), *block[axis:]),
    )
    return source._replace(layout=layout)
