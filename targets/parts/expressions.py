"""Clones the IR's elementwise ops onto vectors of any length."""

from collections.abc import Callable
from functools import cache

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.passes.tile_program import Elementwise, Expression
from gemmgen.targets.parts.scope import clone


def evaluator(
    lanes: int, known: Callable[[Expression], ir.Value | None]
) -> Callable[[Expression], ir.Value]:
    """A function that computes an expression in so many lanes. Every leaf must be `known`, and so
    may any expression that has been computed already."""

    @cache
    def compute(expression: Expression) -> ir.Value:
        if (value := known(expression)) is not None:
            return value
        assert isinstance(expression, Elementwise)
        op = expression.op
        inputs = [
            vectors.reinterpret(compute(x), types.scalar_of(operand.type))
            for x, operand in zip(expression.inputs, op.operands, strict=True)
        ]
        return clone(op, inputs, types.lanes(lanes, types.scalar_of(op.result.type)))

    return compute
