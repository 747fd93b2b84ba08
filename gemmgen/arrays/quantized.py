"""A matrix of narrow codes with a scale for each block, as a checkpoint stores it."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, cast

import numpy as np

from gemmgen.arrays.array import blocks_in, parse_dtype
from gemmgen.arrays.dequantizing import dequantized
from gemmgen.arrays.libraries import is_array
from gemmgen.arrays.placeholder import Placeholder, outline, transposed
from gemmgen.arrays.table import TableOwner
from gemmgen.model.dtypes import NIBBLES, REALS, UNSIGNED, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.quantization import BLOCK_SIDES, BYTES, SCALES, WHOLE

_ELEMENTS = {x.value: x for x in (DType.UINT8, DType.UINT4, DType.E2M1)}
_RAW_BYTES = DType.UINT8, DType.INT8
_TYPES = {"values": BYTES, "scales": (*SCALES, DType.UINT8), "zeros": (DType.UINT8,)}
_SIDES = {x: x for x in (None, *BLOCK_SIDES)}
_LARGEST_WHOLE_ZERO = 255
_NO_ARRAY = type(None), int, float

Block = tuple[int | None, int | None]


class Quantized:
    """Stands for `(q[..., i, j] - zeros[..., i // r, j // c]) * scales[..., i // r, j // c]`, as a
    factor or as `out`. Nothing is copied, padded or repacked.

    It has `shape`, `T`, `mT` and `dequantize(dtype)`, and its arguments as attributes. For
    `gemm_array` and `gemm_grouped`, list several, or give `Pointers` in place of each array.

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
        self.values, self.scales, self.block = values, scales, checked_block(block)
        self.element, self.packed_axis = _checked_element(element), -1
        self.zeros = _checked_zeros(zeros, self.element)
        self._check()

    @property
    def shape(self) -> tuple[Any, ...]:
        if isinstance(self.values, TableOwner):
            raise _no_one_shape()
        stored = outline(self.values)[0]
        if self.element not in NIBBLES:
            return tuple(stored)
        sizes = [*stored]
        x = sizes[self.packed_axis]
        doubled = range(2 * x.start, 2 * x[-1] + 1, 2 * x.step) if type(x) is range else 2 * x
        sizes[self.packed_axis] = doubled
        return tuple(sizes)

    @property
    def dtype(self) -> Any:
        """The type of its codes."""
        return self.element.value if self.element else outline(self.values)[1]

    @property
    def T(self) -> Quantized:
        if not isinstance(self.values, TableOwner) and len(self.shape) > 2:
            raise ArgumentError(f"T would move the blocks of a {self.shape} stack; use mT")
        return self.mT

    @property
    def mT(self) -> Quantized:
        zeros = self.zeros if isinstance(self.zeros, _NO_ARRAY) else _transposed(self.zeros)
        turned = self.with_parts(_transposed(self.values), _transposed(self.scales), zeros)
        turned.block, turned.packed_axis = (self.block[1], self.block[0]), -3 - self.packed_axis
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
        self._check()
        if isinstance(self.values, TableOwner):
            raise _no_one_shape()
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
        if isinstance(self.values, TableOwner):
            return f"<quantized {self.values!r}, in blocks of {self.block}>"
        return f"<quantized {self.dtype} of shape {self.shape}, in blocks of {self.block}>"

    def _check(self) -> None:
        """Refuses parts of the wrong type or shape. Tables are left for the call to check."""
        parts = [("values", self.values), ("scales", self.scales)]
        parts += [] if isinstance(self.zeros, _NO_ARRAY) else [("zeros", self.zeros)]
        is_listed, whole = isinstance(self.values, TableOwner), None
        for name, part in parts:
            if not (isinstance(part, TableOwner) if is_listed else _is_an_array(part)):
                needed = "Pointers, as values is" if is_listed else "an array or a Placeholder"
                raise ArgumentTypeError(f"{name} is a {type(part).__name__}; it must be {needed}")
            if is_listed:
                continue
            shape, dtype = outline(part)
            check_type(name, name, _name_of(dtype), self.element)
            if whole is not None:
                check_blocks(name, _largest(part, shape), whole, self.block)
            elif len(shape) < 2:
                raise ArgumentError(
                    f"values has shape {tuple(shape)}; it must be a matrix, or a stack"
                )
            else:
                whole = _largest(part, self.shape)


def _no_one_shape() -> ArgumentTypeError:
    return ArgumentTypeError(
        "a Quantized of Pointers has no one shape; it is for gemm_array and gemm_grouped"
    )


