"""Reduces a tile's results. One thread writes them all, in order, so it adds to its own slots."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import vectors
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.partials import Partials, partials_of
from gemmgen.targets.parts.scope import Scope


def tile_partials(program: TileProgram) -> list[Partials]:
    """Each reduction's Partials. A total keeps its columns apart until they are joined, so that it
    stays a vector."""
    every = partials_of(program, program.tile[program.down], program.tile[program.across])
    return [
        x if x.reduction.kept else Partials(program, x.reduction, {**x.grains, program.across: 1})
        for x in every
    ]


def reduce_run(tile: Scope, fragment: Fragment, results: Sequence[ir.Value]) -> None:
    """Add a run to its slots. `results` end with a vector for each reduction, along one of the
    tile's rows."""
    (row,), every = fragment.rows, tile_partials(tile.program)
    for partials, values in zip(every, results[len(results) - len(every) :], strict=True):
        slots, lanes, inside = partials.of(tile), fragment.run, fragment.inside
        place, is_first = slots.at(partials.slot(tile, row, fragment.left)), row.equals(0)
        if partials.reduction.kept == tile.program.down:
            values = partials.inside(tile, fragment, values) if fragment.last else values
            while (lanes := values.type.shape[0]) > 1:
                halves = range(lanes // 2), range(lanes // 2, lanes)
                values = partials.combined(*(vectors.lanes_of(values, x) for x in halves))
            inside, is_first = None, fragment.left.equals(0)
        before = slots.load(place, lanes, inside)
        total = arith.select(is_first.value, values, partials.combined(before, values))
        if inside is None:
            slots.store(place, total)
        else:
            slots.store_first(place, total, inside)
