"""From the `vector` stage to an IREE module, or an object file."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import on_stack
from gemmgen.dialects.values import Int, i32
from gemmgen.model import fields
from gemmgen.model.config import Config
from gemmgen.model.kernel import Field, Interface, Launch
from gemmgen.model.packaging import Packaging, Standalone
from gemmgen.model.sorting import Sorting
from gemmgen.passes.legalize import convert_narrow_floats, expand_elementary, use_intrinsics
from gemmgen.passes.tile_program import TileProgram
from gemmgen.passes.traversal import find, run_passes
from gemmgen.passes.unrounded import unrounded
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu import claims, shells
from gemmgen.targets.cpu.amx import configured_tiles
from gemmgen.targets.cpu.launcher import Launcher, without_stand_ins
from gemmgen.targets.cpu.reducing import tile_partials
from gemmgen.targets.cpu.scratch import atom_for
from gemmgen.targets.families import family_of, load
from gemmgen.targets.iree import Lowered, run_iree
from gemmgen.targets.parts.arguments import Arguments
from gemmgen.targets.parts.partials import with_partials
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.sorting import Block, Sorter

_X86_IEEE_MODE = 0x1F80
_FEATURES = "gemmgen.features"
_AS_AN_OBJECT = (
    "--iree-llvmcpu-link-embedded=false",
    "--iree-llvmcpu-link-static",
    "--iree-llvmcpu-static-library-output-path=kernel.o",
)


@dataclass(frozen=True)
class CpuBackend:
    chip: CpuChip
    packaging: Packaging

    def lower(self, program: TileProgram, config: Config) -> Lowered:
        with self._kernel() as (module, arguments):
            scope = Scope(unrounded(program), arguments)
            worker = claims.own_number(scope)
            atom = atom_for(scope.program, config)
            with configured_tiles() if atom and atom.form == "tiles" else nullcontext():
                workspace = load(family_of(config).lowering)(scope, self.chip, config, worker)
        if atom:
            module.operation.attributes[_FEATURES] = ir.StringAttr.get(atom.features)
        launches = (Launch("run"),) * (2 if config.sliced or program.reductions else 1)
        interface = Interface(launches, tuple(arguments.layout), workspace=workspace)
        return Lowered(module, with_partials(interface, tile_partials(program)))

    def lower_sorting(self, kind: Sorting) -> Lowered:
        """The kernel that sorts. One thread does that, in far less time than the products take."""
        with self._kernel() as (module, arguments):
            first, memory = Int.of(0, 32), arguments.pointer(fields.WORKSPACE)
            block = Block(
                claims.Solo(), first, 1, first, Int.of(1), memory, lambda: None, lambda: None
            )
            Sorter(kind, arguments, block).sort()
        return Lowered(module, Interface((Launch("run"),), tuple(arguments.layout)))

    @contextmanager
    def _kernel(self) -> Iterator[tuple[ir.Module, Arguments]]:
        packaging = self.packaging
        shell = (
            shells.TensorShell(packaging)
            if isinstance(packaging, Standalone)
            else shells.BlockShell()
        )
        module = ir.Module.parse(shell.text())
        (function,) = find(module.operation, "func.func")
        body = function.regions[0].blocks[0]
        with ir.InsertionPoint.at_block_terminator(body), _keeping_subnormals(self.chip):
            yield module, shell.arguments(function, list[Field]())
        convert_narrow_floats(module)
        expand_elementary(module)
        use_intrinsics(module)
        run_passes(module, "cse")

    def binary(self, module: ir.Module) -> bytes:
        if self.packaging == "object":
            return run_iree(module, [*_flags(self.chip, module), *_AS_AN_OBJECT], None).ending(".o")
        return run_iree(module, _flags(self.chip, module), None).ending(".vmfb")

    def listing(self, module: ir.Module, stage: str) -> str:
        outputs = run_iree(module, _flags(self.chip, module), "intermediates")
        return outputs.ending(".optimized.ll" if stage == "llvm" else ".s").decode()


def launcher(chip: CpuChip) -> bytes:
    """The module that the package keeps in `runtime/cpu_launchers` for the chip's architecture."""

    def compiled(module: ir.Module, phases: str) -> bytes:
        return run_iree(module, [*_flags(chip, module), phases], None).ending(".vmfb")

    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(shells.BlockShell().text())
        (function,) = find(module.operation, "func.func")
        with ir.InsertionPoint.at_block_terminator(function.regions[0].blocks[0]):
            Launcher(chip).emit()
        lowered = without_stand_ins(compiled(module, "--compile-to=executable-targets").decode())
        return compiled(ir.Module.parse(lowered), "--compile-from=executable-targets")


def _flags(chip: CpuChip, module: ir.Module) -> list[str]:
    """iree-compile's flags. Only a kernel with an atom gets its extension, with which LLVM might
    flush subnormals."""
    attributes = module.operation.attributes
    features = [attributes[_FEATURES].value] if _FEATURES in attributes else []
    return [
        *(f"--iree-llvmcpu-target-cpu-features={x}" for x in features),
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={chip.triple}",
        f"--iree-llvmcpu-target-cpu={chip.llvm_cpu}",
        "--iree-llvmcpu-link-ukernel-bitcode=false",
        "--iree-llvmcpu-debug-symbols=false",
        "--iree-llvmcpu-loop-unrolling=false",
        # Earlier phases would demote float64 to float32.
        "--compile-from=flow",
    ]


@contextmanager
def _keeping_subnormals(chip: CpuChip) -> Iterator[None]:
    """Keep subnormal numbers, as BLAS does, whatever mode the calling thread is in."""

    def call(name: str, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
        return llvm.call_intrinsic(result, name, operands, [], [])

    if chip.architecture == "x86_64":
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
