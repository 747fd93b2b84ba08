"""Expands codes, scales and zero points into an array of floats, in their own library."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

from gemmgen.arrays.arithmetic import Arithmetic, in_blocks
from gemmgen.arrays.array import parse_dtype
from gemmgen.model.dtypes import FNUZ_FP8, FP8_FORMATS, NIBBLES, DType, Fp8Format
from gemmgen.model.errors import ArgumentError

_FORMATS = {**FP8_FORMATS, DType.E2M1: Fp8Format(1, 1, 6.0)}
_FRACTION, _BIAS = 23, 127
"""The bits of float32's fraction, and the bias of its exponent."""


def dequantized(
    values: Any,
    scales: Any,
    zeros: Any,
    block: Sequence[int | None],
    element: DType | None,
    packed_axis: int,
    dtype: DType,
) -> Any:
    own, working = Arithmetic("values", values), dtype.floating
    for name, part in (("scales", scales), ("zeros", zeros)):
        if not isinstance(part, int | float | None) and not own.holds(part):
            raise ArgumentError(f"{name} is not of the library and on the device of values")
    with own.entered():
        codes = _unpacked(own, values, packed_axis) if element in NIBBLES else values
        wide = _decoded(own, codes, element or parse_dtype("values", values.dtype), working)
        if isinstance(zeros, int | float):
            wide -= zeros
        elif zeros is not None:
            for part, each in in_blocks(wide, block, zeros):
                part -= each
        kind = parse_dtype("scales", scales.dtype)
        factors = _decoded(own, scales, DType.E8M0 if kind == DType.UINT8 else kind, working)
        for part, each in in_blocks(wide, block, factors):
            part *= each
        return wide if dtype == working else own.converted(wide, dtype)


def _unpacked(own: Arithmetic, values: Any, axis: int) -> Any:
    """The codes with a byte for each nibble."""
    pairs, shape = own.bits_as(values, DType.UINT8), [*values.shape]
    shape[axis] *= 2
    codes, after = own.empty(shape, DType.UINT8), (slice(None),) * (-1 - axis)
    codes[..., 0::2, *after], codes[..., 1::2, *after] = pairs & 15, pairs >> 4
    return codes


def _decoded(own: Arithmetic, codes: Any, element: DType, dtype: DType) -> Any:
    """The codes' values, in a new array. Narrow floats are looked up, since CuPy converts none."""
    if element != DType.E8M0 and element not in _FORMATS:
        return own.converted(
            own.bits_as(codes, DType.UINT8) if element == DType.UINT8 else codes, dtype
        )
    places = own.converted(own.bits_as(codes, DType.UINT8), DType.INT32)
    return own.converted(_every_value(own, element), dtype)[places]


def _every_value(own: Arithmetic, element: DType) -> Any:
    """Each code's value as float32. They are computed, since a graph cannot copy from the host."""
    codes, where = own.integers(2**element.bits), own.functions.where
    if element == DType.E8M0:
        # Its least is subnormal in float32, and its last is NaN.
        bits = codes << _FRACTION
        is_special = (codes == 0) | (codes == 255)
        return own.bits_as(where(is_special, bits | 1 << _FRACTION - 1, bits), DType.FLOAT32)
    (fraction, bias, largest), sign = _FORMATS[element], 2 ** (element.bits - 1)
    unsigned = codes & sign - 1
    bits = (unsigned << _FRACTION - fraction) + (_BIAS - bias << _FRACTION)
    subnormal = own.converted(unsigned, DType.FLOAT32) * 2.0 ** (1 - bias - fraction)
    values = where(unsigned >> fraction == 0, subnormal, own.bits_as(bits, DType.FLOAT32))
    is_nan = codes == sign if element in FNUZ_FP8 else values > largest
    values = where(is_nan, own.functions.full_like(values, nan), values)
    if element == DType.E5M2:
        values = where(unsigned == 31 << fraction, own.functions.full_like(values, inf), values)
    return where(codes >= sign, -values, values)
