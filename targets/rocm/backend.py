"""From the `vector` stage to a code object."""

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.values import opaque
from gemmgen.passes import legalize
from gemmgen.passes.traversal import find, producer
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.backend import GpuBackend
from gemmgen.targets.gpu.hardware import Entry
from gemmgen.targets.rocm.hardware import RocmHardware

_PRIVATE_SPACE = 5


class RocmBackend(GpuBackend):
    backend = '"rocm", "rocm-hsaco-fb"'
    conversion = "iree-convert-to-rocdl"
    binary_suffix, assembly_suffix = ".hsaco", ".rocmasm"

    def __init__(self, chip: RocmChip) -> None:
        super().__init__(RocmHardware(chip))
        self.architecture = f'arch = "{chip.name}", features = ""'
        self.flags = (
            "--iree-hal-target-device=hip",
            f"--iree-rocm-target={chip.known_to_iree_as or chip.name}",
            "--iree-rocm-container-type=hsaco",
            # It would keep each of an epilogue's constants in a scalar register throughout.
            "--disable-machine-licm",
        )

    def _function(self, entry: Entry) -> str:
        """An empty kernel with no limit on registers: a spill costs more than a lost resident."""
        threads = entry.launch.threads
        return f"""llvm.func @{entry.launch.function}(%block: !llvm.ptr<4>) attributes
        {{rocdl.kernel, rocdl.flat_work_group_size = "{threads},{threads}"}} {{ llvm.return }}"""

    def _by_value(self, block_type: str) -> str:
        return f"llvm.byref = {block_type}, llvm.align = 8 : i64"

    def _legalize(self, module: ir.Module) -> None:
        # They are all variables, which are only loaded and stored.
        for variable in find(module.operation, "llvm.alloca"):
            variable.result.set_type(types.pointer(_PRIVATE_SPACE))
        legalize.convert_narrow_floats(module)
        legalize.expand_elementary(module)
        _load_coefficients_late(module)
        legalize.use_intrinsics(module)
        legalize.round_in_hardware(module)


def _load_coefficients_late(module: ir.Module) -> None:
    """Load float64 coefficients late: no instruction holds one, and scalar registers are few."""
    for op in find(module.operation, "math.fma"):
        splat = producer(op.operands[2], "vector.broadcast")
        if (
            splat
            and producer(constant := splat.operands[0], "arith.constant")
            and constant.type.width == 64
        ):
            with ir.InsertionPoint(splat):
                splat.operands[0] = opaque(constant, "v")
