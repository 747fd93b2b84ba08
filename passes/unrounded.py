"""Keeps widened factors in float32, for targets that multiply halves in that anyway.

A widening's arithmetic in a half is exact or else its last step, as `plain_ops.py` sees to. So only
the final rounding is lost.
"""

from dataclasses import replace
from functools import cache

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType
from gemmgen.passes.tile_program import Access, Elementwise, Expression, TileProgram

_CONVERSIONS = "arith.extf", "arith.sitofp", "arith.uitofp"
_ARITHMETIC = "arith.subf", "arith.mulf"


def unrounded(program: TileProgram) -> TileProgram:
    factors = {x: _in_float32(x) for product in program.products for x in product.factors}
    products = [
        replace(x, factors=(factors[x.factors[0]], factors[x.factors[1]])) for x in program.products
    ]
    return replace(program, products=tuple(products))


def _in_float32(factor: Access) -> Access:
    widening, float32 = factor.widening, types.element(DType.FLOAT32)
    if not (widening and widening.dtype.size == 2 and isinstance(widening.value, Elementwise)):
        return factor
    root, half = widening.value, types.element(widening.dtype)

    def step(name: str, given: ir.Type, *inputs: Expression) -> Elementwise:
        """Targets clone an op onto their own vectors, so only its name and its types matter."""
        with ir.InsertionPoint(root.op):
            operands = [Number.constant(1, given).value] * len(inputs)
            return Elementwise(ir.Operation.create(name, [float32], operands), inputs)

    @cache
    def same(each: Expression) -> Expression:
        if not isinstance(each, Elementwise):
            return each
        if (each.op.name, _given(each), each.scalar) == ("arith.extf", half, float32):
            return single(each.inputs[0])
        return Elementwise(each.op, tuple(map(same, each.inputs)))

    @cache
    def single(each: Expression) -> Expression:
        if isinstance(each, Elementwise) and each.op.name in _ARITHMETIC:
            return step(each.op.name, float32, *map(single, each.inputs))
        if isinstance(each, Elementwise) and each.op.name in _CONVERSIONS:
            return step(each.op.name, _given(each), same(each.inputs[0]))
        return step("arith.extf", half, same(each))

    is_rounded = (root.op.name, _given(root)) == ("arith.truncf", float32)
    value = same(root.inputs[0]) if is_rounded else single(root)
    return replace(factor, widening=replace(widening, value=value, dtype=DType.FLOAT32))


def _given(each: Elementwise) -> ir.Type:
    return types.scalar_of(each.op.operands[0].type)
