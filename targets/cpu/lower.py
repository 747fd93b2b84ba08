"""Lowers a TileProgram to one function, which each worker thread runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import on_stack
from gemmgen.dialects.values import Int, i32
from gemmgen.model import fields
from gemmgen.model.config import Config
from gemmgen.model.kernel import Field, Interface, Launch
from gemmgen.passes.legalize import convert_fp8, expand_elementary, use_intrinsics
from gemmgen.passes.tile_program import TileProgram
from gemmgen.passes.traversal import find, run_passes
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu import workers
from gemmgen.targets.cpu.shells import Shell
from gemmgen.targets.families import family_of, load
from gemmgen.targets.iree import Lowered
from gemmgen.targets.parts.scope import Scope

_X86_IEEE_MODE = 0x1F80


def lower(program: TileProgram, chip: CpuChip, config: Config, shell: Shell) -> Lowered:
    module = ir.Module.parse(shell.text())
    (function,) = find(module.operation, "func.func")
    body, layout = function.regions[0].blocks[0], list[Field]()
    with ir.InsertionPoint.at_block_terminator(body), _keeping_subnormals(chip):
        scope = Scope(program, shell.arguments(function, layout))
        worker = workers.claim(scope, fields.NEXT_WORKER, Int.of(1))
        workspace = load(family_of(config).lowering)(scope, chip, config, worker)
    convert_fp8(module)
    expand_elementary(module)
    use_intrinsics(module)
    run_passes(module, "cse")
    launches = (Launch("run"),) * (2 if config.sliced else 1)
    return Lowered(module, Interface(launches, tuple(layout), workspace=workspace))


@contextmanager
def _keeping_subnormals(chip: CpuChip) -> Iterator[None]:
    """IREE's runtime flushes subnormal numbers to zero, which no BLAS does."""

    def call(name: str, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
        return llvm.call_intrinsic(result, name, operands, [], [])

    if chip.triple.startswith("x86"):
        saved, wanted = on_stack(types.integer(32)), on_stack(types.integer(32))
        wanted.store(i32(_X86_IEEE_MODE))
        call("llvm.x86.sse.stmxcsr", saved.value)
        call("llvm.x86.sse.ldmxcsr", wanted.value)
        yield
        call("llvm.x86.sse.ldmxcsr", saved.value)
    else:
        mode = call("llvm.aarch64.get.fpcr", result=types.integer(64))
        call("llvm.aarch64.set.fpcr", Int.of(0).value)
        yield
        call("llvm.aarch64.set.fpcr", mode)
