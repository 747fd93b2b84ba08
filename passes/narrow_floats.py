"""Conversions from the floats that only quantized operands have, in integer arithmetic."""

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType

_HALF_BIAS, _E2M1_BIAS = 15, 1


def widen_e2m1(nibble: Number, scalar: ir.Type) -> Number:
    """An e2m1 code's value. Moved into a float16's fields, the bits are the value but for a power
    of two."""
    word, half = nibble.to(types.integer(16)), types.element(DType.FLOAT16)
    bits = (word & 8) << 12 | (word & 7) << 9
    single = bits.reinterpreted(half).to(types.element(DType.FLOAT32))
    return (single * 2.0 ** (_HALF_BIAS - _E2M1_BIAS)).to(scalar)


def widen_e8m0(byte: Number, scalar: ir.Type) -> Number:
    """An e8m0 code's value. The code is a bfloat16's exponent, but for its least value, a
    subnormal, and its greatest, NaN."""
    code = byte.to(types.integer(16)) & 0xFF
    bits = code << 7 | code.like(0x40).where(code.equals(0) | code.equals(0xFF), 0)
    value = bits.reinterpreted(types.element(DType.BFLOAT16))
    return value if scalar == value.scalar else value.to(types.element(DType.FLOAT32)).to(scalar)
