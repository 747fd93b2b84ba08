"""What the pipeline asks of a target."""

from typing import Protocol

from iree.compiler import ir

from gemmgen.model.config import Config
from gemmgen.model.packaging import Packaging
from gemmgen.model.sorting import Sorting
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CpuChip, RocmChip, chip_named
from gemmgen.targets.iree import Lowered


class Backend(Protocol):
    def lower(self, program: TileProgram, config: Config) -> Lowered: ...

    def lower_sorting(self, kind: Sorting) -> Lowered: ...

    def binary(self, module: ir.Module) -> bytes: ...

    def listing(self, module: ir.Module, stage: str) -> str:
        """The `llvm` or `asm` stage."""


def backend_for(target: str, packaging: Packaging = "module") -> Backend:
    # Importing a dialect's bindings is part of every cold compile, so only one target's are.
    chip = chip_named(target)
    if isinstance(chip, CpuChip):
        from gemmgen.targets.cpu.backend import CpuBackend

        return CpuBackend(chip, packaging)
    if isinstance(chip, RocmChip):
        from gemmgen.targets.rocm.backend import RocmBackend

        return RocmBackend(chip)
    from gemmgen.targets.cuda.backend import CudaBackend

    return CudaBackend(chip)
