"""Takes sums through the epilogue: a row at a time from scratch, unless it is short."""

from collections.abc import Iterator, Sequence

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, either, loop, repeat_while, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.cpu.amaxes import RowAmax, amaxes_of
from gemmgen.targets.cpu.reducing import reduce_run
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope

_MOST_OPERATIONS = 12


def is_short(program: TileProgram) -> bool:
    """Whether the epilogue is worth compiling for each register. Where k is short, the way through
    scratch takes longer than the arithmetic."""
    operations = program.operations()
    moved = [x for x in (*program.reads, *program.outputs()) if program.across in x.axes]
    return (
        len(program.products) == 1
        and not (program.reductions or program.scales)
        and len(operations) <= _MOST_OPERATIONS
        and not any(x.op.name.startswith("math.") for x in operations)
        and all(x.unbroken_axis == program.across and x.dtype.size >= 4 for x in moved)
    )


def finish_row(
    outputs: TileOutputs,
    tile: Scope,
    corner: tuple[Int, Int],
    columns: Int,
    lanes: int,
    sums: Sequence[Pointer],
) -> None:
    """Write a row's results. Where an output is quantized, the row is all that the tile has, and
    a pass along it comes first for each amax."""
    (row, left), program, dtype = corner, tile.program, tile.program.sums_dtype
    amaxes: list[RowAmax] = []

    def fragments() -> Iterator[tuple[Int, Fragment]]:
        for column, inside in _runs(outputs, program, left, columns, lanes):
            type_ = types.lanes(lanes, types.element(dtype))
            loaded = [(x + column * dtype.size).load(type_) for x in sums]
            last = None if inside is None else (tile.last()[0], (left + column + inside - 1).to(32))
            known = {x: y for each in amaxes for x, y in each.known(column).items()}
            place = [row], left + column, [0], lanes
            yield column, Fragment(*place, loaded, last, inside, known=known)

    for amax in amaxes_of(program):
        own = RowAmax(program, amax, lanes, columns)
        for column, fragment in fragments():
            own.keep(column, outputs.epilogue.evaluator(fragment)(amax.value), fragment.inside)
        own.find()
        amaxes.append(own)
    for _, fragment in fragments():
        reduce_run(tile, fragment, outputs.write(fragment))


def _runs(
    outputs: TileOutputs, program: TileProgram, left: Int, columns: Int, lanes: int
) -> Iterator[tuple[Int, Int | None]]:
    """Enters the loops along a row, and gives each run's column and how much of it is inside.
    Masked stores are slow on some chips, so only an edge has one."""
    if program.has_broken_rows:
        done = IntVariable(0)
        with repeat_while(lambda: done.get() < columns):
            column = done.get()
            count = outputs.adjacent(left + column, (columns - column).at_most(lanes))
            for arm, inside in zip(either(count < lanes), (count, None), strict=True):
                with arm:
                    yield column, inside
            done.set(column + count)
        return
    whole = columns & -lanes
    with loop(0, whole, lanes) as column:
        yield column, None
    with when(whole < columns):
        yield whole, columns - whole
