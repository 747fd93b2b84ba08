"""Moves the scales of two 8-bit factors out of their sums, so that tensor cores take the codes."""

from dataclasses import replace
from functools import cache

from gemmgen.model.errors import UnsupportedError
from gemmgen.passes.tile_program import (
    Access,
    Elementwise,
    Expression,
    Scale,
    TileProgram,
    leaves_of,
)


def scale_sums(program: TileProgram) -> TileProgram:
    """The program with its scales outside the sums. The kernel must then sum no further along k
    than a block reaches, before it scales."""
    products = []
    for product in program.products:
        (a, scale_a), (b, scale_b) = map(_split, product.factors)
        scales = tuple(x for x in (scale_a, scale_b) if x)
        products.append(replace(product, factors=(a, b), scales=scales))
    return replace(program, products=tuple(products))


def plain_scale(factor: Access) -> Expression | None:
    """What multiplies all the rest of a widening, if its last step is such a product."""
    assert factor.widening
    value = factor.widening.value
    if isinstance(value, Elementwise) and _is(value, "arith.truncf"):
        value = value.inputs[0]
    inputs = value.inputs if isinstance(value, Elementwise) and _is(value, "arith.mulf") else ()
    return next((x for x in reversed(inputs) if factor.widening.codes not in leaves_of(x)), None)


# Products that share a factor must share its scale too.
@cache
def _split(factor: Access) -> tuple[Access, Scale | None]:
    assert factor.widening
    value, codes, scale = factor.widening.value, factor.widening.codes, plain_scale(factor)
    if scale and isinstance(value, Elementwise):
        value = next(x for x in value.inputs if x is not scale)
    is_extended = isinstance(value, Elementwise) and value.inputs == (codes,)
    if not (is_extended and _is(value, "arith.extf", "arith.sitofp")):
        raise UnsupportedError(
            f"the IR widens {codes.operand.name} by more than a scale, which this configuration"
            " cannot take out of the sum; pin one that is not scaled with config="
        )
    axis = "m" if "m" in codes.axes else "n"
    return codes, Scale(axis, scale, factor.widening.blocked) if scale else None


def _is(expression: Expression, *names: str) -> bool:
    return isinstance(expression, Elementwise) and expression.op.name in names
