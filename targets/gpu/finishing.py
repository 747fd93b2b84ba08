"""Where k is sliced, blocks leave their sums in the workspace, and this launch adds them."""

from collections.abc import Sequence
from functools import partial

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, Variable, repeat_while, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.kernel import Launch, Workspace
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.geometry import (
    FINISHING_RESIDENTS,
    FINISHING_THREADS,
    SLICES_IN_FLIGHT,
    UNEVEN_FINISHING_RESIDENTS,
    finished_run,
)
from gemmgen.targets.gpu.hardware import Entry, Hardware, Warp
from gemmgen.targets.gpu.reducing import fetched
from gemmgen.targets.gpu.row_storer import SumsBuffer
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slice_walkers import make_slice_walker
from gemmgen.targets.parts.slices import add_slices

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


def finishing(
    program: TileProgram, hardware: Hardware, order: Order, before: Workspace = _NOTHING
) -> Entry:
    residents = FINISHING_RESIDENTS if program.has_one_depth else UNEVEN_FINISHING_RESIDENTS
    early = hardware.chip.overlaps_launches
    launch = Launch("finish", fields.FINISHING_BLOCKS, FINISHING_THREADS, starts_early=early)
    return Entry(launch, partial(_finish, hardware, order, before), residents)


def _finish(
    hardware: Hardware, order: Order, before: Workspace, scope: Scope, shared: Pointer
) -> None:
    """Add the slices and apply the epilogue. A block takes a piece of a cut tile at a time.

    Finding the tile costs more than adding a few slices, so a thread takes a run of sums. Many
    slices would take it several trips to L2, so lanes share them.
    """
    buffer, warp = tile_sums(scope.program), hardware.warp()
    run = finished_run(buffer.rows, buffer.pitch, buffer.dtype.size)
    finishers = scope.arguments.integer(fields.FINISHERS).to(32)
    pieces = (finishers * (buffer.rows * buffer.pitch // run)).divided_up(FINISHING_THREADS)
    apart = Int.of(warp.size, 32) // finishers
    lane, turn = warp.lane(), warp.lane() // apart
    walker = make_slice_walker(scope, warp, order, hardware.afresh, to_finish=True)
    piece = warp.variable(hardware.block(), 32)
    with repeat_while(lambda: walker.seek(piece.get() // pieces)):
        number = piece.get() // pieces
        own_warp = (piece.get() - number * pieces) * (FINISHING_THREADS // warp.size) + warp.number
        element = (own_warp * apart + (lane & (apart - 1))) * run
        row, column = element // buffer.pitch, element % buffer.pitch
        tile, own = hardware.afresh(walker.tile(number)), walker.slice(number)
        last_row, last_column = last = tile.last()
        is_inside = (row <= last_row) & (column <= last_column) & (own.among > 0)
        zeros = vectors.zeros(run, types.element(buffer.dtype))
        totals = [Variable(zeros) for _ in range(buffer.products)]
        with when(is_inside & (turn < own.among)):
            first = sums_of(tile, own.place + turn, before) + buffer.offset(row, column)
            hardware.wait_for_last_launch()
            sums = add_slices(
                (own.among - turn).divided_up(finishers).to(32),
                lambda i: buffer.load([first + i.to(32) * (finishers * buffer.size)], run),
                max(SLICES_IN_FLIGHT // buffer.products, 2),
            )
            for total, each in zip(totals, sums, strict=True):
                total.set(each)
        _pool(warp, totals, apart)
        with when(is_inside & turn.equals(0)):
            sums = [x.get() for x in totals]
            TileOutputs(tile).write(Fragment([row], column, range(run), 1, sums, last))
        piece.set(piece.get() + tile.arguments.integer(fields.FINISHING_BLOCKS).to(32))
    # With no tile cut, this launch could otherwise end before the one that it follows.
    with when(hardware.block().equals(0)):
        hardware.wait_for_last_launch()


def _pool(warp: Warp, totals: Sequence[Variable], apart: Int) -> None:
    """Add up the totals of lanes that are so far `apart`."""
    distance = IntVariable(apart, 32)
    with repeat_while(lambda: distance.get() < warp.size):
        for total in totals:
            other = fetched(warp, total.get(), warp.lane() ^ distance.get())
            total.set((Number(total.get()) + Number(other)).value)
        distance.set(distance.get() * 2)
