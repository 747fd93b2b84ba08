"""The circular functions and their inverses, with no branch and no table in memory."""

import math
from functools import cache
from itertools import pairwise

from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.passes.floats import is_negative, limits_of, series, with_sign_of

_WORDS_IN_A_WINDOW = 3
_TAN_OF_AN_EIGHTH = math.tan(math.pi / 8)


def sin(x: Number) -> Number:
    quarters, sine, cosine = _reduced(x)
    return _negated(_turned(quarters, sine, cosine), is_negative(x))


def cos(x: Number) -> Number:
    quarters, sine, cosine = _reduced(x)
    return _turned(quarters + 1, sine, cosine)


def tan(x: Number) -> Number:
    quarters, sine, cosine = _reduced(x)
    quotient = _turned(quarters, sine, cosine) / _turned(quarters + 1, sine, cosine)
    return _negated(quotient, is_negative(x))


def atan2(y: Number, x: Number) -> Number:
    is_steep = abs(y) > abs(x)
    ratio = abs(x).where(is_steep, abs(y)) / abs(y).where(is_steep, abs(x))
    ratio = ratio.unless(abs(x).equals(abs(y)), x.like(0).where(y.equals(0), 1))
    is_far = ratio > _TAN_OF_AN_EIGHTH
    rest = ((ratio - 1) / (ratio + 1)).where(is_far, ratio)
    square = rest * rest
    tail = series(square, lambda i: (-1) ** (i + 1) / (2 * i + 3), _TAN_OF_AN_EIGHTH**2)
    angle = (rest * square).times_plus(tail, rest)
    angle = (angle + math.pi / 4).where(is_far, angle)
    angle = (math.pi / 2 - angle).where(is_steep, angle)
    return with_sign_of((math.pi - angle).where(is_negative(x), angle), y)


def atan(x: Number) -> Number:
    return atan2(x, x.like(1))


def asin(x: Number) -> Number:
    return atan2(x, _other_side(x))


def acos(x: Number) -> Number:
    return atan2(_other_side(x), x)


FUNCTIONS = (sin, cos, tan, atan2, atan, asin, acos)


def _other_side(x: Number) -> Number:
    return (-x).times_plus(x, 1).apply(math_ops.sqrt)


def _negated(x: Number, condition: Number) -> Number:
    return (-x).where(condition, x)


def _turned(quarters: Number, sine: Number, cosine: Number) -> Number:
    """The sine of an angle that is so many quarter turns further."""
    return _negated(sine.where((quarters & 1).equals(0), cosine), (quarters & 2).equals(2))


def _reduced(x: Number) -> tuple[Number, Number, Number]:
    """The quarter turns nearest to x's size, and the sine and cosine of what is left."""
    size, reach = abs(x), math.pi / 4
    quarters, rest = _in_quarter_turns(size)
    rest = size.where(size <= reach, rest.where(size < math.inf, math.nan))
    square = rest * rest
    odd = series(square, lambda i: (-1) ** (i + 1) / math.factorial(2 * i + 3), reach**2)
    even = series(square, lambda i: (-1) ** (i + 1) / math.factorial(2 * i + 2), reach**2)
    sine, cosine = (rest * square).times_plus(odd, rest), square.times_plus(even, 1)
    return quarters.unless(size <= reach, 0), sine, cosine


def _in_quarter_turns(size: Number) -> tuple[Number, Number]:
    """Payne and Hanek's reduction, for any size from 1/2 up.

    The size is an integer times a power of two. Of 2/pi, the bits before a window add only whole
    turns, and those after it too little to show. So the integer times the window is the angle in
    fixed point, with the quarter turns in its first two bits.
    """
    limits, width, bits = limits_of(size), size.scalar.width, size.bits()
    integer = bits & 2**limits.nmant - 1 | 2**limits.nmant
    window = _window(((bits >> limits.nmant) - (limits.maxexp - 2)).at_least(0), size)
    first, second, third = (_unsigned(integer, 2 * width) * _unsigned(x, 2 * width) for x in window)
    angle = (first << width) + second + (third >> width)
    quarters = (angle >> width).to(bits.scalar) + 2 ** (width - 3) >> width - 2
    high, low = ((angle << 2 >> x).to(bits.scalar) for x in (width, 0))
    unit = math.pi / 2 / 2**width
    small = Number(arith.uitofp(size.value.type, low.value)) * (unit / 2**width)
    return quarters, high.to(size.scalar).times_plus(unit, small)


def _window(start: Number, like: Number) -> list[Number]:
    """The words of 2/pi from a bit on. Each bit of the word's number picks among constants."""
    limits, width = limits_of(like), like.scalar.width
    steps = [1 << x for x in reversed(range((limits.maxexp // width).bit_length()))]
    count = 2 * steps[0] + _WORDS_IN_A_WINDOW
    # It starts with the zeros that the window of a size of 1/2 takes.
    table = _two_over_pi(count * width - (limits.nmant + 3)).to_bytes(count * width // 8)
    each = (table[i : i + width // 8] for i in range(0, len(table), width // 8))
    words = [start.like(int.from_bytes(x, signed=True)) for x in each]
    for step in steps:
        stays = (start & step * width).equals(0)
        words = [x.where(stays, y) for x, y in zip(words, words[step:], strict=False)]
    shift = start & width - 1
    return [
        x << shift | y.apply(arith.shrui, 1).apply(arith.shrui, width - 1 - shift)
        for x, y in pairwise(words)
    ]


def _unsigned(x: Number, width: int) -> Number:
    return Number(arith.extui(types.shaped_like(x.value.type, types.integer(width)), x.value))


@cache
def _two_over_pi(bits: int) -> int:
    """2/pi with so many bits after the point, by Machin's formula."""
    one = 1 << bits + 32

    def arccot(x: int) -> int:
        powers = range(1, bits // 2, 2)
        return sum((1 if i % 4 == 1 else -1) * (one // (i * x**i)) for i in powers)

    return (one << bits + 1) // (16 * arccot(5) - 4 * arccot(239))
