"""Writes a Formula's steps as arith and math ops, with the meanings that they have in NumPy."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import and_, invert, le, lt, or_, xor

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from gemmgen.dialects import complex as parts
from gemmgen.dialects import types
from gemmgen.dialects.complex import Parts
from gemmgen.dialects.numbers import Build, Number
from gemmgen.model.formula import ARGUMENT, CONSTANT, FUNCTIONS, Formula, Kind
from gemmgen.passes.traversal import producer

_BITS = 64
"""Of every integer. LLVM narrows what it can."""


def apply_formula(formula: Formula, arguments: Sequence[Parts], real: ir.Type) -> list[Parts]:
    scalars = {Kind.BOOLEAN: types.integer(1), Kind.INTEGER: types.integer(_BITS)}
    values: list[Parts] = []
    for step, kind in zip(formula.steps, formula.kinds(list(map(_kind, arguments))), strict=True):
        if step.function == ARGUMENT:
            values.append(arguments[int(step.text)])
        elif step.function == CONSTANT:
            numbers = [step.number.real, step.number.imag][: 1 + (kind == Kind.COMPLEX)]
            values.append([Number.constant(x, scalars.get(kind, real)) for x in numbers])
        else:
            inputs, conditions = [values[x] for x in step.inputs], int(step.function == "where")
            common = max(FUNCTIONS[step.function].least, *map(_kind, inputs[conditions:]))
            operands = [parts.converted(x, scalars.get(common, real)) for x in inputs[conditions:]]
            values.append(_call(step.function, [*inputs[:conditions], *operands], common))
    return [values[x] for x in formula.results]


def _kind(x: Parts) -> Kind:
    if x[0].is_float:
        return Kind.COMPLEX if len(x) > 1 else Kind.REAL
    return Kind.BOOLEAN if x[0].scalar.width == 1 else Kind.INTEGER


def _call(function: str, operands: Sequence[Parts], kind: Kind) -> Parts:
    if kind == Kind.BOOLEAN:
        function = _ON_CONDITIONS.get(function, function)
    if function in _ON_PARTS:
        return _ON_PARTS[function](*operands)
    return [_ON_REALS[function](*(x[0] for x in operands))]


def _where(condition: Parts, x: Parts, y: Parts) -> Parts:
    if _kind(condition) == Kind.BOOLEAN:
        return parts.select(condition[0], x, y)
    return parts.select(parts.equal(condition, [condition[0].like(0)]), y, x)


def _floor_divide(x: Number, y: Number) -> Number:
    """x // y. Dividing by 0 gives 0. Both that and the one quotient that overflows would trap."""
    is_special = y.equals(0) | y.equals(-1)
    divisor = y.unless(is_special, 1)
    quotient = x.apply(arith.divsi, divisor)
    rounded_up = ~(quotient * divisor).equals(x) & ((x ^ divisor) < 0)
    return (quotient - rounded_up.to(x.scalar)).unless(is_special, x * y)


def _remainder(x: Number, y: Number) -> Number:
    return (x - _floor_divide(x, y) * y).unless(y.equals(0), 0)


def _is_a_shift(count: Number) -> Number:
    return (count >= 0) & (count < _BITS)


def _erfc(x: Number) -> Number:
    """erfc(x), marked as approximate if x is a product, as gelu's argument is. That has been
    rounded, so the result's last digits mean little."""
    is_rounded = producer(x.value, "arith.mulf") is not None
    return Number(math.erfc(x.value, fastmath=arith.FastMathFlags.afn if is_rounded else None))


def _of_math(build: Build) -> Callable[[Number], Number]:
    return partial(Number.apply, build=build)


_ON_CONDITIONS = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "multiply": "bitwise_and",
    "minimum": "bitwise_and",
}
_ON_PARTS: dict[str, Callable[..., Parts]] = {
    "add": parts.add,
    "subtract": parts.subtract,
    "multiply": parts.multiply,
    "divide": parts.divide,
    "negative": lambda x: [-part for part in x],
    "absolute": parts.absolute,
    "conjugate": parts.conjugate,
    "real": lambda x: x[:1],
    "imag": lambda x: parts.padded(x, 2)[1:],
    "equal": lambda x, y: [parts.equal(x, y)],
    "where": _where,
    "exp": parts.exp,
}
_ON_REALS: dict[str, Callable[..., Number]] = {
    "maximum": Number.at_least,
    "minimum": Number.at_most,
    "less": lt,
    "less_equal": le,
    "bitwise_and": and_,
    "bitwise_or": or_,
    "bitwise_xor": xor,
    "invert": invert,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "left_shift": lambda x, count: (x << (count & _BITS - 1)).where(_is_a_shift(count), 0),
    "right_shift": lambda x, count: x >> count.where(_is_a_shift(count), _BITS - 1),
    "rint": _of_math(math.roundeven),
    "erfc": _erfc,
    **{
        x: _of_math(getattr(math, x)) for x in ("log", "sqrt", "sin", "cos", "tanh", "erf", "floor")
    },
}
