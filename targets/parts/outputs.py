"""Takes runs of sums through the epilogue and into the outputs."""

from collections.abc import Sequence

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.values import Int, all_of
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.parts.epilogue import Epilogue, Fragment
from gemmgen.targets.parts.scope import Scope


def by_output(program: TileProgram, results: Sequence[ir.Value]) -> dict[Access, ir.Value]:
    """The epilogue's results as memory holds them."""
    values = dict(zip(program.writes, results, strict=False))
    return {
        access: vectors.interleave([values[write] for write in writes])
        for access, writes in program.outputs().items()
    }


class TileOutputs:
    """Writes a tile's results. A run is one vector in each operand that is contiguous across."""

    def __init__(self, tile: Scope) -> None:
        self._tile, self._program = tile, tile.program
        self.epilogue = Epilogue(tile, reads_runs=True)
        self.windows = {access: tile.window(access) for access in tile.program.outputs()}

    def takes_runs(self, run: int) -> Int:
        """Whether a run of this length would be aligned in every operand that takes it whole."""
        across, is_aligned = self._program.across, Int.of(1, 1)
        for access in (*self.windows, *self._program.reads):
            if access.unit_axis == across:
                size = min(run * access.dtype.size, WIDEST_ACCESS)
                window = self._tile.window(access)
                is_aligned &= window.is_aligned(across, size)
                if across in window.picks:
                    is_aligned &= (window.picks[across].index.adjacent(Int.of(0)) % run).equals(0)
        return is_aligned

    def adjacent(self, column: Int, most: Int) -> Int:
        """How many columns from this one on, at `most`, can be one vector in each operand."""
        across = self._program.across
        for access in (*self.windows, *self._program.reads):
            if access.unit_axis == across != access.unbroken_axis:
                most = most.at_most(self._tile.window(access).picks[across].adjacent(column))
        return most

    def write(self, fragment: Fragment, may_pass_the_end: bool = False) -> list[ir.Value]:
        """Write each row, and return the epilogue's results for the caller to reduce.

        With `last`, whole runs may lie past the last column. So may rows, if that is said.
        """
        every = self.epilogue.apply(fragment)
        down, across = self._program.down, self._program.across
        places = list(enumerate(fragment.places()))
        for access, results in by_output(self._program, every).items():
            output, parts = self.windows[access], access.dtype.parts
            width = fragment.run if access.unit_axis == across else 1
            for row in fragment.rows:
                start = output.moved({down: row, across: fragment.left})
                is_there = row <= fragment.last[0] if fragment.last and may_pass_the_end else None
                for lane, column in [(i, x) for i, (own, x) in places[::width] if own is row]:
                    values = vectors.lanes_of(results, range(lane * parts, (lane + width) * parts))
                    position = {down: Int.of(0), across: Int.of(column)}
                    place, holds = start.at(position), start.holds(position)
                    if fragment.inside is not None and width > 1:
                        inside = fragment.inside
                        inside = inside if holds is None else holds.select(inside, 0)
                        output.store_first(place, values, inside)
                    else:
                        fits = fragment.left + column <= fragment.last[1] if fragment.last else None
                        output.store(place, values, all_of(fits, holds, is_there))
        self.epilogue.write_scales(fragment, every)
        return every
