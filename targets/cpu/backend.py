"""From the `vector` stage to a module for IREE's runtime, or an object file."""

from dataclasses import dataclass

from iree.compiler import ir

from gemmgen.model.config import CpuConfig, TinyCpuConfig
from gemmgen.model.forms import Form, Standalone
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.lower import lower
from gemmgen.targets.cpu.shells import BlockShell, TensorShell
from gemmgen.targets.iree import Lowered, run_iree

_AS_AN_OBJECT = (
    "--iree-llvmcpu-link-embedded=false",
    "--iree-llvmcpu-link-static",
    "--iree-llvmcpu-static-library-output-path=kernel.o",
)


@dataclass(frozen=True)
class CpuBackend:
    chip: CpuChip
    config: CpuConfig | TinyCpuConfig
    form: Form

    def lower(self, program: TileProgram) -> Lowered:
        shell = TensorShell(self.form) if isinstance(self.form, Standalone) else BlockShell()
        return lower(program, self.chip, self.config, shell)

    def binary(self, module: ir.Module) -> bytes:
        if self.form == "object":
            return run_iree(module, [*self._flags(), *_AS_AN_OBJECT], None).ending(".o")
        return run_iree(module, self._flags(), None).ending(".vmfb")

    def listing(self, module: ir.Module, stage: str) -> str:
        outputs = run_iree(module, self._flags(), "intermediates")
        return outputs.ending(".optimized.ll" if stage == "llvm" else ".s").decode()

    def _flags(self) -> list[str]:
        return [
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={self.chip.triple}",
            f"--iree-llvmcpu-target-cpu={self.chip.llvm_cpu}",
            "--iree-llvmcpu-link-ukernel-bitcode=false",
            "--iree-llvmcpu-debug-symbols=false",
            "--iree-llvmcpu-loop-unrolling=false",
            # Earlier phases would demote float64 to float32.
            "--compile-from=flow",
        ]