def of_lists(name: str, given: Any) -> Quantized | None:
    """A sequence of Quantized, as one whose parts are lists. None for anything else."""
    if not (isinstance(given, Sequence) and given and isinstance(first := given[0], Quantized)):
        return None
    expected = _format_of(first)
    for number, each in enumerate(given):
        if not isinstance(each, Quantized) or isinstance(each.values, TableOwner):
            shown = repr(each) if isinstance(each, Quantized) else f"a {type(each).__name__}"
            raise ArgumentTypeError(
                f"{name}[{number}] is {shown}; where one entry is a Quantized array, all must be"
            )
        if (own := _format_of(each)) != expected:
            key = next(x for x in own if own[x] != expected[x])
            raise ArgumentError(
                f"{name}[{number}]'s {key} is {own[key]}, but {name}[0]'s is {expected[key]};"
                " all entries must have one format"
            )
    zeros = first.zeros if isinstance(first.zeros, _NO_ARRAY) else [x.zeros for x in given]
    return first.with_parts([x.values for x in given], [x.scales for x in given], zeros)


def _format_of(x: Quantized) -> dict[str, Any]:
    return {
        "block": x.block,
        "element": x.element,
        "packed axis": x.packed_axis if x.element in NIBBLES else None,
        "zeros": x.zeros if isinstance(x.zeros, _NO_ARRAY) else "an array",
    }


def check_type(name: str, part: str, dtype: str, element: DType | None) -> None:
    choices = _RAW_BYTES if element and part == "values" else _TYPES[part]
    if dtype not in choices:
        is_packed = part == "values" and dtype not in (*REALS, *BYTES)
        advice = "; for packed or unsigned codes, give their bytes and element" * is_packed
        raise ArgumentTypeError(
            f"{name} has type {dtype}; it must be {' or '.join(choices)}{advice}"
        )


def blocks_shape(whole: tuple[int, ...], block: Block) -> tuple[int, ...]:
    rows, columns = blocks_in(whole[-2], block[0] or WHOLE), blocks_in(whole[-1], block[1] or WHOLE)
    return *whole[:-2], rows, columns


def check_blocks(name: str, given: tuple[int, ...], whole: tuple[int, ...], block: Block) -> None:
    if given != (needed := blocks_shape(whole, block)):
        raise ArgumentError(
            f"{name} has shape {given}; for {whole} elements in blocks of {block},"
            f" it must have shape {needed}"
        )


def checked_block(block: Any) -> Block:
    if isinstance(block, (tuple, list)) and len(block) == 2 and all(map(_is_a_side, block)):
        return _SIDES[block[0]], _SIDES[block[1]]
    raise ArgumentError(
        f"block is {block!r}; it must be two sides, each of which is"
        f" {', '.join(map(str, BLOCK_SIDES))} or None"
    )


def _is_a_side(side: Any) -> bool:
    is_integer = type(side) is int or (isinstance(side, Integral) and not isinstance(side, bool))
    return side is None or (is_integer and side in _SIDES)


def _checked_element(element: Any) -> DType | None:
    if element is None:
        return None
    name = element if isinstance(element, str) else getattr(element, "__name__", None)
    if (found := _ELEMENTS.get(name or _name_of(element))) is None:
        raise ArgumentError(f"element is {element!r}; it must be {' or '.join(_ELEMENTS)}, or None")
    return found


def _checked_zeros(zeros: Any, element: DType | None) -> Any:
    """The zero points, checked. A whole 8-bit number becomes an int, exact in any type."""
    if (zeros is None) == (element in UNSIGNED):
        shown = "None, but" if zeros is None else "given, but only"
        raise ArgumentError(f"zeros is {shown} uint4 and uint8 elements need zero points")
    if zeros is None or isinstance(zeros, TableOwner):
        return zeros
    if not isinstance(zeros, (int, float)) and _is_an_array(zeros):
        return zeros
    if not isinstance(zeros, (int, Real)) or not -(2**63) < cast(float, zeros) < 2**63:
        raise ArgumentTypeError(f"zeros is {zeros!r}; it must be a finite number or a uint8 array")
    number = float(zeros)
    return int(number) if number.is_integer() and 0 <= number <= _LARGEST_WHOLE_ZERO else number


def _is_an_array(part: Any) -> bool:
    """As `is_array`, in a form that Dynamo can trace for a tensor."""
    return any(x.__module__ == "torch" for x in type(part).__mro__) or is_array(part)


def _name_of(dtype: Any) -> str:
    """A type's name, without printing NumPy's, which takes microseconds."""
    if isinstance(dtype, np.dtype) and dtype.isnative:
        return str(dtype.type.__name__)
    return str(dtype).rpartition(".")[2]


def _largest(part: Any, shape: Sequence[Any]) -> tuple[int, ...]:
    if isinstance(part, Placeholder):
        return tuple([x[-1] if type(x) is range else x for x in shape])
    return tuple(shape)


def _transposed(part: Any) -> Any:
    return part._transposed() if isinstance(part, TableOwner) else transposed(part)
