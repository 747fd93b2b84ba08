"""What each worker thread does, by family."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, either, loop, on_stack, repeat_while, when
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.model.config import TinyCpuConfig
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import Field, Workspace
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.blocking import CACHE_LINE, STACK_BUDGET
from gemmgen.targets.cpu.tile import Scratch, TileEmitter
from gemmgen.targets.cpu.tiny import AlongRows, AlongTheBatch
from gemmgen.targets.scope import Scope
from gemmgen.targets.tail import Share, fill_tails
from gemmgen.targets.walkers import Order, make_walker, with_uniform_sizes


class _Solo:
    """A crew of one."""

    size = 1

    def lane(self) -> Int:
        return Int.of(0, 32)

    def fetch(self, value: Int, lane: Int | int) -> Int:
        return value

    broadcast = fetch

    def variable(self, initial: Int | int, bits: int = 64) -> IntVariable:
        return IntVariable(initial, bits)

    def tally(self, condition: Int) -> Int:
        return condition.select(1, 0)


def claim_tiles(scope: Scope, chip: CpuChip, worker: Int) -> Workspace:
    scratch, arguments = Scratch(scope.program, chip), scope.arguments
    workspace = Workspace(per_worker=0 if scratch.size <= STACK_BUDGET else scratch.size)
    if workspace.per_worker:
        memory = arguments.pointer(fields.WORKSPACE) + worker * scratch.size
    else:
        memory = on_stack(types.integer(8), scratch.size, CACHE_LINE)
    walker = make_walker(scope, _Solo(), Order())
    with _each_claimed(scope, walker.seek) as number:
        TileEmitter(walker.tile(number), scratch, memory).emit()
    rows = Share(worker, arguments.integer(fields.WORKERS))
    fill_tails(scope, walker.covered(), rows, Share(Int.of(0), 1), run_bytes=0)
    return workspace


def take_a_slice(scope: Scope, chip: CpuChip, worker: Int) -> Workspace:
    """The first launch leaves each slice's sums in its worker's scratch. The second adds them."""
    scratch, arguments = Scratch(scope.program, chip), scope.arguments
    memory = arguments.pointer(fields.WORKSPACE) + worker * scratch.size
    slices, walker = arguments.integer(fields.SLICES), make_walker(scope, _Solo(), Order())
    with when(walker.seek(worker // slices)):
        emitter = TileEmitter(walker.tile(worker // slices), scratch, memory)
        first, second = either(arguments.integer(fields.LAUNCH_NUMBER).equals(0))
        with first:
            emitter.emit_slice(worker)
        with second, when((worker % slices).equals(0)):
            emitter.finish_slices()
    return Workspace(per_worker=scratch.size)


def claim_problems(scope: Scope, chip: CpuChip, config: TinyCpuConfig, worker: Int) -> Workspace:
    program, lanes = scope.program, config.lanes
    if any("k" in access.trimmed for axis in "mn" for access in program.factors(axis)):
        raise UnsupportedError(f"{config} cannot slice along k; pin another family with config=")
    if config.in_strips:
        walker = make_walker(scope, _Solo(), Order())
        with _each_claimed(scope, walker.seek) as number:
            AlongRows(walker.tile(number), chip).emit(is_strip=True)
        return Workspace()
    scope = with_uniform_sizes(scope).at(dict.fromkeys("mn", Int.of(0)))
    count = scope.stop("p")
    with _each_claimed(scope, lambda number: number < count // lanes) as number:
        problems = [scope.at({"p": number * lanes + i}) for i in range(lanes)]
        (
            AlongTheBatch(problems, chip, config) if lanes > 1 else AlongRows(problems[0], chip)
        ).emit()
    if lanes > 1:
        with when(worker.equals(0)), loop(count & -lanes, count) as number:
            AlongTheBatch([scope.at({"p": number})], chip, config).emit()
    return Workspace()


@contextmanager
def _each_claimed(scope: Scope, exists: Callable[[Int], Int]) -> Iterator[Int]:
    """Numbers from a counter that all workers share, taken a run at a time."""
    run = scope.arguments.integer(fields.TILES_PER_CLAIM)

    def claim() -> Int:
        counter = scope.arguments.slot(Field(fields.NEXT_TILE)).value
        add, relaxed = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
        return Int(llvm.atomicrmw(add, counter, run.value, relaxed))

    number, left = IntVariable(claim()), IntVariable(run)
    with repeat_while(lambda: exists(number.get())):
        yield number.get()
        number.set(number.get() + 1)
        left.set(left.get() - 1)
        with when(left.get().equals(0)):
            number.set(claim())
            left.set(run)
