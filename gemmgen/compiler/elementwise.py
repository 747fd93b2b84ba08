"""The body of the linalg.generic: all that happens to one element of the product."""

from collections.abc import Mapping
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import math

from gemmgen.compiler.functions import apply_formula
from gemmgen.dialects import complex as parts
from gemmgen.dialects import gemm, types
from gemmgen.dialects.complex import Parts
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import FP8, FP8_FORMATS, DType
from gemmgen.model.quantization import LEAST_AMAX, largest_code
from gemmgen.model.roles import numbered
from gemmgen.model.spec import Operand, Spec
from gemmgen.passes.floats import shortened_to_odd
from gemmgen.tracing.activations import ACTIVATIONS
from gemmgen.tracing.tracer import trace


class Scaling(NamedTuple):
    """The product's factor, and whether it is dropped: BLAS ignores it if alpha or k is 0."""

    factor: Parts
    skipped: Number


def scaling_of(alpha: Parts, depth: ir.Value, zero: Number) -> Scaling:
    is_empty = Number(depth).equals(0)
    with ir.Location.name("scale"):
        factor = parts.select(is_empty, [zero] * len(alpha), alpha)
    with ir.Location.name("skipped"):
        return Scaling(factor, parts.equal(factor, [zero] * len(alpha)))


class Elementwise:
    """The epilogue of one element. `elements` has each input as memory holds it: both of its
    columns, if it has a gate."""

    def __init__(self, spec: Spec, elements: Mapping[str, Parts], zero: Number) -> None:
        self._spec, self._elements, self._zero = spec, elements, zero

    def results(self, products: Parts, scaling: Scaling) -> list[Number]:
        """Each part of each output, and then the scales of those that are quantized."""
        spec, real = self._spec, types.element(self._spec.dtype.floating.real)
        zero = self._zero if products[0].scalar == self._zero.scalar else products[0].like(0)
        with ir.Location.name("kept"):
            kept = [zero.where(scaling.skipped, x) for x in products]
        columns = [[x] for x in kept] if spec["b"].gate else [kept]
        values = [self._before_activation(x, scaling, half) for half, x in enumerate(columns)]
        if spec.activation:
            formula = trace(ACTIVATIONS[spec.activation], len(values)).formula
            values = apply_formula(formula, values, real)
        if spec.epilogue:
            extras = [self._extra(name) for name in spec.extras]
            values = apply_formula(spec.epilogue, values + extras, real)
        stored, scales = list[Number](), list[Number]()
        for number, (output, x) in enumerate(zip(spec.outputs, values, strict=True)):
            x = self._scaled(x, numbered("scale_d", number))
            for blocks in spec.parts_of(output.name):
                scales.append(scale := _block_scale(x[0], blocks.block_along("n"), output.dtype))
                x = [x[0] / scale]
            stored += self._stored(output, x)
        return stored + scales

    def input(self, name: str, half: int = 0) -> Parts:
        given = self._elements[name]
        given = [given[half]] if self._spec[name].gate else given
        return self._as_stored(name, parts.converted(given, self._zero.scalar))

    def _before_activation(self, products: Parts, scaling: Scaling, half: int) -> Parts:
        spec, (factor, skipped) = self._spec, scaling
        products = parts.converted(products, self._zero.scalar)
        x = parts.combine(products, "a" in spec.conjugated, "b" in spec.conjugated)
        # A scale may be infinite where there is nothing to sum.
        scales = [
            parts.select(skipped, [self._zero], self.input(name, half))
            for name in ("scale_a", "scale_b")
            if name in self._elements
        ]
        # alpha joins the first scale, which is one product for a whole row or column.
        x = parts.scaled(factor, x, *scales[:1])
        x = parts.multiply(x, scales[1]) if scales[1:] else x
        if "c" in self._elements:
            beta = self.input("beta")
            ignores_c = parts.equal(beta, [self._zero] * len(beta))
            x = parts.select(ignores_c, x, parts.add(x, parts.scaled(beta, self.input("c", half))))
        return parts.add(x, self.input("bias", half)) if "bias" in self._elements else x

    def _extra(self, name: str) -> Parts:
        """An extra's element. Integers stay integers, and a bool is a condition."""
        given = self._elements[name]
        if any((x.name, x.dtype) == (name, DType.BOOL) for x in self._spec.operands):
            return [~given[0].equals(0)]
        return self.input(name) if given[0].is_float else given

    def _scaled(self, x: Parts, scale: str) -> Parts:
        x = parts.converted(x, self._zero.scalar)
        return parts.multiply(x, self.input(scale)) if scale in self._elements else x

    def _stored(self, output: Operand, x: Parts) -> Parts:
        x = self._as_stored(output.name, parts.padded(x, output.dtype.parts))
        return [_narrowed(part, output.dtype.real) for part in x]

    def _as_stored(self, name: str, x: Parts) -> Parts:
        return parts.conjugate(x) if name in self._spec.conjugated else x


def _block_scale(x: Number, columns: int, codes: DType) -> Number:
    with ir.Location.name("block_scale"):
        amax = Number(gemm.Amax.build(x.value, columns))
        return amax.at_least(LEAST_AMAX) / largest_code(codes)


def _narrowed(x: Number, dtype: DType) -> Number:
    """x in an output's type, rounded once, to even. The 8-bit types saturate, and int8 takes NaN to
    0."""
    if dtype == DType.INT8:
        x = x.apply(math.roundeven).unless(x.is_nan(), 0) if x.is_float else x
        x = x.at_least(-128).at_most(127)
    elif dtype in FP8:
        x = x.at_least(-FP8_FORMATS[dtype].largest).at_most(FP8_FORMATS[dtype].largest)
    elif dtype.size == 2 and not x.is_float:
        # The way is through float32, which must not round it first.
        x = shortened_to_odd(x, abs(x)).to(types.element(DType.FLOAT32))
    return x.to(types.element(dtype))
