"""Where k is sliced, blocks leave their sums in the workspace, and this launch adds them."""

from functools import partial

from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.kernel import Launch
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.geometry import FINISHING_THREADS
from gemmgen.targets.gpu.hardware import Entry, Hardware
from gemmgen.targets.gpu.row_storer import SumsBuffer
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import add_slices
from gemmgen.targets.parts.walkers import make_walker

_LOADS_IN_FLIGHT = 16


def tile_sums(program: TileProgram) -> SumsBuffer:
    """The layout of the sums that one block leaves in the workspace."""
    sizes = program.tile[program.down], program.tile[program.across]
    return SumsBuffer(program.sums_dtype, program.sums_count, *sizes)


def sums_of(scope: Scope, block: Int) -> Pointer:
    return scope.arguments.pointer(fields.WORKSPACE) + block.to(64) * tile_sums(scope.program).size


def finishing(hardware: Hardware, order: Order) -> Entry:
    early = hardware.chip.overlaps_launches
    launch = Launch("finish", fields.FINISHING_BLOCKS, FINISHING_THREADS, starts_early=early)
    return Entry(launch, partial(_finish, hardware, order))


def _finish(hardware: Hardware, order: Order, scope: Scope, shared: Pointer) -> None:
    """Add the slices and apply the epilogue, with a thread for each element of each tile."""
    buffer = tile_sums(scope.program)
    blocks_each = buffer.rows * buffer.pitch // FINISHING_THREADS
    number, slices = hardware.block() // blocks_each, scope.arguments.integer(fields.SLICES)
    element = hardware.block() % blocks_each * FINISHING_THREADS + hardware.thread()
    row, column = element // buffer.pitch, element % buffer.pitch
    walker = make_walker(scope, hardware.warp(), order, afresh=hardware.afresh)
    with when(walker.seek(number)):
        tile = walker.tile(number)
        last_row, last_column = tile.last()
        with when((row <= last_row) & (column <= last_column)):
            first = sums_of(scope, number * slices) + buffer.offset(row, column)
            hardware.wait_for_last_launch()
            sums = add_slices(
                scope, lambda i: buffer.load([first + i * buffer.size], 1), _LOADS_IN_FLIGHT
            )
            TileOutputs(tile).write(Fragment([row], column, [0], 1, sums))
