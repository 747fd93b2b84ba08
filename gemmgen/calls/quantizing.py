"""Quantizes an array, as the epilogue of a product of nothing."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from gemmgen.arrays.arithmetic import Arithmetic, in_blocks
from gemmgen.arrays.array import NOWHERE, Device, QuickLibrary, packed_strides, parse_dtype
from gemmgen.arrays.dlpack_library import DLPACK, DlpackLibrary
from gemmgen.arrays.libraries import view
from gemmgen.arrays.quantized import Block, Quantized, blocks_shape, checked_block
from gemmgen.arrays.taken import Taken
from gemmgen.calls.options import flag
from gemmgen.calls.shapes import Shape
from gemmgen.model.dtypes import REALS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.quantization import BYTES, LEAST_AMAX, OUTPUT_BLOCKS, WIDENED, largest_code
from gemmgen.model.recorded import cached_unless_recorded
from gemmgen.tracing.tracer import trace

Multiply = Callable[[tuple[Any, ...], Mapping[str, Any]], Any]
"""`gemm`, on A, B, C and the output."""

# Adding the product's 0 would lose the sign of -0.
THE_EXTRA = trace(lambda nothing, x: x - nothing, 2)
_FRACTION_MASK = 2**23 - 1


class _Home(NamedTuple):
    """Where the arrays that go with `x` are made."""

    library: QuickLibrary
    device: Device

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self.library.allocator(dtype, self.device, None)(shape, packed_strides(shape, 1))


def quantized(multiply: Multiply, x: Any, block: Any, dtype: Any, power_of_two: Any) -> Quantized:
    block, codes = checked_block(block), parse_dtype("dtype", dtype)
    if codes not in BYTES:
        raise ArgumentTypeError(f"dtype is {codes}; it must be {' or '.join(BYTES)}")
    source = view("x", x.source if isinstance(x, Taken) else x)
    if source.device == NOWHERE:
        raise ArgumentTypeError("x is a Placeholder, which only gemmgen.plan takes")
    if (given := source.layout.dtype) not in REALS:
        raise ArgumentTypeError(f"x has type {given}; it must be {' or '.join(REALS)}")
    if len(shape := tuple(x.shape) if isinstance(x, Taken) else source.layout.shape) < 2:
        raise ArgumentError(f"x has shape {shape}; it must be a matrix, or a stack")
    is_exported = isinstance(source.library, DlpackLibrary)
    home = _Home(cast(QuickLibrary, DLPACK if is_exported else source.library), source.device)
    values, scales = home.empty(shape, codes), home.empty(blocks_shape(shape, block), DType.FLOAT32)
    result, rounds_up = Quantized(values, scales, block), flag("power_of_two", power_of_two)
    if given not in WIDENED:
        array = DLPACK.download(source.owner) if is_exported else source.owner
        own = Arithmetic("x", array)
        with own.entered():
            narrowed = own.converted(array, DType.FLOAT32)
        x = Taken(narrowed, x.index, x.axis) if isinstance(x, Taken) else narrowed
    if block in OUTPUT_BLOCKS and not rounds_up:
        _write(multiply, home, shape, x, result, DType.FLOAT16)
        return result
    wide = home.empty(shape, DType.FLOAT32)
    _write(multiply, home, shape, x, wide, DType.FLOAT16)
    _divide_by_scales(wide, block, scales, largest_code(codes), rounds_up)
    _write(
        multiply, home, shape, wide, values, DType.INT8 if codes == DType.INT8 else DType.FLOAT16
    )
    return result


def _write(multiply: Multiply, home: _Home, shape: Shape, x: Any, out: Any, factors: DType) -> None:
    """Converts `x` into `out`, by a product of empty `factors` whose type has such outputs."""
    a, b = _nothing(home, shape, factors)
    multiply((a, b, None, out), {"epilogue": THE_EXTRA, "extras": (x,)})


@cached_unless_recorded(256)
def _nothing(home: _Home, shape: Shape, dtype: DType) -> tuple[Any, Any]:
    """Factors with a k of 0, whose product has the shape. They hold no memory."""
    return home.empty((*shape[:-1], 0), dtype), home.empty((shape[-1], 0), dtype).T


def _divide_by_scales(
    wide: Any, block: Block, scales: Any, largest: float, rounds_up: bool
) -> None:
    """Fills the `scales` from each block's largest magnitude, and divides `wide` by them."""
    own = Arithmetic("x", wide)
    functions = own.functions
    with own.entered():
        scales[...] = 0
        for part, each in in_blocks(wide, block, scales):
            each[...] = functions.amax(abs(part), axis=(-3, -1), keepdims=True)
        # PyTorch would multiply by the reciprocal of a number.
        scales[...] = scales.clip(LEAST_AMAX, None) / functions.full_like(scales, largest)
        if rounds_up:
            raised = own.bits_as(scales, DType.INT32) + _FRACTION_MASK & ~_FRACTION_MASK
            powers = own.bits_as(raised, DType.FLOAT32)
            scales[...] = functions.where(functions.isnan(scales), scales, powers)
        for part, each in in_blocks(wide, block, scales):
            part /= each
