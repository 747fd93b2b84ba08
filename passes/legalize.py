"""Replaces ops whose meaning or speed IREE's conversion to LLVM would change."""

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.passes.traversal import find


def keep_nan_in_extremes(module: ir.Module) -> None:
    """IREE lowers arith's maximumf and minimumf to instructions that drop NaN."""
    for op in find(module.operation, "arith.maximumf", "arith.minimumf"):
        build = llvm.intr_maximum if op.name == "arith.maximumf" else llvm.intr_minimum
        _replace(op, build, *op.operands)


def round_in_hardware(module: ir.Module) -> None:
    """IREE emulates rounding to bfloat16 with integer ops, even where the chip converts."""
    for op in find(module.operation, "arith.truncf"):
        if isinstance(types.scalar_of(op.result.type), ir.BF16Type):
            _replace(op, llvm.fptrunc, op.result.type, op.operands[0])


def _replace(op: ir.Operation, build: Callable[..., ir.Value], *arguments: object) -> None:
    with ir.InsertionPoint(op):
        op.result.replace_all_uses_with(build(*arguments))
    op.erase()
