"""Replaces ops whose meaning or speed IREE's conversion to LLVM would change."""

from collections.abc import Callable, Collection
from functools import cache, partial

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType
from gemmgen.passes import elementary, exact_functions, fp8, narrow_floats, powers, trigonometry
from gemmgen.passes.traversal import find, producer, replacing

_INTRINSICS = {
    "arith.maximumf": "maximum",
    "arith.minimumf": "minimum",
    "math.absf": "fabs",
    **{f"math.{name}": name for name in ("floor", "fma", "roundeven", "sqrt")},
}
_EXPANSIONS: dict[str, Callable[..., Number]] = {
    **elementary.FUNCTIONS,
    **exact_functions.FUNCTIONS,
    **{f"math.{x.__name__}": x for x in (*powers.FUNCTIONS, *trigonometry.FUNCTIONS)},
}

_QUANTIZED = {"f4E2M1FN": narrow_floats.widen_e2m1, "f8E8M0FNU": narrow_floats.widen_e8m0}


def use_intrinsics(module: ir.Module) -> None:
    """Call LLVM's intrinsics for the ops that have one. IREE's maximumf and minimumf drop NaN, and
    it calls a library for each lane of the rest."""
    for op in find(module.operation, *_INTRINSICS):
        with replacing(op) as use:
            # By name, since the conversion refuses most of the llvm dialect's ops for these.
            name = f"llvm.{_INTRINSICS[op.name]}"
            use(llvm.call_intrinsic(op.result.type, name, list(op.operands), [], []))


def round_in_hardware(module: ir.Module) -> None:
    """Round to bfloat16 with LLVM's op. IREE emulates that, even where the chip converts."""
    for op in find(module.operation, "arith.truncf"):
        if isinstance(types.scalar_of(op.result.type), ir.BF16Type):
            with replacing(op) as use:
                use(llvm.fptrunc(op.result.type, op.operands[0]))


def expand_elementary(module: ir.Module, kept_in_float32: Collection[str] = ()) -> None:
    """Expand math ops into arithmetic. IREE would call a library that the CPU's kernels lack, or
    take a rough approximation."""
    single = types.element(DType.FLOAT32)

    def is_expanded(op: ir.Operation) -> bool:
        return op.name not in kept_in_float32 or types.scalar_of(op.result.type) != single

    # Some are made of others.
    while ops := list(filter(is_expanded, find(module.operation, *_EXPANSIONS))):
        for op in ops:
            function = _EXPANSIONS[op.name]
            if op.name == "math.erfc" and "afn" in str(op.attributes["fastmath"]):
                function = partial(function, is_rounded=True)
            with replacing(op) as use:
                use(function(*map(Number, op.operands)).value)


def inexact_quotients(module: ir.Module) -> list[ir.Operation]:
    """The divisions whose divisor comes from an elementary function, so is already some units
    out in its last place."""

    @cache
    def is_inexact(value: ir.Value) -> bool:
        op = producer(value, "arith.addf", "arith.subf", "arith.mulf", "arith.negf")
        if op is None:
            return producer(value, *elementary.FUNCTIONS) is not None
        return any(map(is_inexact, op.operands))

    return [op for op in find(module.operation, "arith.divf") if is_inexact(op.operands[1])]


def convert_narrow_floats(
    module: ir.Module,
    widen: Callable[[Number, DType, ir.Type], Number] = fp8.widen,
    narrow: Callable[[Number, DType], Number] = fp8.narrow,
) -> None:
    """Expand the conversions of fp8 and fp4, which neither IREE's conversion nor LLVM has. What is
    left are bit casts that cancel."""
    single = types.element(DType.FLOAT32)
    _unpack_nibbles(module)
    for op in find(module.operation, "arith.extf", "arith.truncf"):
        x, wanted = Number(op.operands[0]), types.scalar_of(op.result.type)
        if (own := _QUANTIZED.get(str(x.scalar))) is not None:
            with replacing(op) as use:
                use(own(x.bits(), wanted).value)
        elif x.scalar.width == 8:
            with replacing(op) as use:
                use(widen(x.bits(), types.dtype_of(x.scalar), wanted).value)
        elif wanted.width == 8:
            with replacing(op) as use:
                use(narrow(x.to(single), types.dtype_of(wanted)).reinterpreted(wanted).value)


def _unpack_nibbles(module: ir.Module) -> None:
    """Unpack 4-bit codes by shifts. LLVM would take a vector of nibbles apart lane by lane."""
    for op in find(module.operation, "vector.bitcast"):
        if (nibble := op.result.type.element_type).width == 4:
            with replacing(op) as use:
                bytes_ = Number(op.operands[0])
                both = vectors.interleave([bytes_.value, (bytes_ >> 4).value])
                use(Number(both).to(types.integer(4)).reinterpreted(nibble).value)
