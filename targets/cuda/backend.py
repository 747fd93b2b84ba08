"""From the `vector` stage to PTX."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.values import Pointer
from gemmgen.model import fields
from gemmgen.model.config import GpuConfig, HopperConfig, StagedConfig, TinyConfig
from gemmgen.model.kernel import TENSOR_MAP_BYTES, Field, Interface
from gemmgen.passes.tile_program import TileProgram
from gemmgen.passes.traversal import find, run_passes
from gemmgen.passes.weave import weave
from gemmgen.targets.arguments import Arguments, Memory
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda.hardware import CudaHardware
from gemmgen.targets.cuda.hopper.kernel import hopper_entries
from gemmgen.targets.cuda.legalize import legalize
from gemmgen.targets.cuda.threads import GLOBAL_SPACE, SHARED_SPACE
from gemmgen.targets.gpu.hardware import Entries, Entry
from gemmgen.targets.gpu.repack import repack
from gemmgen.targets.gpu.staged.kernel import Staged
from gemmgen.targets.gpu.tiny.kernel import Tiny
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
        attributes {{nvvm.kernel, nvvm.minctasm = {residents} : i32}} {{ llvm.return }}"""
_BY_VALUE = "[{{llvm.byval = !llvm.array<{size} x i8>, llvm.align = 64 : i64, nvvm.grid_constant}}]"
_IN_VARIANT = "hal.executable(hal.executable.variant(builtin.module({})))"

_MEMORY = Memory(GLOBAL_SPACE, is_aligned=True)
_SWIZZLE_PERIOD = 1024


@dataclass(frozen=True)
class CudaBackend:
    chip: CudaChip
    config: GpuConfig

    def lower(self, program: TileProgram) -> Lowered:
        repacked = ""
        if not isinstance(self.config, TinyConfig):
            program, repacked = weave(program), self.config.repacked
        program, repacking = repack(program, repacked, CudaHardware(self.chip))
        family = self._family(program)
        entries, maps_bytes = repacking + family.entries, len(family.tensor_maps) * TENSOR_MAP_BYTES
        module, layout = self._shell(entries), list[Field]()
        functions = find(module.operation, "llvm.func")
        for function, entry in zip(functions, entries, strict=True):
            body = function.regions[0].blocks[0]
            with ir.InsertionPoint.at_block_terminator(body):
                arguments = Arguments(Pointer(body.arguments[0]) + maps_bytes, layout, _MEMORY)
                shared = Pointer(llvm.mlir_addressof(types.pointer(SHARED_SPACE), "shared"))
                entry.build(Scope(program, arguments), shared)
        for function in functions:
            by_value = _BY_VALUE.format(size=maps_bytes + 8 * len(layout))
            function.attributes["arg_attrs"] = ir.Attribute.parse(by_value)
        legalize(module, self.chip)
        run_passes(module, _IN_VARIANT.format("canonicalize,cse"))

        copies = tuple(map(fields.repacked, repacked))
        needs = tuple(x for x in family.preconditions if x.operand not in copies)
        launches = tuple(entry.launch for entry in entries)
        return Lowered(
            module,
            Interface(launches, tuple(layout), family.tensor_maps, needs, family.workspace, copies),
        )

    def binary(self, module: ir.Module) -> bytes:
        return self._compile(module, "binaries").ending(".ptx")

    def listing(self, module: ir.Module, stage: str) -> str:
        if stage == "asm":
            return self.binary(module).decode()
        return self._compile(module, "intermediates").ending(".optimized.ll").decode()

    def _family(self, program: TileProgram) -> Entries:
        match self.config:
            case HopperConfig():
                return hopper_entries(program, self.config, self.chip)
            case StagedConfig():
                return Staged(program, self.config, CudaHardware(self.chip)).entries()
            case TinyConfig():
                return Tiny(program, self.config, CudaHardware(self.chip)).entries()

    def _shell(self, entries: list[Entry]) -> ir.Module:
        exports = (_EXPORT.format(launch=x.launch, ordinal=i) for i, x in enumerate(entries))
        functions = (_FUNCTION.format(launch=x.launch, residents=x.residents) for x in entries)
        return ir.Module.parse(
            _SHELL.format(
                chip=self.chip, exports="\n".join(exports), functions="\n".join(functions)
            )
        )

    def _compile(self, module: ir.Module, dump: str) -> Outputs:
        conversion = "convert-scf-to-cf,iree-convert-to-nvvm,reconcile-unrealized-casts"
        run_passes(module, _IN_VARIANT.format(conversion))
        # The conversion declares dynamic shared memory anew, aligned to only 16 bytes.
        for shared in find(module.operation, "llvm.mlir.global"):
            shared.attributes["alignment"] = ir.IntegerAttr.get(types.integer(64), _SWIZZLE_PERIOD)
        flags = ["--compile-from=executable-targets", "--iree-hal-target-device=cuda"]
        return run_iree(module, flags, dump)
