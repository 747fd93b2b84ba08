"""Rounding to integers, remainders and the classes of float32 and float64, with no error."""

import math
from collections.abc import Callable

from iree.compiler.dialects import math as math_ops

from gemmgen.dialects.numbers import Number
from gemmgen.passes.floats import (
    exact_product,
    limits_of,
    split,
    times_power_of_two,
    with_sign_of,
)


def _ceil(x: Number) -> Number:
    return -(-x).apply(math_ops.floor)


def _trunc(x: Number) -> Number:
    return with_sign_of(abs(x).apply(math_ops.floor), x)


def _round(x: Number) -> Number:
    whole = abs(x).apply(math_ops.floor)
    return with_sign_of((whole + 1).where(abs(x) - whole >= 0.5, whole), x)


def _remainder(x: Number, y: Number) -> Number:
    """The remainder of x by y, as that of one integer times 2^n by another. The power is taken
    modulo the divisor, by squaring."""
    limits = limits_of(x)
    (dividend, upper), (divisor, lower) = split(abs(x)), split(abs(y))
    dividend, divisor = dividend * 2.0**limits.nmant, divisor * 2.0**limits.nmant
    inverse = 1 / divisor

    def centred(value: Number) -> Number:
        """The exact remainder nearest to 0. A product's quotient is rough, so needs this twice."""
        return (-value * inverse).apply(math_ops.roundeven).times_plus(divisor, value)

    def product(left: Number, right: Number) -> Number:
        high, low = exact_product(left, right)
        return centred(centred(centred(high)) + low)

    power, n = x.like(1), upper - lower
    for bit in reversed(range((2 * limits.maxexp + limits.nmant).bit_length())):
        power = product(power, power)
        power = power.where((n >> bit & 1).equals(0), centred(2 * power))
    rest = product(centred(dividend), power)
    rest = times_power_of_two((rest + divisor).where(rest < 0, rest) * float(limits.eps), lower)
    result = x.where(abs(x) < abs(y), with_sign_of(rest, x))
    return result.where((abs(x) < math.inf) & (abs(y) > 0), math.nan)


def _larger_number(x: Number, y: Number) -> Number:
    return x.unless(x.is_nan(), y).at_least(y.unless(y.is_nan(), x))


def _smaller_number(x: Number, y: Number) -> Number:
    return x.unless(x.is_nan(), y).at_most(y.unless(y.is_nan(), x))


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "math.ceil": _ceil,
    "math.trunc": _trunc,
    "math.round": _round,
    "math.copysign": with_sign_of,
    "math.clampf": lambda x, low, high: x.at_most(high).at_least(low),
    "math.isnan": Number.is_nan,
    "math.isinf": lambda x: abs(x).equals(math.inf),
    "math.isfinite": lambda x: abs(x) < math.inf,
    "arith.remf": _remainder,
    **dict.fromkeys(("arith.maxnumf", "arith.maximumnumf"), _larger_number),
    **dict.fromkeys(("arith.minnumf", "arith.minimumnumf"), _smaller_number),
}
