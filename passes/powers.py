"""Powers, roots, the other logarithms and the hyperbolic functions, from exp, log and sqrt."""

import math
from decimal import Decimal

from iree.compiler.dialects import math as math_ops

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType
from gemmgen.passes.elementary import LN2_HIGH, LN2_LOW, exp
from gemmgen.passes.floats import (
    clamped,
    exact_product,
    exact_sum,
    is_negative,
    limits_of,
    series,
    split,
    times_power_of_two,
    with_sign_of,
)

_LN2 = math.log(2)
_LARGEST_RATIO = (math.sqrt(2) - 1) / (math.sqrt(2) + 1)


def exp2(x: Number) -> Number:
    n = _nearest_exponent(x)
    return times_power_of_two(_exp((x - n) * _LN2), n.to(x.bits().scalar))


def expm1(x: Number) -> Number:
    near = (x * x).times_plus(series(x, lambda i: 1 / math.factorial(i + 2), 1), x)
    return with_sign_of(near.where(abs(x) < 1, _exp(x) - 1), x)


def log1p(x: Number) -> Number:
    """log(1 + x). The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    lost = ((x - (rounded - 1)) / rounded).where(_is_ordinary(rounded), 0)
    return (_log(rounded) + lost).unless(rounded.equals(1), x)


def log2(x: Number) -> Number:
    return _log_times(x, 1 / Decimal(2).ln())


def log10(x: Number) -> Number:
    return _log_times(x, 1 / Decimal(10).ln())


def powf(x: Number, y: Number) -> Number:
    is_whole, half = y.apply(math_ops.floor).equals(y), y * 0.5
    size = _size_of_power(x, y).unless(_is_ordinary(-x) & ~is_whole, math.nan)
    return (-size).where(is_negative(x) & is_whole & (half.apply(math_ops.floor) < half), size)


def fpowi(x: Number, n: Number) -> Number:
    """x to an integer power, by way of float64, since float32 would round the exponent."""
    double = types.element(DType.FLOAT64)
    size = _size_of_power(x.to(double), n.to(double)).to(x.scalar)
    return (-size).where(is_negative(x) & (n & 1).equals(1), size)


def ipowi(x: Number, n: Number) -> Number:
    """An integer's power. A negative power is rounded toward zero."""
    result, square = x.like(1), x
    for bit in range(x.scalar.width - 1):
        result, square = (result * square).where((n >> bit & 1).equals(1), result), square * square
    return result.unless((n < 0) & ~abs(x).equals(1), 0)


def rsqrt(x: Number) -> Number:
    return 1 / _sqrt(x)


def cbrt(x: Number) -> Number:
    """The cube root. One step of Newton's takes out what the logarithm's rounding left."""
    root = _exp(_log(abs(x)) * (1 / 3))
    root = (abs(x) / (root * root) - root).times_plus(1 / 3, root)
    return with_sign_of(root, x).where(_is_ordinary(abs(x)), x)


def sinh(x: Number) -> Number:
    grown = expm1(abs(x))
    near = 0.5 * (grown + grown / (grown + 1))
    return with_sign_of(near.where(grown < math.inf, _half_of_exp(abs(x))), x)


def cosh(x: Number) -> Number:
    grown = _exp(abs(x))
    return grown.times_plus(0.5, 0.5 / grown).where(grown < math.inf, _half_of_exp(abs(x)))


def asinh(x: Number) -> Number:
    size = abs(x)
    above_one = size + size * size / (1 + _sqrt(size.times_plus(size, 1)))
    return with_sign_of(_inverse_hyperbolic(size, above_one), x)


def acosh(x: Number) -> Number:
    above_one = x - 1 + _sqrt(x.times_plus(x, -1))
    return _inverse_hyperbolic(x, above_one).unless(x < 1, math.nan)


