"""Conversions between fp8 and wider floats, in integer arithmetic, for chips that have none."""

import math

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import FNUZ_FP8, FP8_FORMATS, DType

_SIGN, _SIZE = 0x80, 0x7F
_HALF_FRACTION, _HALF_BIAS, _HALF_INFINITY = 10, 15, 0x7C00
_SINGLE_FRACTION, _SINGLE_BIAS = 23, 127


def widen(byte: Number, dtype: DType, scalar: ir.Type) -> Number:
    """Moved into a float16's fields, the bits are the value but for a power of two."""
    fraction, bias, _ = FP8_FORMATS[dtype]
    word, half = byte.to(types.integer(16)), types.element(DType.FLOAT16)
    if dtype == DType.E5M2:
        return (word << 8).reinterpreted(half).to(scalar)
    sign, size = (word & _SIGN) << 8, (word & _SIZE) << _HALF_FRACTION - fraction
    is_nan = (word & 0xFF).equals(_SIGN) if dtype in FNUZ_FP8 else (word & _SIZE).equals(_SIZE)
    if dtype == DType.E5M2_FNUZ:
        # Its last exponent holds numbers, where float16 has infinity.
        is_top, one_less = size >= _HALF_INFINITY, size - (1 << _HALF_FRACTION)
        value = (sign | one_less.where(is_top, size)).reinterpreted(half).to(scalar)
        return value.where(is_top, value * 0.5).unless(is_nan, math.nan)
    value = (sign | size).reinterpreted(half).to(scalar) * 2.0 ** (_HALF_BIAS - bias)
    return value.unless(is_nan, math.nan)


def narrow(x: Number, dtype: DType) -> Number:
    """From float32: to even, and saturating."""
    fraction, bias, largest = FP8_FORMATS[dtype]
    size, dropped = abs(x).unless(abs(x) > largest, largest), _SINGLE_FRACTION - fraction
    bits = size.bits()
    rounded = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    normal = rounded - (_SINGLE_BIAS - bias << fraction)
    # This number's last place is the smallest subnormal, so adding it rounds.
    rounder = x.like(2.0 ** (dropped + 1 - bias))
    code = normal.where(size >= 2.0 ** (1 - bias), (size + rounder).bits() - rounder.bits())
    signed = code | x.bits() >> 24 & _SIGN
    if dtype in FNUZ_FP8:
        return signed.unless(code.equals(0), 0).unless(x.is_nan(), _SIGN).to(types.integer(8))
    return signed.unless(x.is_nan(), _SIZE).to(types.integer(8))
