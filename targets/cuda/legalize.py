"""Which ops NVIDIA's chips take as they are, and which as other instructions."""

import math

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType
from gemmgen.passes import legalize as shared
from gemmgen.passes.traversal import find, producer, replacing
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda import fp8
from gemmgen.targets.cuda.nibbles import widen_packed_nibbles


def legalize(module: ir.Module, chip: CudaChip) -> None:
    widen_packed_nibbles(module)
    _widen_e8m0_in_pairs(module)
    if chip.converts_fp8:
        shared.convert_narrow_floats(module, fp8.widen, fp8.narrow)
    else:
        shared.convert_narrow_floats(module)
    inexact = shared.inexact_quotients(module)
    # CUDA's own takes eight instructions, one of which is the hardware's 2^x.
    shared.expand_elementary(module, kept_in_float32=["math.exp"])
    for op in find(module.operation, "arith.divf"):
        _divide_quickly(op, op in inexact)
    shared.use_intrinsics(module)
    shared.round_in_hardware(module)


def _widen_e8m0_in_pairs(module: ir.Module) -> None:
    """Widen e8m0 to bfloat16 with no comparison, so that two share each instruction. The least code
    is a subnormal number, and the greatest goes by way of infinity to NaN."""
    half = types.element(DType.BFLOAT16)
    for op in find(module.operation, "arith.extf"):
        x = Number(op.operands[0])
        if (x.scalar, types.scalar_of(op.result.type)) == (types.element(DType.E8M0), half):
            with replacing(op) as use:
                bits = ((x.bits().to(types.integer(16)) & 0xFF) << 7).at_least(0x40)
                use(bits.reinterpreted(half).times_plus(0, bits.reinterpreted(half)).value)


def _divide_quickly(op: ir.Operation, is_inexact: bool) -> None:
    """Approximate a float32 division where that is allowed. A division that rounds correctly has a
    branch, which keeps elements from overlapping. And at its power limit a card pays for every
    instruction, even those that tensor cores hide."""
    x, y = map(Number, op.operands)
    if not isinstance(op.result.type, ir.VectorType) or x.scalar != types.element(DType.FLOAT32):
        return
    if (exponent := _logistic_exponent(y.value)) is not None:
        with replacing(op) as use:
            # These instructions flush subnormal numbers. None shows beside 1, and the reciprocal of
            # a quarter of the divisor is never one.
            power = _each_lane("ex2.approx.ftz.f32", Number(exponent) * math.log2(math.e))
            use((x * (_each_lane("rcp.approx.ftz.f", power.times_plus(0.25, 0.25)) * 0.25)).value)
    elif "afn" in str(op.attributes["fastmath"]):
        with replacing(op) as use:
            use((x * _each_lane("rcp.approx.ftz.f", y)).value)
    elif is_inexact:
        with replacing(op) as use:
            use(_each_lane("div.full", x, y).value)


def _logistic_exponent(divisor: ir.Value) -> ir.Value | None:
    """The x of 1 + exp(x)."""
    total = producer(divisor, "arith.addf")
    for one, other in (total.operands, reversed(list(total.operands))) if total else ():
        splat, power = producer(one, "vector.broadcast"), producer(other, "math.exp")
        constant = splat and producer(splat.operands[0], "arith.constant")
        if power and constant and constant.attributes["value"].value == 1:
            return power.operands[0]
    return None


def _each_lane(intrinsic: str, *operands: Number) -> Number:
    name, first = f"llvm.nvvm.{intrinsic}", operands[0]
    results = [
        llvm.call_intrinsic(
            first.scalar, name, [vectors.lane(x.value, i) for x in operands], [], []
        )
        for i in range(first.value.type.shape[0])
    ]
    return Number(vectors.from_lanes(results))