def atanh(x: Number) -> Number:
    return with_sign_of(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


FUNCTIONS = (
    *(exp2, expm1, log1p, log2, log10, powf, fpowi, ipowi, rsqrt, cbrt),
    *(sinh, cosh, asinh, acosh, atanh),
)


def _nearest_exponent(x: Number) -> Number:
    """The nearest integer, up to where 2 to that power has run out of range."""
    limits = limits_of(x)
    end = limits.maxexp + limits.nmant + 2
    return clamped(x, -end, end).apply(math_ops.roundeven).unless(x.is_nan(), 0)


def _half_of_exp(x: Number) -> Number:
    """exp(x) / 2, for where exp alone overflows."""
    root = _exp(0.5 * x)
    return 0.5 * root * root


def _inverse_hyperbolic(x: Number, above_one: Number) -> Number:
    """log(1 + above_one), for asinh and acosh. Long before the square of x overflows, the result is
    log(2x)."""
    is_large = x > 1 / float(limits_of(x).eps)
    return log1p(x.where(is_large, above_one)) + x.like(_LN2).where(is_large, 0)


def _size_of_power(x: Number, y: Number) -> Number:
    high, low = _long_log(abs(x))
    exponent, lost = exact_product(y, high)
    n = _nearest_exponent(exponent * (1 / _LN2))
    rest = n.times_plus(-LN2_LOW, n.times_plus(-LN2_HIGH, exponent))
    rest = (rest + y.times_plus(low, lost)).where(abs(rest) < 1, rest)
    # With a card's own exp, a power just under the largest number could overflow.
    size = times_power_of_two(exp(rest), n.to(x.bits().scalar))
    return size.unless(y.equals(0) | x.equals(1) | abs(x).equals(1) & ~y.is_nan(), 1)


def _log_times(x: Number, factor: Decimal) -> Number:
    (high, low), (first, second) = _long_log(x), _in_two_parts(factor, x)
    return high.times_plus(first, low.times_plus(first, high * second)).where(_is_ordinary(x), high)


def _long_log(x: Number) -> tuple[Number, Number]:
    """log(x) as a sum of two numbers, with some 10 bits more than one has: exp magnifies what is
    lost.

    It is n log(2) + 2r + r^3 (2/3 + 2r^2/5 + ...), where x = 2^n (1 + r) / (1 - r).
    """
    fraction, n = split(x, math.sqrt(0.5))
    above_one, n = fraction - 1, n.to(x.scalar)
    divisor, divisor_low = exact_sum(x.like(2), above_one)
    ratio = above_one / divisor
    ratio_low = (-ratio).times_plus(divisor_low, (-ratio).times_plus(divisor, above_one)) / divisor
    square = _long_product((ratio, ratio_low), (ratio, ratio_low))
    tail = square[0] * series(square[0], lambda i: 2 / (2 * i + 5), _LARGEST_RATIO**2)
    two_thirds, two_thirds_low = _in_two_parts(Decimal(2) / 3, x)
    factor, factor_low = exact_sum(x.like(two_thirds), tail)
    cube = _long_product(square, (ratio, ratio_low))
    rest, rest_low = _long_product(cube, (factor, factor_low + two_thirds_low))
    near, near_low = exact_sum(2 * ratio, rest)
    total, total_low = exact_sum(n * LN2_HIGH, near)
    high, low = exact_sum(
        total, n.times_plus(LN2_LOW, 2 * ratio_low + rest_low + near_low + total_low)
    )
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return high.where(_is_ordinary(x), special), low


def _long_product(x: tuple[Number, Number], y: tuple[Number, Number]) -> tuple[Number, Number]:
    high, low = exact_product(x[0], y[0])
    return high, x[0].times_plus(y[1], x[1].times_plus(y[0], low))


def _in_two_parts(constant: Decimal, like: Number) -> tuple[float, float]:
    high = float(limits_of(like).dtype.type(constant))
    return high, float(constant - Decimal(high))


def _is_ordinary(x: Number) -> Number:
    return (x > 0) & (x < math.inf)


def _exp(x: Number) -> Number:
    return x.apply(math_ops.exp)


def _log(x: Number) -> Number:
    return x.apply(math_ops.log)


def _sqrt(x: Number) -> Number:
    return x.apply(math_ops.sqrt)
