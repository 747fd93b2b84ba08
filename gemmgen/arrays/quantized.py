"""A matrix of narrow codes with a scale for each block, as a checkpoint stores it."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

from gemmgen.arrays.array import Array, blocks_in, parse_dtype
from gemmgen.arrays.dequantizing import dequantized
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.placeholder import outline, swapped
from gemmgen.model.dtypes import NIBBLES, REALS, UNSIGNED, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.quantization import BLOCK_SIDES, BYTES, SCALES, WHOLE

_ELEMENTS = DType.UINT8, DType.UINT4, DType.E2M1
_RAW_BYTES = DType.UINT8, DType.INT8
_LARGEST_WHOLE_ZERO = 255

Block = tuple[int | None, int | None]


class Quantized:
    """Stands for `(q[..., i, j] - zeros[..., i // r, j // c]) * scales[..., i // r, j // c]` as a
    factor. Nothing is copied, padded or repacked.

    Args:
        values: The codes q, as fp8 or int8; or with `element`, their bytes as uint8 or int8.
        scales: One for each block, as float32, bfloat16, float16, `float8_e4m3fn` or
            `float8_e8m0fnu`, with any strides. uint8 means e8m0.
        block: `(r, c)`, in elements. Each is 1, a power of two from 16 to 256, or None for the
            whole axis. Blocks at the edges may be partial.
        element: "uint8"; or "uint4" or "float4_e2m1fn", which lie two to a byte along the last
            axis, the low nibble first.
        zeros: For unsigned elements only: a number, or a uint8 array of the scales' shape.

    Example:
        >>> import numpy as np, gemmgen
        >>> codes, scales = np.full((3, 16), 0x9A, np.uint8), np.full((3, 1), 0.5, np.float32)
        >>> weights = gemmgen.Quantized(codes, scales, (1, 32), element="uint4", zeros=8)
        >>> weights.shape, gemmgen.gemm(np.ones(32, np.float32), weights.T).tolist()
        ((3, 32), [24.0, 24.0, 24.0])
    """

    __slots__ = "block", "element", "packed_axis", "scales", "values", "zeros"

    def __init__(
        self, values: Any, scales: Any, block: Block, *, element: Any = None, zeros: Any = None
    ) -> None:
        for name, given in (("values", values), ("scales", scales)):
            if not is_array(given):
                raise ArgumentTypeError(
                    f"{name} is a {type(given).__name__}; it must be an array or a Placeholder"
                )
        self.values, self.scales, self.block = values, scales, checked_block(block)
        self.element, self.packed_axis = _checked_element(element), -1
        self.zeros = _checked_zeros(zeros, self.element)
        self._check_types()
        self._check_shapes()

    @property
    def shape(self) -> tuple[Any, ...]:
        sizes = list(outline(self.values)[0])
        if self.element in NIBBLES:
            x = sizes[self.packed_axis]
            doubled = range(2 * x.start, 2 * x[-1] + 1, 2 * x.step) if type(x) is range else 2 * x
            sizes[self.packed_axis] = doubled
        return tuple(sizes)

    @property
    def dtype(self) -> Any:
        """That of its codes."""
        return self.element.value if self.element else outline(self.values)[1]

    @property
    def T(self) -> Quantized:
        if len(self.shape) > 2:
            raise ArgumentError(f"T would move the blocks of a {self.shape} stack; use mT")
        return self.mT

    @property
    def mT(self) -> Quantized:
        rank = len(self.shape)
        parts = (swapped(x, rank - 2, rank - 1) if is_array(x) else x for x in self.parts)
        turned = self.with_parts(*parts)
        turned.block, turned.packed_axis = self.block[::-1], -3 - self.packed_axis
        return turned

    def dequantize(self, dtype: Any) -> Any:
        """Return the values that it stands for, as a new array of its library.

        Args:
            dtype: float16, bfloat16, float32 or float64, or its name. The first two are rounded
                from float32.
        """
        result = parse_dtype("dtype", dtype)
        if result not in REALS:
            raise ArgumentTypeError(f"dtype is {result}; it must be {' or '.join(REALS)}")
        self._check_types()
        self._check_shapes()
        return dequantized(*self.parts, self.block, self.element, self.packed_axis, result)

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        return self.values, self.scales, self.zeros

    def with_parts(self, values: Any, scales: Any, zeros: Any) -> Quantized:
        """The same format on other arrays, which are checked only by a call."""
        made = Quantized.__new__(Quantized)
        made.values, made.scales, made.zeros = values, scales, zeros
        made.block, made.element, made.packed_axis = self.block, self.element, self.packed_axis
        return made

    def __repr__(self) -> str:
        return f"<quantized {self.dtype} of shape {self.shape}, in blocks of {self.block}>"

    def _check_types(self) -> None:
        allowed: dict[str, tuple[DType, ...]] = {"values": _RAW_BYTES if self.element else BYTES}
        allowed |= {"scales": (*SCALES, DType.UINT8), "zeros": (DType.UINT8,)}
        for (name, choices), part in zip(allowed.items(), self.parts, strict=True):
            dtype = str(outline(part)[1]).removeprefix("torch.") if is_array(part) else None
            if dtype and dtype not in choices:
                advice = ", or else give element" * (choices is BYTES and dtype == DType.UINT8)
                raise ArgumentTypeError(
                    f"{name} has type {dtype}; it must be {' or '.join(choices)}{advice}"
                )

    def _check_shapes(self) -> None:
        if len(stored := tuple(outline(self.values)[0])) < 2:
            raise ArgumentError(f"values has shape {stored}; it must be a matrix, or a stack")
        for name, part in (("scales", self.scales), ("zeros", self.zeros)):
            if is_array(part):
                given, whole = (
                    tuple(x[-1] if type(x) is range else x for x in each)
                    for each in (outline(part)[0], self.shape)
                )
                _check_blocks(name, given, whole, self.block)


def values_view(name: str, quantized: Quantized) -> Array:
    """Its layout counts elements, and so has blocks of two where those share a byte."""
    array = view(name, quantized.values)
    layout = array.layout._replace(dtype=quantized.element or array.layout.dtype)
    if quantized.element in NIBBLES:
        block = [1] * len(layout.shape)
        block[quantized.packed_axis] = 2
        shape = tuple(x * y for x, y in zip(layout.shape, block, strict=True))
        layout = layout._replace(shape=shape, block=tuple(block))
    return array._replace(layout=layout)


def blocks_view(name: str, quantized: Quantized, part: str, whole: tuple[int, ...]) -> Array:
    """That of its "scales" or its "zeros", with the shape of the `whole`."""
    array = view(name, getattr(quantized, part))
    dtype, sides = array.layout.dtype, (x or WHOLE for x in quantized.block)
    _check_blocks(name, array.layout.shape, whole, quantized.block)
    dtype = DType.E8M0 if dtype == DType.UINT8 and part == "scales" else dtype
    block = *[1] * (len(whole) - 2), *sides
    return array._replace(layout=array.layout._replace(dtype=dtype, shape=whole, block=block))


def blocks_shape(whole: tuple[int, ...], block: Block) -> tuple[int, ...]:
    (*batch, rows, columns), (height, width) = whole, block
    return *batch, blocks_in(rows, height or WHOLE), blocks_in(columns, width or WHOLE)


def _check_blocks(name: str, given: tuple[int, ...], whole: tuple[int, ...], block: Block) -> None:
    if tuple(given) != (needed := blocks_shape(whole, block)):
        raise ArgumentError(
            f"{name} has shape {tuple(given)}; for {whole} elements in blocks of {block},"
            f" it must have shape {needed}"
        )


def checked_block(block: Any) -> Block:
    is_a_pair = isinstance(block, tuple | list) and len(block) == 2
    if not is_a_pair or not all(x is None or _is_a_side(x) for x in block):
        raise ArgumentError(
            f"block is {block!r}; it must be two sides, each of which is"
            f" {', '.join(map(str, BLOCK_SIDES))} or None"
        )
    rows, columns = (x and int(x) for x in block)
    return rows, columns


def _is_a_side(side: Any) -> bool:
    return isinstance(side, Integral) and not isinstance(side, bool) and side in BLOCK_SIDES


def _checked_element(element: Any) -> DType | None:
    if element is None:
        return None
    if isinstance(element, str) and element not in _ELEMENTS:
        raise ArgumentError(f"element is {element!r}; it must be {' or '.join(_ELEMENTS)}, or None")
    return (
        DType(element)
        if isinstance(element, str)
        else _checked_element(parse_dtype("element", element).value)
    )


def _checked_zeros(zeros: Any, element: DType | None) -> Any:
    """A whole number of 8 bits becomes an int, which a kernel can subtract in any type."""
    if (zeros is None) == (element in UNSIGNED):
        shown = "None, but" if zeros is None else "given, but only"
        raise ArgumentError(f"zeros is {shown} uint4 and uint8 elements need zero points")
    if zeros is None or is_array(zeros):
        return zeros
    if not isinstance(zeros, Real):
        raise ArgumentTypeError(f"zeros is {zeros!r}; it must be a number or a uint8 array")
    number = float(zeros)
    return int(number) if number.is_integer() and 0 <= number <= _LARGEST_WHOLE_ZERO else number
