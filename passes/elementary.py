"""exp, log, tanh, erf and erfc for float32 and float64, as arithmetic with no branch.

IREE's own are rough on the CPU, drop NaN, and have no float64. These are within a few units in
the last place. Their polynomials are fitted here, to Python's functions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache

import numpy as np
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops
from numpy.polynomial import Chebyshev, Polynomial

from gemmgen.dialects.numbers import Number
from gemmgen.passes.floats import clamped, polynomial, split, times_power_of_two

Function = Callable[[Number], Number]

_LN2 = Decimal(2).ln()
# With few bits, so that its product with any exponent is exact.
LN2_HIGH = round(float(_LN2) * 2**12) / 2**12
LN2_LOW = float(_LN2 - Decimal(LN2_HIGH))
_NEAR_ZERO = 0.625
"""Below this, 1 - f(x) would cancel in tanh and erf."""
_ERFC_CENTRE = 3.0


@dataclass(frozen=True)
class _Precision:
    """The degrees of the polynomials, and where exp and erfc have run out of range."""

    limits: np.finfo
    exp_degree: int
    log_degree: int
    odd_degree: int
    erfc_degree: int
    exp_end: float
    erfc_end: float


_PRECISIONS = {
    32: _Precision(np.finfo(np.float32), 7, 4, 5, 8, 105, 10.25),
    64: _Precision(np.finfo(np.float64), 13, 10, 11, 20, 746, 27.5),
}


def exp(x: Number) -> Number:
    """e^x, as 2^n * exp(rest)."""
    precision = _PRECISIONS[x.scalar.width]
    limits = precision.limits
    x = clamped(x, -precision.exp_end, precision.exp_end)
    # Adding this leaves the nearest integer in the low bits.
    rounder = x.like(1.5 * 2**limits.nmant)
    shifted = x.times_plus(1 / float(_LN2), rounder)
    n, whole = shifted - rounder, shifted.bits() - rounder.bits()
    rest = n.times_plus(-LN2_LOW, n.times_plus(-LN2_HIGH, x))
    result = polynomial(rest, [1 / math.factorial(i) for i in range(precision.exp_degree + 1)])
    return times_power_of_two(result, whole)


def log(x: Number) -> Number:
    """log(x). x is 2^n * m with m near 1, and log(m) is 2 atanh((m - 1) / (m + 1))."""
    precision = _PRECISIONS[x.scalar.width]
    m, whole = split(x, math.sqrt(0.5))
    above_one, n = m - 1, whole.to(x.scalar)
    ratio = _quotient(above_one, above_one + 2)
    square = ratio * ratio
    series = polynomial(square, [2 / (2 * i + 3) for i in range(precision.log_degree)])
    log_m = ratio.times_plus(square.times_plus(series, -above_one), above_one)
    result = n.times_plus(LN2_HIGH, n.times_plus(LN2_LOW, log_m))
    special = x.unless(x < 0, math.nan).unless(x.equals(0), -math.inf)
    return result.where((x > 0) & (x < math.inf), special)


def tanh(x: Number) -> Number:
    return _odd(x, math.tanh, 1 - _quotient(x.like(2), (2 * abs(x)).apply(math_ops.exp) + 1))


def erf(x: Number) -> Number:
    return _odd(x, math.erf, 1 - _erfc_of_size(x))


def erfc(x: Number, is_rounded: bool = False) -> Number:
    """1 - erf(x). exp magnifies the rounding of x^2. Undoing that is no use where x itself
    `is_rounded`."""
    tail = _erfc_of_size(x)
    if not is_rounded:
        lost = x.times_plus(x, -(x * x)).where(tail > 0, 0)
        tail = tail.times_plus(-lost, tail)
    return (2 - tail).where(x < 0, tail)


FUNCTIONS: dict[str, Function] = {f"math.{x.__name__}": x for x in (tanh, erf, erfc, exp, log)}


def _erfc_of_size(x: Number) -> Number:
    """erfc(|x|), as exp(-x^2) times a function that is smooth in (x - c) / (x + c)."""
    end = _PRECISIONS[x.scalar.width].erfc_end
    size = abs(x).unless(abs(x) > end, end)
    inverse = _quotient(x.like(1), size + _ERFC_CENTRE)
    smooth = polynomial(inverse.times_plus(-2 * _ERFC_CENTRE, 1), _erfc_fit(x.scalar.width))
    return (-size * size).apply(math_ops.exp) * (smooth * inverse)


def _odd(x: Number, function: Callable[[float], float], far: Number) -> Number:
    """An odd function of x. `far` is the function of x's size, where that is not near zero."""
    square, degree = x * x, _PRECISIONS[x.scalar.width].odd_degree
    near = x * polynomial(square, _odd_fit(function, degree))
    return near.where(abs(x) < _NEAR_ZERO, (-far).where(x < 0, far))


@cache
def _odd_fit(function: Callable[[float], float], degree: int) -> list[float]:
    points = _points(0, _NEAR_ZERO)
    return _fit(points**2, [function(x) / x for x in points], degree)


@cache
def _erfc_fit(width: int) -> list[float]:
    # Past 26.5, Python's erfc is subnormal. In float32, the points have exact squares.
    precision, centre = _PRECISIONS[width], _ERFC_CENTRE
    end = min(precision.erfc_end, 26.5)
    spread = _points(-1, (end - centre) / (end + centre))
    points = (centre * (1 + spread) / (1 - spread)).astype(np.float32).astype(np.float64)
    values = [math.erfc(x) * math.exp(x * x) * (x + centre) for x in points]
    return _fit((points - centre) / (points + centre), values, precision.erfc_degree)


def _points(low: float, high: float) -> np.ndarray:
    return np.asarray(low + (np.polynomial.chebyshev.chebpts1(256) + 1) * (high - low) / 2)


def _fit(points: np.ndarray, values: Sequence[float], degree: int) -> list[float]:
    """A polynomial's coefficients. A second fit, to what the first left, takes out most of the
    solver's rounding."""
    fitted = Polynomial([0.0])
    for _ in range(2):
        fitted += Chebyshev.fit(points, values - fitted(points), degree).convert(kind=Polynomial)
    return [float(x) for x in fitted.coef]


def _quotient(x: Number, y: Number) -> Number:
    """x / y, for a divisor of at least 1. It may be approximate, and 0 where that is huge."""
    return Number(arith.divf(x.value, y.value, fastmath=arith.FastMathFlags.afn))
