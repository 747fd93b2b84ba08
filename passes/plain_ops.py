"""Rewrites an edit's arith and math ops, in the `linalg` stage, as ones that every target lowers.

Those have one result, never trap, and compute in float32 or float64. A widening may also compute
in a half, where that is exact or is its last step.
"""

from collections.abc import Callable, Sequence

import ml_dtypes
from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from gemmgen.dialects import gemm, types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import HALVES, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.passes.floats import FLOAT32_BITS, shortened_to_odd
from gemmgen.passes.traversal import producer, walk
from gemmgen.passes.widenings import widenings

Rewrite = Callable[..., Sequence[Number]]

_REFUSED = {
    "arith.scaling_extf": "write it with arith.extf and arith.mulf",
    "arith.scaling_truncf": "write it with arith.divf and arith.truncf",
}
_ONLY_READ = DType.E2M1, DType.E8M0
_MOVES_BITS = ("arith.constant", "arith.bitcast", "arith.select", "arith.extf")
_DIVISIONS = ("divsi", "divui", "remsi", "remui", "ceildivsi", "ceildivui", "floordivsi")


def make_plain(module: ir.Module) -> None:
    kept = {x for generic in widenings(module.operation) for x in _rounded_once(generic)}
    for step in (_check, _rewrite, _widen, _keep_rounding):
        for op in walk(module.operation):
            if op.name.startswith(("arith.", "math.")) and (step is _check or op not in kept):
                with ir.InsertionPoint(op):
                    results = step(op)
                for old, new in zip(op.results, results, strict=True) if results else ():
                    old.replace_all_uses_with(new.value)
                if results:
                    op.erase()


def _rounded_once(widening: ir.Operation) -> list[ir.Operation]:
    """A widening's ops in a half that round nothing, and a last product of such values."""
    *ops, end = (x.operation for x in widening.regions[0].blocks[0].operations)
    halves = [types.element(x) for x in HALVES]
    found = [x for x in ops if x.results[0].type in halves and _is_exact(x.results[0])]
    last = producer(end.operands[0], "arith.mulf")
    is_last = last and last.result.type in halves and len(list(last.result.uses)) == 1
    return [*found, last] if last and is_last and all(map(_is_exact, last.operands)) else found


def _is_exact(half: ir.Value) -> bool:
    """Whether a value is as stored, or a whole number that any half holds."""
    if isinstance(half, ir.BlockArgument) or producer(half, "arith.extf"):
        return True
    if difference := producer(half, "arith.subf"):
        return all(map(_is_a_byte, difference.operands))
    signed = producer(half, "arith.sitofp")
    return _is_a_byte(half) or bool(signed and signed.operands[0].type.width <= 8)


def _is_a_byte(half: ir.Value) -> bool:
    """Whether it is a whole number from 0 to 255, as a zero point of an integer type is."""
    if unsigned := producer(half, "arith.uitofp"):
        return bool(unsigned.operands[0].type.width <= 8)
    signed = producer(half, "arith.sitofp")
    if not (signed and isinstance(number := signed.operands[0], ir.BlockArgument)):
        return False
    is_given = number.owner.owner.operation.name == "func.func"
    return is_given and bool(gemm.operand_of(number).role.part_of)


def _check(op: ir.Operation) -> Sequence[Number]:
    if op.name in _REFUSED:
        raise ArgumentError(
            f"the IR holds {op.name}, which gemmgen does not lower; {_REFUSED[op.name]}"
        )
    if "roundingmode" in op.attributes and op.attributes["roundingmode"].value:
        raise ArgumentError(f"the IR's {op.name} has a rounding mode; gemmgen only rounds to even")
    for type_ in (x.type for x in (*op.operands, *op.results)):
        if isinstance(type_, ir.ShapedType) or not _is_lowered(type_):
            raise ArgumentError(
                f"the IR applies {op.name} to {type_}, which gemmgen does not lower"
            )
        is_read = op.name == "arith.extf" and str(op.result.type) in ("f16", "bf16", "f32", "f64")
        if type_ in map(types.element, _ONLY_READ) and not (is_read or op.name == "arith.bitcast"):
            raise ArgumentError(
                f"the IR applies {op.name} to {type_}; gemmgen only takes that type's bits, or"
                " widens it to 16 bits or more with arith.extf"
            )
    return ()


def _is_lowered(type_: ir.Type) -> bool:
    if isinstance(type_, ir.IntegerType):
        return bool(type_.width <= 64)
    return type_ in (types.index(), *map(types.element, DType))


def _rewrite(op: ir.Operation) -> Sequence[Number]:
    name, given = op.name.partition(".")[2], list(map(Number, op.operands))
    if name in _DIVISIONS:
        return [_divided(name, *given)]
    if name == "convertf":
        return [given[0].to(types.element(DType.FLOAT32)).to(op.result.type)]
    return _REWRITES[name](*given) if name in _REWRITES else ()


