"""Where k is sliced, blocks leave their sums in the workspace, and this launch adds them."""

from functools import partial

from gemmgen.dialects.control import repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.kernel import Launch, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.geometry import FINISHING_RESIDENTS, FINISHING_THREADS, finished_together
from gemmgen.targets.gpu.hardware import Entry, Hardware
from gemmgen.targets.gpu.row_storer import SumsBuffer
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.slices import add_slices

_LOADS_IN_FLIGHT, _BYTES_IN_FLIGHT = 16, 128
_NOTHING = Workspace()


def tile_sums(program: TileProgram) -> SumsBuffer:
    """The layout of the sums that one block leaves in the workspace."""
    sizes = program.tile[program.down], program.tile[program.across]
    return SumsBuffer(program.sums_dtype, program.sums_count, *sizes)


def sums_of(scope: Scope, place: Int, before: Workspace = _NOTHING) -> Pointer:
    """Where a slice's sums lie, after what the family keeps `before` them in the workspace."""
    start = scope.arguments.pointer(fields.WORKSPACE) + before.fixed
    if before.per_problem:
        start += scope.arguments.integer(fields.COUNT) * before.per_problem
    return start + place.to(64) * tile_sums(scope.program).size


def finishing(hardware: Hardware, order: Order, before: Workspace = _NOTHING) -> Entry:
    early = hardware.chip.overlaps_launches
    launch = Launch("finish", fields.FINISHING_BLOCKS, FINISHING_THREADS, starts_early=early)
    return Entry(launch, partial(_finish, hardware, order, before), FINISHING_RESIDENTS)


def _finish(
    hardware: Hardware, order: Order, before: Workspace, scope: Scope, shared: Pointer
) -> None:
    """Add the slices and apply the epilogue, with a thread for a few elements of a column."""
    buffer, warp = tile_sums(scope.program), hardware.warp()
    height = finished_together(buffer.rows, buffer.pitch)
    each = buffer.products * buffer.dtype.size
    runs_each = -(-buffer.rows // height * buffer.pitch // FINISHING_THREADS)
    walker = make_slice_walker(scope, warp, order, hardware.afresh, to_finish=True)
    run = warp.variable(hardware.block(), 32)
    with repeat_while(lambda: walker.seek(run.get() // runs_each)):
        number = run.get() // runs_each
        element = run.get() % runs_each * FINISHING_THREADS + hardware.thread()
        row, column = element // buffer.pitch * height, element % buffer.pitch
        tile, own = hardware.afresh(walker.tile(number)), walker.slice(number)
        last_row, last_column = last = tile.last()
        with when((row <= last_row) & (column <= last_column) & (own.among > 0)):
            first = sums_of(tile, own.place, before) + buffer.offset(row, column)
            rows, offsets = zip(
                *((row + i, buffer.offset(i, 0)) for i in range(height)), strict=True
            )
            hardware.wait_for_last_launch()
            sums = add_slices(
                own.among.to(32),
                lambda i: buffer.load([first + i * buffer.size + x for x in offsets], 1),
                min(_LOADS_IN_FLIGHT, max(_BYTES_IN_FLIGHT // (height * each), 2)),
            )
            TileOutputs(tile).write(
                Fragment(rows, column, [0], 1, sums, last), may_pass_the_end=True
            )
        run.set(run.get() + tile.arguments.integer(fields.FINISHING_BLOCKS).to(32))
    # With no tile cut, this launch could otherwise end before the one that it follows.
    with when(hardware.block().equals(0)):
        hardware.wait_for_last_launch()
