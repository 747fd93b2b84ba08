"""From the `vector` stage to an IREE module, or an object file."""

from dataclasses import dataclass

from iree.compiler import ir

from gemmgen.model.config import Config
from gemmgen.model.forms import Form, Standalone
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.lower import lower
from gemmgen.targets.cpu.shells import (
    BlockShell,
    TensorShell,
    launcher_text,
    with_the_indirect_call,
)
from gemmgen.targets.iree import Lowered, run_iree

_AS_AN_OBJECT = (
    "--iree-llvmcpu-link-embedded=false",
    "--iree-llvmcpu-link-static",
    "--iree-llvmcpu-static-library-output-path=kernel.o",
)


@dataclass(frozen=True)
class CpuBackend:
    chip: CpuChip
    config: Config
    form: Form

    def lower(self, program: TileProgram) -> Lowered:
        shell = TensorShell(self.form) if isinstance(self.form, Standalone) else BlockShell()
        return lower(program, self.chip, self.config, shell)

    def binary(self, module: ir.Module) -> bytes:
        if self.form == "object":
            return run_iree(module, [*_flags(self.chip), *_AS_AN_OBJECT], None).ending(".o")
        return run_iree(module, _flags(self.chip), None).ending(".vmfb")

    def listing(self, module: ir.Module, stage: str) -> str:
        outputs = run_iree(module, _flags(self.chip), "intermediates")
        return outputs.ending(".optimized.ll" if stage == "llvm" else ".s").decode()


def launcher(chip: CpuChip) -> bytes:
    """The module that the package keeps in `runtime/cpu_launchers` for the chip's architecture."""

    def compiled(text: str, phases: str) -> bytes:
        with ir.Context():
            return run_iree(ir.Module.parse(text), [*_flags(chip), phases], None).ending(".vmfb")

    lowered = compiled(launcher_text(), "--compile-to=executable-targets").decode()
    return compiled(with_the_indirect_call(lowered), "--compile-from=executable-targets")


def _flags(chip: CpuChip) -> list[str]:
    return [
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
