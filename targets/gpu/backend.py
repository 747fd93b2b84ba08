"""What every vendor's backend does to get from the `vector` stage to an IREE executable."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.values import Pointer
from gemmgen.model import facts, fields
from gemmgen.model.config import Config
from gemmgen.model.kernel import TENSOR_MAP_BYTES, Field, Interface
from gemmgen.model.sorting import Sorting
from gemmgen.model.terms import divides, fact
from gemmgen.passes.scaled_sums import scale_sums
from gemmgen.passes.tile_program import TileProgram
from gemmgen.passes.traversal import find, run_passes
from gemmgen.passes.weave import weave
from gemmgen.targets.families import family_of, load
from gemmgen.targets.gpu.hardware import GLOBAL_SPACE, SHARED_SPACE, Entries, Entry, Hardware
from gemmgen.targets.gpu.reducing import joining
from gemmgen.targets.gpu.repack import repack
from gemmgen.targets.gpu.sorting import sorting_launches
from gemmgen.targets.iree import Lowered, Outputs, run_iree
from gemmgen.targets.parts.arguments import Arguments, Memory
from gemmgen.targets.parts.partials import with_partials
from gemmgen.targets.parts.scope import Scope

# IREE's flags know no sm_90a, but an executable may name its own target.
_SHELL = """
#layout = #hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>]>
hal.executable public @kernels {{
  hal.executable.variant public @chip target(<{backend}, {{
    iree_codegen.target_info = #iree_gpu.target<{architecture},
      wgp = <compute = fp32|fp16|int32, storage = b64|b32|b16|b8, subgroup = shuffle,
        subgroup_size_choices = [{chip.warp_size}], max_workgroup_sizes = [1024, 1024, 64],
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
      <{{workgroup_size = [{launch.threads} : index, 1 : index, 1 : index],
        subgroup_size = {chip.warp_size} : index}}>"""
_IN_VARIANT = "hal.executable(hal.executable.variant(builtin.module({})))"

_MEMORY = Memory(GLOBAL_SPACE, is_aligned=True)
# The period of TMA's widest swizzle.
_SHARED_ALIGNMENT = 1024


class GpuBackend(ABC):
    """A vendor's backend. `backend`, `architecture` and its pass `conversion` are IREE's names."""

    backend: str
    architecture: str
    conversion: str
    flags: Sequence[str]
    binary_suffix: str
    assembly_suffix: str

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware

    def lower(self, program: TileProgram, config: Config) -> Lowered:
        family = family_of(config)
        program = weave(program) if family.weaves_gates else program
        program = scale_sums(program) if config.scaled else program
        program, repacking = repack(program, config.repacked, self._hardware)
        own: Entries = load(family.lowering)(program, config, self._hardware)
        entries, maps_bytes = repacking + own.entries, len(own.tensor_maps) * TENSOR_MAP_BYTES
        entries += [joining(self._hardware, own.partials)] if own.partials else []
        module, layout = self._built(entries, partial(Scope, program), maps_bytes)
        copies = tuple(map(fields.repacked, config.repacked))
        needs = tuple(
            divides(multiple, fact(place(x.operand)))
            for x in dict.fromkeys(own.preconditions)
            for place, multiple in ((facts.start, x.start), (facts.end, x.end))
            if x.operand not in copies and multiple > 1
        )
        launches = tuple(entry.launch for entry in entries)
        made = Interface(launches, layout, own.tensor_maps, own.workspace, copies, needs)
        return Lowered(module, with_partials(made, own.partials))

    def lower_sorting(self, kind: Sorting) -> Lowered:
        launches = sorting_launches(kind, self._hardware)
        module, layout = self._built([Entry(*x) for x in launches.items()], lambda x: x, 0)
        return Lowered(module, Interface(tuple(launches), layout))

    def binary(self, module: ir.Module) -> bytes:
        return self._compile(module, "binaries").ending(self.binary_suffix)

    def listing(self, module: ir.Module, stage: str) -> str:
        if stage == "asm" and self.assembly_suffix == self.binary_suffix:
            return self.binary(module).decode()
        suffix = self.assembly_suffix if stage == "asm" else ".optimized.ll"
        return self._compile(module, "intermediates").ending(suffix).decode()

    @abstractmethod
    def _function(self, entry: Entry) -> str:
        """An empty kernel, whose one parameter is the argument block."""

    @abstractmethod
    def _by_value(self, block_type: str) -> str:
        """The attributes that pass the argument block to a kernel by value."""

    @abstractmethod
    def _legalize(self, module: ir.Module) -> None: ...

    def _built(
        self, entries: list[Entry], given: Callable[[Arguments], Any], maps_bytes: int
    ) -> tuple[ir.Module, tuple[Field, ...]]:
        """The module, and its argument block. Each entry is built from what is `given` for that."""
        module, layout = self._shell(entries), list[Field]()
        functions = find(module.operation, "llvm.func")
        for function, entry in zip(functions, entries, strict=True):
            body = function.regions[0].blocks[0]
            with ir.InsertionPoint.at_block_terminator(body):
                arguments = Arguments(Pointer(body.arguments[0]) + maps_bytes, layout, _MEMORY)
                shared = Pointer(llvm.mlir_addressof(types.pointer(SHARED_SPACE), "shared"))
                entry.build(given(arguments), shared)
        for function in functions:
            by_value = self._by_value(f"!llvm.array<{maps_bytes + 8 * len(layout)} x i8>")
            function.attributes["arg_attrs"] = ir.Attribute.parse(f"[{{{by_value}}}]")
        self._legalize(module)
        run_passes(module, _IN_VARIANT.format("canonicalize,cse"))
        return module, tuple(layout)

    def _shell(self, entries: list[Entry]) -> ir.Module:
        chip = self._hardware.chip
        exports = (
            _EXPORT.format(launch=x.launch, ordinal=i, chip=chip) for i, x in enumerate(entries)
        )
        return ir.Module.parse(
            _SHELL.format(
                backend=self.backend,
                architecture=self.architecture,
                chip=chip,
                exports="\n".join(exports),
                functions="\n".join(map(self._function, entries)),
            )
        )

    def _compile(self, module: ir.Module, dump: str) -> Outputs:
        conversion = f"convert-scf-to-cf,{self.conversion},reconcile-unrealized-casts"
        run_passes(module, _IN_VARIANT.format(conversion))
        # The conversion declares dynamic shared memory anew, aligned to only 16 bytes.
        for shared in find(module.operation, "llvm.mlir.global"):
            shared.attributes["alignment"] = ir.IntegerAttr.get(
                types.integer(64), _SHARED_ALIGNMENT
            )
        return run_iree(module, ["--compile-from=executable-targets", *self.flags], dump)
