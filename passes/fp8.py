"""Conversions between fp8 and wider floats, in integer arithmetic, for chips that have none."""

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import FNUZ_FP8, FP8_FORMATS, DType

_SIGN, _SIZE = 0x80, 0x7F
_HALF_FRACTION, _HALF_BIAS, _HALF_NAN = 10, 15, 0x7E00
_HALF_TOP = 0x4000
"""The highest bit of its exponent."""
_SINGLE_FRACTION, _SINGLE_BIAS = 23, 127


def widen(byte: Number, dtype: DType, scalar: ir.Type) -> Number:
    """An fp8 byte's value. Moved into a float16's fields, the bits are the value but for a power of
    two."""
    fraction, bias, _ = FP8_FORMATS[dtype]
    word, half = byte.to(types.integer(16)), types.element(DType.FLOAT16)
    if dtype == DType.E5M2:
        return (word << 8).reinterpreted(half).to(scalar)
    wide = types.element(DType.FLOAT32) if isinstance(scalar, ir.BF16Type) else scalar
    # With masks for conditions, all of this works on two elements in a register.
    if dtype == DType.E4M3:
        # Carries move the sign up a place, and fill the exponent where all other bits are ones.
        bits = (word & 0xFF) << _HALF_FRACTION - fraction
        bits += bits & _HALF_TOP
        bits |= bits + (1 << _HALF_FRACTION - fraction) & _HALF_TOP
        return (bits.reinterpreted(half).to(wide) * 2.0 ** (_HALF_BIAS - bias)).to(scalar)
    size = word & _SIZE
    unlike_nan = (word & 0xFF) ^ _SIGN
    bits = (word & _SIGN) << 8 | size << _HALF_FRACTION - fraction
    factor = word.like(2 * _HALF_BIAS - bias << _HALF_FRACTION)
    if dtype == DType.E5M2_FNUZ:
        # Its last exponent holds numbers, where float16 has infinity.
        one_if_last = size + 4 >> 7 << _HALF_FRACTION
        bits, factor = bits - one_if_last, factor + one_if_last
    bits |= (unlike_nan + 0x7F >> 7) - 1 & _HALF_NAN
    return (bits.reinterpreted(half).to(wide) * factor.reinterpreted(half).to(wide)).to(scalar)


def narrow(x: Number, dtype: DType) -> Number:
    """The fp8 byte nearest to a float32. It rounds to even, and saturates."""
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
