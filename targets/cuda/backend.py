"""From the `vector` stage to PTX."""

from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.values import Pointer
from gemmgen.model.config import HopperConfig
from gemmgen.model.kernel import (
    TENSOR_MAP_BYTES,
    Field,
    Interface,
    Launch,
    Precondition,
    Workspace,
)
from gemmgen.passes.legalize import keep_nan_in_extremes, round_in_hardware
from gemmgen.passes.tile_program import TileProgram
from gemmgen.passes.traversal import find, run_passes
from gemmgen.targets.arguments import Arguments, Memory
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda.choose import TMA_ALIGNMENT
from gemmgen.targets.cuda.hopper import THREADS, Hopper
from gemmgen.targets.cuda.layout import Layout
from gemmgen.targets.cuda.tensor_maps import ArrayMap
from gemmgen.targets.cuda.threads import GLOBAL_SPACE, SHARED_SPACE, WARP
from gemmgen.targets.cuda.wgmma import Sums
from gemmgen.targets.iree import Lowered, Outputs, run_iree
from gemmgen.targets.scope import Scope

# IREE's flags know no sm_90a, but an executable may name its own target.
_SHELL = """
#layout = #hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>]>
hal.executable public @kernels {{
  hal.executable.variant public @cuda target(<"cuda", "cuda-nvptx-fb", {{
    iree_codegen.target_info = #iree_gpu.target<arch = "{chip.name}", features = "+{chip.ptx}",
      wgp = <compute = fp32|fp16|int32, storage = b64|b32|b16|b8, subgroup = shuffle,
        subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64],
        max_thread_count_per_workgroup = 1024, max_workgroup_memory_bytes = {chip.shared_bytes},
        max_workgroup_counts = [2147483647, 65535, 65535]>>}}>) {{
    {exports}
    builtin.module {{
      llvm.mlir.global external @shared() {{addr_space = 3 : i32}} : !llvm.array<0 x i8>
      {functions}
    }}
  }}
}}"""
_EXPORT = """hal.executable.export public @{launch.function} ordinal({ordinal}) layout(#layout)
      <{{workgroup_size = [{launch.threads} : index, 1 : index, 1 : index]}}>"""
_FUNCTION = """llvm.func @{launch.function}(%block: !llvm.ptr)
        attributes {{nvvm.kernel, nvvm.minctasm = 1 : i32}} {{ llvm.return }}"""
_BY_VALUE = "[{{llvm.byval = !llvm.array<{size} x i8>, llvm.align = 64 : i64, nvvm.grid_constant}}]"
_IN_VARIANT = "hal.executable(hal.executable.variant(builtin.module({})))"

_MEMORY = Memory(GLOBAL_SPACE, is_aligned=True)
_SWIZZLE_PERIOD = 1024


@dataclass(frozen=True)
class CudaBackend:
    chip: CudaChip
    config: HopperConfig

    def lower(self, program: TileProgram) -> Lowered:
        layout = Layout(program, self.config, self.chip)
        maps = tuple(
            x.description(program.split) for x in layout.maps.values() if isinstance(x, ArrayMap)
        )
        bodies: dict[Launch, Callable[[Hopper], None]] = {}
        if not maps:
            bodies[Launch("describe", "problems", WARP, WARP * TENSOR_MAP_BYTES)] = Hopper.describe
        bodies[Launch("multiply", "workers", THREADS, layout.shared_bytes)] = Hopper.multiply

        module, fields = self._shell(list(bodies)), list[Field]()
        functions, maps_bytes = find(module.operation, "llvm.func"), len(maps) * TENSOR_MAP_BYTES
        for function, build in zip(functions, bodies.values(), strict=True):
            body = function.regions[0].blocks[0]
            with ir.InsertionPoint.at_block_terminator(body):
                arguments = Arguments(Pointer(body.arguments[0]) + maps_bytes, fields, _MEMORY)
                shared = Pointer(llvm.mlir_addressof(types.pointer(SHARED_SPACE), "shared"))
                build(Hopper(Scope(program, arguments), self.config, layout, shared))
        for function in functions:
            by_value = _BY_VALUE.format(size=maps_bytes + 8 * len(fields))
            function.attributes["arg_attrs"] = ir.Attribute.parse(by_value)
        keep_nan_in_extremes(module)
        round_in_hardware(module)
        run_passes(module, _IN_VARIANT.format("canonicalize,cse"))

        workspace = Workspace(per_problem=len(layout.maps) * TENSOR_MAP_BYTES - maps_bytes)
        needs = self._preconditions(program, layout)
        return Lowered(module, Interface(tuple(bodies), tuple(fields), maps, needs, workspace))

    def binary(self, module: ir.Module) -> bytes:
        return self._compile(module, "binaries").ending(".ptx")

    def listing(self, module: ir.Module, stage: str) -> str:
        if stage == "asm":
            return self.binary(module).decode()
        return self._compile(module, "intermediates").ending(".optimized.ll").decode()

    def _shell(self, launches: list[Launch]) -> ir.Module:
        exports = (_EXPORT.format(launch=x, ordinal=i) for i, x in enumerate(launches))
        functions = (_FUNCTION.format(launch=x) for x in launches)
        return ir.Module.parse(
            _SHELL.format(
                chip=self.chip, exports="\n".join(exports), functions="\n".join(functions)
            )
        )

    def _preconditions(self, program: TileProgram, layout: Layout) -> tuple[Precondition, ...]:
        stored = [write.access for write in program.writes]
        needs = [
            Precondition(x.operand.name, TMA_ALIGNMENT, TMA_ALIGNMENT if x in stored else 1)
            for x in layout.maps
        ]
        for access in program.reads if self.config.paired_reads else ():
            if access.unit_axis == program.across:
                needs.append(
                    Precondition(access.operand.name, Sums.RUN * access.operand.dtype.size)
                )
        return tuple(needs)

    def _compile(self, module: ir.Module, dump: str) -> Outputs:
        conversion = "convert-scf-to-cf,iree-convert-to-nvvm,reconcile-unrealized-casts"
        run_passes(module, _IN_VARIANT.format(conversion))
        # The conversion declares dynamic shared memory anew, aligned to only 16 bytes.
        for shared in find(module.operation, "llvm.mlir.global"):
            shared.attributes["alignment"] = ir.IntegerAttr.get(types.integer(64), _SWIZZLE_PERIOD)
        flags = ["--compile-from=executable-targets", "--iree-hal-target-device=cuda"]
        return run_iree(module, flags, dump)
