"""Lowers a TileProgram to one function, which each worker thread runs until no tile is left."""

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, on_stack, repeat_while, when
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.model import fields
from gemmgen.model.kernel import Field, Interface, Launch, Workspace
from gemmgen.passes.legalize import keep_nan_in_extremes
from gemmgen.passes.tile_program import TileProgram
from gemmgen.passes.traversal import find, run_passes
from gemmgen.targets.arguments import Arguments, Memory
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.blocking import CACHE_LINE, STACK_BUDGET
from gemmgen.targets.cpu.tile import Scratch, TileEmitter
from gemmgen.targets.iree import Lowered
from gemmgen.targets.scope import Scope
from gemmgen.targets.tail import Share, fill_tails
from gemmgen.targets.walkers import make_walker

# The kernel takes the address of its argument block. IREE deletes a dispatch that has no
# result, so this one is tied to a token that it never touches.
_SHELL = """
stream.executable private @kernels {
  stream.executable.export public @gemm workgroups(%workers: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %workers, %one, %one : index, index, index
  }
  builtin.module {
    func.func @gemm(%token: !stream.binding, %block: i64) attributes {
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {
      %worker = stream.dispatch.workgroup.id[0] : index
      return
    }
  }
}
util.func public @run(%view: !hal.buffer_view, %block: i64, %workers: index) -> !hal.buffer_view {
  %token = hal.tensor.import %view : !hal.buffer_view -> tensor<1xi32>
  %done = flow.dispatch @kernels::@gemm[%workers](%token, %block) : (tensor<1xi32>, i64) -> %token
  %result = hal.tensor.export %done : tensor<1xi32> -> !hal.buffer_view
  util.return %result : !hal.buffer_view
}"""

# NumPy's arrays may start at any byte.
_MEMORY = Memory(address_space=0, is_aligned=False)
_X86_IEEE_MODE = 0x1F80


class _Solo:
    """A crew of one."""

    size = 1

    def lane(self) -> Int:
        return Int.of(0, 32)

    def fetch(self, value: Int, lane: Int | int) -> Int:
        return value

    def tally(self, condition: Int) -> Int:
        return condition.select(1, 0)


def lower(program: TileProgram, chip: CpuChip) -> Lowered:
    module = ir.Module.parse(_SHELL)
    (function,) = find(module.operation, "func.func")
    body = function.regions[0].blocks[0]
    scratch, layout = Scratch(program, chip), list[Field]()
    workspace = Workspace(per_worker=0 if scratch.size <= STACK_BUDGET else scratch.size)
    with ir.InsertionPoint.at_block_terminator(body), _keeping_subnormals(chip):
        worker = Int(_worker_id(function))
        arguments = Arguments(Pointer.at(Int(body.arguments[1])), layout, _MEMORY)
        if workspace.per_worker:
            memory = arguments.pointer(fields.WORKSPACE) + worker * scratch.size
        else:
            memory = on_stack(types.integer(8), scratch.size, CACHE_LINE)
        _work(Scope(program, arguments), worker, scratch, memory)
    keep_nan_in_extremes(module)
    run_passes(module, "cse")
    return Lowered(module, Interface((Launch("run"),), tuple(layout), workspace=workspace))


def _worker_id(function: ir.Operation) -> ir.Value:
    (op,) = find(function, "stream.dispatch.workgroup.id")
    return op.result


def _work(scope: Scope, worker: Int, scratch: Scratch, memory: Pointer) -> None:
    arguments = scope.arguments
    tiles_per_claim = arguments.integer(fields.TILES_PER_CLAIM)

    def claim() -> Int:
        counter = arguments.slot(Field(fields.NEXT_TILE)).value
        add, relaxed = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
        return Int(llvm.atomicrmw(add, counter, tiles_per_claim.value, relaxed))

    walker = make_walker(scope, _Solo(), band=1)
    number, left = IntVariable(claim()), IntVariable(tiles_per_claim)
    with repeat_while(lambda: walker.seek(number.get())):
        TileEmitter(walker.tile(number.get()), scratch, memory).emit()
        number.set(number.get() + 1)
        left.set(left.get() - 1)
        with when(left.get().equals(0)):
            number.set(claim())
            left.set(tiles_per_claim)
    rows = Share(worker, arguments.integer(fields.WORKERS))
    fill_tails(scope, walker.covered(), rows, Share(Int.of(0), 1), run=1)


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
