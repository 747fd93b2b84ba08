"""Arrays with no memory, for planning."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gemmgen.arrays.array import (
    NOWHERE,
    Array,
    Device,
    InertArrays,
    Layout,
    packed_strides,
    parse_dtype,
)
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import WIDEST_ACCESS

Ranges = tuple[range | None, ...]
"""The sizes that each dimension may take, or None where it has only one."""


class Placeholder:
    """Stands for an array in `gemmgen.plan`, so that a target can be planned with no device.

    Its start counts as aligned.

    Args:
        shape: Its sizes. One may be a `range`, and the plan then takes any size in that.
        dtype: A NumPy or PyTorch type, or its name.
        strides: Counts of elements. The default is packed row-major.

    Example:
        >>> import gemmgen
        >>> a = gemmgen.Placeholder((8, 256, 256), "bfloat16")
        >>> "wgmma" in gemmgen.plan(gemmgen.gemm, a, a, target="sm_90a").ir("asm")
        True
    """

    def __init__(
        self, shape: Sequence[int | range], dtype: Any, strides: Sequence[int] | None = None
    ) -> None:
        largest, self._ranges = largest_and_ranges(shape)
        sizes, element = integers("shape", largest), parse_dtype("dtype", dtype)
        self._is_packed = strides is None
        if any(size < 0 for size in sizes):
            raise ArgumentError(f"shape is {sizes}; sizes cannot be negative")
        steps = packed_strides(sizes, 1) if strides is None else integers("strides", strides)
        if len(steps) != len(sizes):
            raise ArgumentError(
                f"strides is {steps} and shape is {sizes}; their lengths must agree"
            )
        self._layout = Layout(element, sizes, tuple(x * element.size for x in steps), WIDEST_ACCESS)

    def __repr__(self) -> str:
        (shape, dtype), steps = outline_of(self), self._layout.strides
        is_packed = self._is_packed and steps == packed_strides(self._layout.shape, dtype.size)
        strides = None if is_packed else tuple(x // dtype.size for x in steps)
        return f"Placeholder({shape}, {dtype.value!r}, {strides})"


def standing_for(layout: Layout, is_packed: bool = False) -> Placeholder:
    """A Placeholder with any Layout, whose sizes may be Recorded."""
    made = Placeholder.__new__(Placeholder)
    made._layout, made._ranges, made._is_packed = layout, (None,) * len(layout.shape), is_packed
    return made


def outline_of(array: Placeholder) -> tuple[tuple[int | range, ...], DType]:
    """A Placeholder's shape, with its ranges, and its type."""
    sizes = zip(array._ranges, array._layout.shape, strict=True)
    return tuple(x or size for x, size in sizes), array._layout.dtype


def outline(array: Any) -> tuple[tuple[Any, ...], Any]:
    """The shape and the type of any array, or of what stands for one."""
    if isinstance(array, Placeholder):
        return outline_of(array)
    try:
        return array.shape, array.dtype
    except AttributeError:
        raise ArgumentTypeError(
            f"a {type(array).__name__} has no shape or dtype, which take and Quantized read"
        ) from None


def swapped(array: Any, first: int, second: int) -> Any:
    """Any array, with two of its axes exchanged."""
    if not isinstance(array, Placeholder):
        return array.swapaxes(first, second)

    def each(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(values[{first: second, second: first}.get(i, i)] for i in range(len(values)))

    layout = array._layout
    layout = layout._replace(shape=each(layout.shape), strides=each(layout.strides))
    made = standing_for(layout, array._is_packed)
    made._ranges = each(array._ranges)
    return made


def transposed(array: Any) -> Any:
    """Any array's mT."""
    if not isinstance(array, Placeholder):
        return array.mT
    rank = len(array._ranges)
    return swapped(array, rank - 2, rank - 1)


def largest_and_ranges(shape: Any) -> tuple[Any, Ranges]:
    """A shape's largest sizes, at which a call is checked, and its ranges.

    What is not a shape is left for that check to refuse.
    """
    if not isinstance(shape, Iterable):
        return shape, ()
    shape = tuple(shape)
    for size in shape:
        if isinstance(size, range) and (not size or size.start < 0 or size.step < 0):
            raise ArgumentError(
                f"shape holds {size}; a range must rise from 0 or more, and hold a size"
            )
    ranges = tuple(x if isinstance(x, range) and x[0] < x[-1] else None for x in shape)
    return tuple(x[-1] if isinstance(x, range) else x for x in shape), ranges


def ranges_of(array: Array) -> Ranges:
    is_placeholder = isinstance(array.owner, Placeholder)
    return array.owner._ranges if is_placeholder else (None,) * len(array.layout.shape)


def has_fixed_strides(array: Array) -> bool:
    """Whether an array is a Placeholder whose strides stay the same throughout its ranges."""
    return isinstance(array.owner, Placeholder) and not array.owner._is_packed


def integers(name: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentTypeError(
            f"{name} is {values!r}; it must be a sequence of integers"
        ) from None


class PlaceholderLibrary(InertArrays):
    def view(self, name: str, array: Placeholder) -> Array:
        return Array(array._layout, 0, NOWHERE, self, array)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> Placeholder:
        strides = packed_strides(shape, dtype.size)
        return standing_for(Layout(dtype, shape, strides, WIDEST_ACCESS), is_packed=True)

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        return None, 0

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> Placeholder:
        return Placeholder(values.shape, values.dtype)

    def download(self, array: Placeholder) -> np.ndarray:
        raise ArgumentTypeError(f"{array!r} has no values to read")

    def current_stream(self, device: Device) -> int:
        return 0


PLACEHOLDERS = PlaceholderLibrary()
