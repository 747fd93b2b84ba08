"""The frontend's arithmetic on real and complex numbers, as ops on their real parts."""

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects.vectors import convert

Number = Sequence[ir.Value]
"""A real part, and in a complex number an imaginary one."""


def add(x: Number, y: Number) -> Number:
    return [left if right is None else arith.addf(left, right) for left, right in zip_longest(x, y)]


def multiply(x: Number, y: Number) -> Number:
    return combine([arith.mulf(left, right) for left in x for right in y])


def combine(
    products: Number, conjugates_left: bool = False, conjugates_right: bool = False
) -> Number:
    """x * y from the product of each part of x with each part of y."""
    if len(products) < 4:
        return products
    reals, real_imaginary, imaginary_real, imaginaries = products
    if conjugates_left == conjugates_right:
        result = [arith.subf(reals, imaginaries), arith.addf(real_imaginary, imaginary_real)]
    else:
        result = [arith.addf(reals, imaginaries), arith.subf(imaginary_real, real_imaginary)]
    return conjugate(result) if conjugates_left else result


def conjugate(x: Number) -> Number:
    return [x[0], *map(arith.negf, x[1:])]


def is_zero(x: Number, zero: ir.Value) -> ir.Value:
    return reduce(arith.andi, [arith.cmpf(arith.CmpFPredicate.OEQ, part, zero) for part in x])


def select(condition: ir.Value, if_true: Number, if_false: Number) -> Number:
    return [arith.select(condition, x, y) for x, y in zip(if_true, if_false, strict=True)]


def converted(x: Number, scalar: ir.Type) -> Number:
    return [convert(part, scalar) for part in x]
