"""Exact steps on float32 and float64, from which the expansions of math ops are built."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile

import numpy as np
from iree.compiler.dialects import math

from gemmgen.dialects.numbers import Number

FLOAT32_BITS = 24


def limits_of(x: Number) -> np.finfo:
    return np.finfo(f"float{x.scalar.width}")


def split(x: Number, least: float = 1) -> tuple[Number, Number]:
    """A fraction from `least` up to twice that, and the integer n, for a positive x = 2^n * it."""
    limits = limits_of(x)
    is_subnormal = x < float(limits.smallest_normal)
    bits = (x * 2.0**limits.nmant).where(is_subnormal, x).bits()
    whole = bits - x.like(least).bits() >> limits.nmant
    fraction = (bits - (whole << limits.nmant)).reinterpreted(x.scalar)
    return fraction, (whole - limits.nmant).where(is_subnormal, whole)


def times_power_of_two(x: Number, n: Number) -> Number:
    """x * 2^n. The power comes in two factors, so that it may be subnormal or infinite."""
    limits = limits_of(x)
    for exponent in (n >> 1, n - (n >> 1)):
        x *= (exponent + (limits.maxexp - 1) << limits.nmant).reinterpreted(x.scalar)
    return x


def shortened_to_odd(integer: Number, size: Number) -> Number:
    """The integer, shortened so that float32 holds it. Bits that would be rounded there are kept as
    one odd bit."""
    spare: Number = integer.scalar.width - FLOAT32_BITS - size.apply(math.ctlz)
    lost = (integer.like(1) << spare.at_least(0)) - 1
    return (integer | (integer & lost) + lost) & ~lost


def is_negative(x: Number) -> Number:
    """Whether the sign bit is set, as it is in -0.0."""
    return x.bits() < 0


def with_sign_of(x: Number, other: Number) -> Number:
    return (-abs(x)).where(is_negative(other), abs(x))


def exact_product(x: Number, y: Number | float) -> tuple[Number, Number]:
    """The rounded product, and what rounding lost. A plain one might be fused with a later sum."""
    product = x.times_plus(y, 0)
    return product, x.times_plus(y, -product)


def exact_sum(larger: Number, smaller: Number) -> tuple[Number, Number]:
    total = larger + smaller
    return total, larger - total + smaller


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def series(x: Number, coefficient: Callable[[int], float], reach: float) -> Number:
    """A power series, with the terms that matter where x is no larger than `reach`."""
    negligible = abs(coefficient(0)) * float(limits_of(x).eps) / 4
    powers = takewhile(lambda i: abs(coefficient(i)) * reach**i > negligible, count())
    return polynomial(x, list(map(coefficient, powers)))


def clamped(x: Number, low: float, high: float) -> Number:
    """x between the bounds. NaN passes, and each bound takes one instruction."""
    x = x.unless(x < low, low)
    return x.unless(x > high, high)