def _widen(op: ir.Operation) -> Sequence[Number]:
    """An op on floats narrower than float32, computed in that and then rounded once more."""
    single, wanted = types.element(DType.FLOAT32), op.result.type
    given = list(map(Number, op.operands))
    if op.name in _MOVES_BITS or not any(_is_narrow(x.type) for x in (*op.operands, op.result)):
        return ()
    if op.name in ("arith.truncf", "arith.sitofp", "arith.uitofp"):
        return [_rounded_to_odd(op.name, given[0]).to(wanted)]
    copy = op.clone()
    with ir.InsertionPoint(copy):
        for position, x in enumerate(given):
            copy.operands[position] = x.to(single).value if _is_narrow(x.scalar) else x.value
    copy.result.set_type(single if _is_narrow(wanted) else wanted)
    return [Number(copy.result).to(wanted)]


def _keep_rounding(op: ir.Operation) -> Sequence[Number]:
    """A rounding to bfloat16 that is widened again, done in bits: on the CPU, IREE would drop
    it."""
    rounding = producer(op.operands[0], "arith.truncf") if op.name == "arith.extf" else None
    if rounding is None or not isinstance(rounding.result.type, ir.BF16Type):
        return ()
    x = Number(rounding.operands[0])
    bits = x.bits() + (x.bits() >> 16 & 1) + 0x7FFF & ~0xFFFF
    return [x.where(x.is_nan(), bits.reinterpreted(x.scalar)).to(op.result.type)]


def _is_narrow(type_: ir.Type) -> bool:
    return isinstance(type_, ir.FloatType) and type_.width < 32


def _rounded_to_odd(conversion: str, x: Number) -> Number:
    """x in float32, with a last bit that stands for all that were lost. Rounding that again is as
    good as rounding once."""
    single, double = types.element(DType.FLOAT32), types.element(DType.FLOAT64)
    if not x.is_float:
        is_signed = conversion == "arith.sitofp"
        if x.scalar.width > FLOAT32_BITS:
            x = shortened_to_odd(x, abs(x) if is_signed else x)
        return Number((arith.sitofp if is_signed else arith.uitofp)(single, x.value))
    if x.scalar.width <= 32:
        return x.to(single)
    near = x.to(single)
    size = abs(near.to(double))
    bits = (near.bits() - 1).where(size > abs(x), near.bits())
    return (bits | 1).reinterpreted(single).where((size > abs(x)) | (size < abs(x)), near)


def _divided(name: str, x: Number, y: Number) -> Number:
    """An integer quotient or remainder. Lanes past an output's edge hold anything, so a divisor
    that would trap becomes 1."""
    constant = producer(y.value, "arith.constant")
    if not constant or constant.attributes["value"].value in (0, -1):
        traps = y.equals(0)
        if name.endswith("si"):
            traps |= y.equals(-1) & x.equals(-x)
        y = y.unless(traps, 1)
    if name.startswith(("div", "rem")):
        return x.apply(getattr(arith, name), y)
    quotient = x.apply(arith.divsi if name.endswith("si") else arith.divui, y)
    is_inexact = ~(quotient * y).equals(x)
    if name == "ceildivui":
        return (quotient + 1).where(is_inexact, quotient)
    if name == "ceildivsi":
        return (quotient + 1).where(is_inexact & (x ^ y >= 0), quotient)
    return (quotient - 1).where(is_inexact & (x ^ y < 0), quotient)


def _is_below(x: Number, y: Number) -> Number:
    return Number(arith.cmpi(arith.CmpIPredicate.ult, x.value, y.value))


def _long_product(extend: Callable[..., ir.Value]) -> Rewrite:
    def rewrite(x: Number, y: Number) -> Sequence[Number]:
        width = x.scalar.width
        left, right = (Number(extend(types.integer(2 * width), each.value)) for each in (x, y))
        return [x * y, (left * right >> width).to(x.scalar)]

    return rewrite


def _is_tiny(x: Number) -> Number:
    """Whether it is zero or subnormal, in its own type."""
    name = types.dtype_of(x.scalar).value
    return abs(x) < float(ml_dtypes.finfo(getattr(ml_dtypes, name, name)).smallest_normal)


_REWRITES: dict[str, Rewrite] = {
    "sincos": lambda x: [x.apply(math_ops.sin), x.apply(math_ops.cos)],
    "isnormal": lambda x: [~_is_tiny(x) & x.apply(math_ops.isfinite)],
    "flush_denormals": lambda x: [x.like(0).apply(math_ops.copysign, x).where(_is_tiny(x), x)],
    "addui_extended": lambda x, y: [x + y, _is_below(x + y, x)],
    "subui_extended": lambda x, y: [x - y, _is_below(x, y)],
    "mulsi_extended": _long_product(arith.extsi),
    "mului_extended": _long_product(arith.extui),
}
