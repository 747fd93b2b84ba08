"""From the `vector` stage to PTX."""

from iree.compiler import ir

from gemmgen.model.config import GpuConfig, HopperConfig
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper.kernel import hopper_entries
from gemmgen.targets.cuda.legalize import legalize
from gemmgen.targets.gpu.backend import GpuBackend
from gemmgen.targets.gpu.hardware import Entries, Entry


class CudaBackend(GpuBackend):
    backend = '"cuda", "cuda-nvptx-fb"'
    conversion = "iree-convert-to-nvvm"
    flags = ("--iree-hal-target-device=cuda",)
    binary_suffix = assembly_suffix = ".ptx"

    def __init__(self, chip: CudaChip, config: GpuConfig) -> None:
        super().__init__(CudaHardware(chip), config)
        self._chip = chip
        self.architecture = f'arch = "{chip.name}", features = "+{chip.ptx}"'

    def _function(self, entry: Entry) -> str:
        return f"""llvm.func @{entry.launch.function}(%block: !llvm.ptr)
        attributes {{nvvm.kernel, nvvm.minctasm = {entry.residents} : i32}} {{ llvm.return }}"""

    def _by_value(self, block_type: str) -> str:
        return f"llvm.byval = {block_type}, llvm.align = 64 : i64, nvvm.grid_constant"

    def _legalize(self, module: ir.Module) -> None:
        legalize(module, self._chip)

    def _family(self, program: TileProgram) -> Entries:
        if isinstance(self._config, HopperConfig):
            return hopper_entries(program, self._config, self._chip)
        return super()._family(program)
