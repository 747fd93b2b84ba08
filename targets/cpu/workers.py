"""What each worker thread does, by family."""

from collections.abc import Iterator
from contextlib import contextmanager

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, either, loop, on_stack, repeat_while, when
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.model.config import CpuConfig, SmallCpuConfig, TinyCpuConfig
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import Field, Workspace
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.atoms import Atom
from gemmgen.targets.cpu.claims import Claims
from gemmgen.targets.cpu.few_rows import FewRows
from gemmgen.targets.cpu.finishing import is_short
from gemmgen.targets.cpu.geometry import CACHE_LINE, FEW_ROWS, PLACES_FOR_A_WORKER, STACK_BUDGET
from gemmgen.targets.cpu.reducing import tile_partials
from gemmgen.targets.cpu.scratch import Scratch, atom_for
from gemmgen.targets.cpu.small.geometry import DEALT_RUNS, SHAPE
from gemmgen.targets.cpu.small.problems import multiply_problems
from gemmgen.targets.cpu.tile import TileEmitter
from gemmgen.targets.cpu.tiny.along_rows import AlongRows
from gemmgen.targets.cpu.tiny.along_the_batch import AlongTheBatch
from gemmgen.targets.parts.joining import Team, join
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.tail import Share, fill_tails
from gemmgen.targets.parts.walkers import Walker, make_walker, with_uniform_sizes


class Solo:
    """The crew of a CPU's walker: one thread."""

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


def claim_tiles(scope: Scope, chip: CpuChip, config: CpuConfig, worker: Int) -> Workspace:
    atom = atom_for(scope.program, config)
    if config.sliced:
        return _claim_slices(scope, chip, worker, atom)
    if not (every := tile_partials(scope.program)):
        return _claim_whole_tiles(scope, chip, worker, atom)
    multiplying, joining = either(scope.arguments.integer(fields.LAUNCH_NUMBER).equals(0))
    with joining:
        pieces = Share(worker, scope.arguments.integer(fields.WORKERS))
        join(scope, every, Team(Solo(), Int.of(0), 1, pieces, lambda value, _: [value]))
    with multiplying:
        return _claim_whole_tiles(scope, chip, worker, atom)


def _claim_whole_tiles(scope: Scope, chip: CpuChip, worker: Int, atom: Atom | None) -> Workspace:
    walker, workspace = make_walker(scope, Solo(), Order()), Workspace()
    if scope.program.tile[scope.program.down] <= FEW_ROWS:
        with Claims(scope, worker).each(walker.seek) as number:
            FewRows(walker.tile(number), chip).emit()
    else:
        workspace = _claim_packed_tiles(scope, Scratch(scope.program, chip, atom), worker, walker)
    rows = Share(worker, scope.arguments.integer(fields.WORKERS))
    fill_tails(scope, walker.covered(), rows, Share(Int.of(0), 1), run_bytes=0)
    return workspace


def _claim_packed_tiles(scope: Scope, scratch: Scratch, worker: Int, walker: Walker) -> Workspace:
    """Run packed tiles. Each claims the next in its last step, to prefetch its operands."""
    claims = Claims(scope, worker)
    workspace = Workspace(per_worker=0 if scratch.size <= STACK_BUDGET else scratch.size)
    if workspace.per_worker:
        memory = scope.arguments.pointer(fields.WORKSPACE) + worker * scratch.size
    else:
        memory = on_stack(types.integer(8), scratch.size, CACHE_LINE)

    @contextmanager
    def next_tile() -> Iterator[Scope]:
        claims.advance()
        with when(walker.seek(claims.number.get())):
            yield walker.tile(claims.number.get())

    with repeat_while(lambda: walker.seek(claims.number.get())):
        TileEmitter(walker.tile(claims.number.get()), scratch, memory).emit(next_tile)
    return workspace


def _claim_slices(scope: Scope, chip: CpuChip, worker: Int, atom: Atom | None) -> Workspace:
    """Run slices of k. The first launch leaves each one's sums in a scratch of its own, and the
    second adds them. A tile that is not cut takes its worker's scratch, and is finished at once."""
    scratch, arguments = Scratch(scope.program, chip, atom), scope.arguments
    is_even, workers = scope.program.has_one_depth, arguments.integer(fields.WORKERS)
    places = workers * (1 if is_even else PLACES_FOR_A_WORKER)
    walker, claims = make_slice_walker(scope, Solo(), Order(), places=places), Claims(scope, worker)
    is_first = arguments.integer(fields.LAUNCH_NUMBER).equals(0)
    with claims.each(walker.seek) as number:
        own = walker.slice(number)
        is_whole = own.among.equals(1) & int(not is_even)
        place = is_whole.select(places + worker, own.place)
        memory = arguments.pointer(fields.WORKSPACE) + place * scratch.size
        emitter = TileEmitter(walker.tile(number), scratch, memory)
        with when(is_first & (own.among > 0)):
            emitter.emit_slice(own)
        with when(own.number.equals(0) & is_first.equals(is_whole) & (own.among > 0)):
            emitter.finish_slices(own.among.to(64))
    with when(is_first):
        fill_tails(scope, walker.covered(), Share(worker, workers), Share(Int.of(0), 1), 0)
    return Workspace(per_worker=scratch.size * (1 if is_even else PLACES_FOR_A_WORKER + 1))


def claim_problems(scope: Scope, chip: CpuChip, config: TinyCpuConfig, worker: Int) -> Workspace:
    program, lanes = scope.program, config.lanes
    if any("k" in access.trimmed for axis in "mn" for access in program.factors(axis)):
        raise UnsupportedError(f"{config} cannot slice along k; pin another family with config=")
    if config.in_strips:
        walker = make_walker(scope, Solo(), Order())
        with Claims(scope, worker).each(walker.seek) as number:
            AlongRows(walker.tile(number), chip).emit(is_strip=True)
        return Workspace()
    scope = with_uniform_sizes(scope).at(dict.fromkeys("mn", Int.of(0)))
    count = scope.stop("p")
    with Claims(scope, worker).each_below(count // lanes) as number:
        problems = [scope.at({"p": number * lanes + i}) for i in range(lanes)]
        if lanes > 1:
            AlongTheBatch(problems, chip, config).emit()
        else:
            emitter = AlongRows(problems[0], chip)
            emitter.look_ahead(scope.at({"p": (number + 1).at_most(count - 1)}))
            emitter.emit()
    if lanes > 1:
        with when(worker.equals(0)), loop(count & -lanes, count) as number:
            AlongTheBatch([scope.at({"p": number})], chip, config).emit()
    return Workspace()


def claim_small_problems(
    scope: Scope, chip: CpuChip, config: SmallCpuConfig, worker: Int
) -> Workspace:
    program = scope.program
    factors = [x for axis in "mn" for x in program.factors(axis)]
    is_plain = all(x.is_plain and not x.widening for x in factors)
    if not (is_plain and is_short(program) and program.result.is_plain):
        return _claim_whole_tiles(scope, chip, worker, None)  # The IR has been edited.
    for name in SHAPE if not program.gather or program.gather.uniform else ():
        scope.arguments.slot(Field(name))
    claims = Claims(scope, worker, scope.arguments.integer(DEALT_RUNS))
    with claims.runs_below(scope.stop("p")) as (start, end):
        multiply_problems(scope, chip, start, end)
    return Workspace()
