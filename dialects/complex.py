"""Real and complex numbers, as ops on their real parts."""

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from math import inf

from iree.compiler import ir
from iree.compiler.dialects import math

from gemmgen.dialects.numbers import Number

Parts = Sequence[Number]
"""A real part, and in a complex number an imaginary one."""

_LARGE_EXPONENT = 64


def add(x: Parts, y: Parts) -> Parts:
    return [b if a is None else a if b is None else a + b for a, b in zip_longest(x, y)]


def subtract(x: Parts, y: Parts) -> Parts:
    return [-b if a is None else a if b is None else a - b for a, b in zip_longest(x, y)]


def multiply(x: Parts, y: Parts) -> Parts:
    """x times y. A factor whose imaginary part is zero is real: it scales each part of the
    other."""
    if len(x) == 1 or len(y) == 1:
        return _expanded(x, y)
    real, imaginary = select(y[1].equals(0), _expanded(x, y[:1]), scaled(x, y))
    return [real, imaginary.unless(x[1].equals(0) & y[1].equals(0) & imaginary.is_nan(), 0)]


def scaled(factor: Parts, x: Parts, weight: Parts = ()) -> Parts:
    """x times a factor, which is first multiplied by any real `weight`.

    Where the factor's imaginary part is zero it is left out, as it would turn infinity into NaN.
    """
    weighted = _expanded(factor, weight) if weight else factor
    if len(factor) == 1:
        return _expanded(weighted, x)
    return select(factor[1].equals(0), _expanded(weighted[:1], x), _expanded(weighted, x))


def _expanded(x: Parts, y: Parts) -> Parts:
    return combine([left * right for left in x for right in y])


def combine(
    products: Parts, conjugates_left: bool = False, conjugates_right: bool = False
) -> Parts:
    """x * y from the product of each part of x with each part of y."""
    if len(products) < 4:
        return conjugate(products) if conjugates_left or conjugates_right else products
    reals, real_imaginary, imaginary_real, imaginaries = products
    if conjugates_left == conjugates_right:
        result = [reals - imaginaries, real_imaginary + imaginary_real]
    else:
        result = [reals + imaginaries, imaginary_real - real_imaginary]
    return conjugate(result) if conjugates_left else result


def divide(x: Parts, y: Parts) -> Parts:
    if len(y) == 1:
        return [part / y[0] for part in x]
    # Scaled first, since the divisor's square could overflow.
    larger = abs(y[0]).at_least(abs(y[1]))
    unit = divide(y, [larger])
    quotient = divide(_expanded(x, conjugate(unit)), [y[0] * unit[0] + y[1] * unit[1]])
    return select(y[1].equals(0), divide(x, y[:1]), quotient)


def absolute(x: Parts) -> Parts:
    if len(x) == 1:
        return [abs(x[0])]
    larger, smaller = abs(x[0]).at_least(abs(x[1])), abs(x[0]).at_most(abs(x[1]))
    ratio = (smaller / larger).unless(smaller.equals(larger), 1)
    return [larger * ratio.times_plus(ratio, 1).apply(math.sqrt)]


def exp(x: Parts) -> Parts:
    if len(x) == 1:
        return [x[0].apply(math.exp)]
    # The magnitude may overflow where neither part does, so a large one comes in two factors.
    is_large = x[0] > _LARGE_EXPONENT
    first = (x[0] * 0.5).where(is_large, x[0]).apply(math.exp)
    real, imaginary = (
        first * x[1].apply(y) * first.where(is_large, 1) for y in (math.cos, math.sin)
    )
    vanishes = x[0].equals(-inf)
    return [real.unless(vanishes, 0), x[1].where(x[1].equals(0), imaginary.unless(vanishes, 0))]


def conjugate(x: Parts) -> Parts:
    return [x[0], *(-part for part in x[1:])]


def padded(x: Parts, count: int) -> Parts:
    """x in `count` parts, with an imaginary part of zero if it needs one."""
    return [*x, *(x[0].like(0) for _ in range(count - len(x)))]


def equal(x: Parts, y: Parts) -> Number:
    pairs = zip(padded(x, len(y)), padded(y, len(x)), strict=True)
    return reduce(Number.__and__, [left.equals(right) for left, right in pairs])


def select(condition: Number, x: Parts, y: Parts) -> Parts:
    pairs = zip(padded(x, len(y)), padded(y, len(x)), strict=True)
    return [if_true.where(condition, if_false) for if_true, if_false in pairs]


def converted(x: Parts, scalar: ir.Type) -> Parts:
    return [part.to(scalar) for part in x]
