"""The storer of a warp's share that is whole and aligned, where the epilogue is short.

It runs the epilogue on the sums' own registers, with no loop or mask. Beside the row storer, that
is under half the instructions, and for halves half the bytes through shared memory. A short k has
no time to hide those.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.hardware import Warp, late_lane
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.outputs import TileOutputs, by_output
from gemmgen.targets.parts.scope import Scope

_MOST_OPERATIONS = 32
_QUICK_FUNCTIONS = ("math.absf", "math.exp")
_LANES_IN_A_ROW = 4  # Of those that shared memory serves together.


def suits(program: TileProgram, layout: StagedLayout) -> bool:
    """Whether this storer serves the program. Only pipelined tiles have too few warps for one's
    storing to hide behind others' steps."""
    if not layout.config.pipelined or program.reductions or program.scales:
        return False
    output, *further = program.outputs()
    slab, row_bytes = layout.slab, layout.share[program.across] * output.dtype.size
    return (
        not further
        and output.unit_axis == program.across
        and not any(program.down in x.axes and program.across in x.axes for x in program.reads)
        and _is_short(program)
        and slab.rows * row_bytes >= layout.hardware.chip.warp_size * WIDEST_ACCESS
        and slab.rows * _pitch(program, layout) <= slab.size
    )


class ShareStorer:
    """One warp's share storer. `corner` finds a slab's place in the tile from its number."""

    def __init__(
        self,
        tile: Scope,
        layout: StagedLayout,
        warp: Warp,
        buffer: Pointer,
        corner: Callable[[int], tuple[Int, Int]],
    ) -> None:
        self._tile, self._layout, self._warp, self._buffer = tile, layout, warp, buffer
        self._program, self._corner, self._outputs = tile.program, corner, TileOutputs(tile)
        ((self._output, self._window),) = self._outputs.windows.items()
        self._size, self._pitch = self._output.dtype.size, _pitch(tile.program, layout)

    def is_possible(self, slabs: Sequence[Fragment]) -> Int:
        (top, left), (last_row, last_column) = self._corner(0), self._tile.last()
        height, width = (self._layout.share[x] for x in (self._program.down, self._program.across))
        is_whole = (top + (height - 1) <= last_row) & (left + (width - 1) <= last_column)
        return is_whole & self._outputs.takes_runs(max(slabs[0].run, WIDEST_ACCESS // self._size))

    def store(self, slabs: Sequence[Fragment]) -> None:
        lane = late_lane(self._warp)
        for number, slab in enumerate(slabs):
            top, left = self._corner(number)
            placed = replace(slab, rows=[top + x for x in slab.rows], left=left + slab.left)
            if slab.run * self._size == WIDEST_ACCESS and self._layout.atom.turns == (1, 1):
                # A row's lanes fill whole sectors as they are.
                self._outputs.write(placed)
                continue
            results = by_output(self._program, self._outputs.epilogue.apply(placed))
            self._fill(slab, results[self._output])
            self._warp.sync()
            self._drain(number, lane)
            self._warp.sync()

    def _fill(self, slab: Fragment, results: ir.Value) -> None:
        size, parts = self._size, self._output.dtype.parts
        for first, (row, column) in list(enumerate(slab.places()))[:: slab.run]:
            place = self._buffer + (row * self._pitch + slab.left * size) + column * size
            run = vectors.lanes_of(results, range(first * parts, (first + slab.run) * parts))
            place.store(run, min(slab.run * size, WIDEST_ACCESS))

    def _drain(self, number: int, lane: Int) -> None:
        down, across, height = self._program.down, self._program.across, self._layout.slab.rows
        width, run = self._layout.share[across], WIDEST_ACCESS // self._size
        along = min(width // run, self._warp.size)
        row, column, (top, left) = lane // along, lane % along * run, self._corner(0)
        own = self._buffer + (row * self._pitch + column * self._size)
        words = types.lanes(WIDEST_ACCESS // 4, types.integer(32))
        units = {
            (i, j): (own + (i * self._pitch + j * self._size)).load(words, WIDEST_ACCESS)
            for i in range(0, height, self._warp.size // along)
            for j in range(0, width, along * run)
        }
        start = self._window.moved({down: top + row, across: left + column})
        for (i, j), unit in units.items():
            position = {down: Int.of(number * height + i), across: Int.of(j)}
            holds = start.holds(position)
            with nullcontext() if holds is None else when(holds):
                start.at(position).store(unit, WIDEST_ACCESS)


def _pitch(program: TileProgram, layout: StagedLayout) -> int:
    """The pitch of a slab's results. With this padding, the rows that a warp writes at once lie in
    different banks."""
    size, (down, across) = program.result.stored.dtype.size, layout.atom.turns
    run = layout.atom.run * across * size
    padding = _LANES_IN_A_ROW * run // down if run <= WIDEST_ACCESS else 0
    return layout.share[program.across] * size + max(padding, WIDEST_ACCESS)


def _is_short(program: TileProgram) -> bool:
    """Whether the epilogue is worth compiling for each register."""
    operations = program.operations()
    functions = (x for x in operations if x.op.name.startswith("math."))
    return len(operations) <= _MOST_OPERATIONS and all(
        x.op.name in _QUICK_FUNCTIONS and str(x.scalar) == "f32" for x in functions
    )
