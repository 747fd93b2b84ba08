"""The types and blocks of quantized operands, and the types that their products take."""

from collections.abc import Mapping

from gemmgen.model.dtypes import FP8, FP8_FORMATS, HALVES, DType

WHOLE = 0
"""The side of a block that spans its axis."""
BLOCK_SIDES = (1, 16, 32, 64, 128, 256)
BYTES = (*FP8, DType.INT8)
SCALES = (DType.FLOAT32, *HALVES, DType.E4M3, DType.E8M0)
WIDENED = (*HALVES, DType.FLOAT32)
"""The types that take a quantized factor of any kind."""
OUTPUT_BLOCKS = (1, 32), (1, 128)
LEAST_AMAX = 1e-4
"""A block of smaller values gets the scale of this one, so that none is 0."""


def largest_code(dtype: DType) -> float:
    return 127.0 if dtype == DType.INT8 else FP8_FORMATS[dtype].largest


def scales_of(operand: str) -> str:
    """The name of an operand's scales: d_scales1 for d1."""
    return f"{operand[0]}_scales{operand[1:]}" if operand[1:].isdigit() else f"{operand}_scales"


def zeros_of(operand: str) -> str:
    return f"{operand}_zeros"


def product_type(dtypes: Mapping[str, DType]) -> DType:
    """The factors' type, as far as sums, outputs and the epilogue go. A quantized factor follows
    the other, and so does a real one beside a complex one. Scaled int8 is as fp8."""
    a, b = dtypes["a"], dtypes.get("b", dtypes["a"])
    if scales_of("a") not in dtypes and scales_of("b") not in dtypes:
        return b if b.real == a else a
    return next(
        (x for x in (a, b) if x in (*WIDENED, *FP8) and x.size == max(a.size, b.size)), DType.E4M3
    )


def working_type(wanted: DType, scales: DType | None, has_whole_zeros: bool) -> DType:
    """The type in which a factor is scaled. A half holds any code, less a zero point of up to 8
    bits. Where it holds the scale too, its one rounding gives what float32's product would."""
    holds_powers = wanted == DType.BFLOAT16
    holds_scales = scales in (wanted, DType.E4M3) or (scales == DType.E8M0 and holds_powers)
    return wanted if holds_scales and has_whole_zeros else DType.FLOAT32
