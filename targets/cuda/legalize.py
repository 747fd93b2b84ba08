"""Which ops NVIDIA's chips take as they are, and which as other instructions."""

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.model.dtypes import DType
from gemmgen.passes import legalize as shared
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda import fp8


def legalize(module: ir.Module, chip: CudaChip) -> None:
    if chip.converts_fp8:
        shared.convert_fp8(module, fp8.widen, fp8.narrow)
    else:
        shared.convert_fp8(module)
    _divide_quickly(module)
    # CUDA's own takes eight instructions, one of which is the hardware's 2^x.
    shared.expand_elementary(module, kept_in_float32=["math.exp"])
    shared.use_intrinsics(module)
    shared.round_in_hardware(module)


def _divide_quickly(module: ir.Module) -> None:
    """A division that rounds correctly has a branch, which would keep elements from overlapping.

    This one has none, and is within two units in the last place over the whole range.
    """
    single = types.element(DType.FLOAT32)
    for op in shared.inexact_quotients(module):
        if isinstance(op.result.type, ir.VectorType) and op.result.type.element_type == single:
            with shared.replacing(op) as use:
                quotients = [
                    llvm.call_intrinsic(
                        single,
                        "llvm.nvvm.div.full",
                        [vectors.lane(x, i) for x in op.operands],
                        [],
                        [],
                    )
                    for i in range(op.result.type.shape[0])
                ]
                use(vectors.from_lanes(quotients))
