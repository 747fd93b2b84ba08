"""What each worker thread of the cpu family does."""

from collections.abc import Iterator
from contextlib import contextmanager

from gemmgen.dialects import types
from gemmgen.dialects.control import either, on_stack, repeat_while, when
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.model.config import CpuConfig
from gemmgen.model.kernel import Workspace
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.atoms import Atom
from gemmgen.targets.cpu.claims import Claims, Solo
from gemmgen.targets.cpu.few_rows import FewRows
from gemmgen.targets.cpu.geometry import CACHE_LINE, FEW_ROWS, PLACES_FOR_A_WORKER, STACK_BUDGET
from gemmgen.targets.cpu.reducing import tile_partials
from gemmgen.targets.cpu.scratch import Scratch, atom_for
from gemmgen.targets.cpu.tile import TileEmitter
from gemmgen.targets.parts.joining import Team, join
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.tail import Share, fill_tails
from gemmgen.targets.parts.walkers import Walker, make_walker


def claim_tiles(scope: Scope, chip: CpuChip, config: CpuConfig, worker: Int) -> Workspace:
    atom = atom_for(scope.program, config)
    if config.sliced:
        return _claim_slices(scope, chip, worker, atom)
    if not (every := tile_partials(scope.program)):
        return claim_whole_tiles(scope, chip, worker, atom)
    multiplying, joining = either(scope.arguments.integer(fields.LAUNCH_NUMBER).equals(0))
    with joining:
        pieces = Share(worker, scope.arguments.integer(fields.WORKERS))
        join(scope, every, Team(Solo(), Int.of(0), 1, pieces, lambda value, _: [value]))
    with multiplying:
        return claim_whole_tiles(scope, chip, worker, atom)


def claim_whole_tiles(scope: Scope, chip: CpuChip, worker: Int, atom: Atom | None) -> Workspace:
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
