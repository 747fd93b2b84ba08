"""Fills each stage's tables of scales, on the spare warps."""

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.control import Variable, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Expression
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.scale_tables import ScaleTable
from gemmgen.targets.cuda.threads import WARP, Warp
from gemmgen.targets.gpu.geometry import SECTOR
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import computed

_MOST_LOADS_IN_FLIGHT, _MOST_LANES_ALONG_K = 16, 8


class Stager:
    """One thread's part in a tile. A step may take less time than a load does, so a batch of steps
    is loaded at once. Lanes lie along k, where scales usually adjoin."""

    def __init__(self, tile: Scope, layout: HopperLayout, warp: Warp, thread: Int) -> None:
        self._tile, self._layout, self._warp, self._thread = tile, layout, warp, thread
        self._threads, tables = layout.helpers * WARP, layout.scale_tables
        room = _MOST_LOADS_IN_FLIGHT * self._threads // sum(x.entries * x.chunks for x in tables)
        room = min(room, _MOST_LANES_ALONG_K // max(x.chunks for x in tables))
        self._batch = 1 << max(room, 1).bit_length() - 1
        self._held = {x: Variable(vectors.zeros(len(self._tops(x)), x.scalar)) for x in tables}

    def load(self, first: Int, step: Int) -> None:
        """Load the batch that starts with a step, if one does. Steps count from the `first`."""
        with when((step % self._batch).equals(0)):
            # Through a shuffle, or LLVM would keep every entry's address in registers.
            thread = self._warp.fetch(self._thread, self._warp.lane())
            k = (first + step) * self._tile.program.tile["k"]
            for table, held in self._held.items():
                held.set(self._values(table, thread, k))
                if self._batch < _MOST_LANES_ALONG_K // 2:
                    self._prefetch(table, thread, k)

    def store(self, step: Int, stage: Pointer) -> None:
        for table, held in self._held.items():
            along, values = self._batch * table.chunks, held.get()
            entry, chunk = self._thread // along, self._thread % along
            is_due = (chunk // table.chunks).equals(step % self._batch)
            start = table.place(stage, entry, chunk % table.chunks)
            with when(is_due & (entry < table.entries)):
                for lane, top in enumerate(self._tops(table)):
                    place = start + top * (table.size // table.entries)
                    with when(entry < table.entries - top):
                        place.store(vectors.lane(values, lane), table.scalar_bytes)

    def _tops(self, table: ScaleTable) -> range:
        return range(0, table.entries, self._threads // (self._batch * table.chunks))

    def _values(self, table: ScaleTable, thread: Int, k: Int) -> ir.Value:
        along = self._batch * table.chunks
        depth = self._depth(k + thread % along * table.chunk)
        places = [self._place(table, thread // along + top) for top in self._tops(table)]
        given: dict[Expression, ir.Value] = {}
        for read in table.reads:
            start = (window := self._tile.window(read)).at(depth)
            given[read] = vectors.from_lanes(
                [window.load(start + window.offset(x)) for x in places]
            )
        values = computed(self._tile, table.value, len(places), given)
        values = vectors.reinterpret(values, table.scalar)
        if not (self._layout.config.scaled and table.reads):
            return values
        # Where an index picks nothing, the scale that is read instead may be NaN.
        each = (window.masked(x, vectors.lane(values, i)) for i, x in enumerate(places))
        return vectors.from_lanes(list(each))

    def _prefetch(self, table: ScaleTable, thread: Int, k: Int) -> None:
        """Ask L2 for each entry's next sector. Memory would take as long as the step does."""
        for read in table.reads:
            window, side = self._tile.window(read), read.operand.block_along("k")
            start = window.at(self._depth(k + SECTOR // read.dtype.size * side))
            for top in range(0, table.entries, self._threads):
                threads.prefetch(start + window.offset(self._place(table, thread + top)))

    def _place(self, table: ScaleTable, entry: Int) -> dict[str, Int]:
        """An entry's position. Past an edge, the last one repeats. With no sign, it is quicker to
        multiply."""
        tile, axis = self._tile, table.axis
        last = tile.extent(axis).to(32) * tile.program.width(axis) - 1
        return {axis: self._layout.in_tile(axis, entry * table.group).at_most(last).unsigned()}

    def _depth(self, k: Int) -> dict[str, Int]:
        """A position along k. Past the end, the last repeats. A place there may not fit in 31
        bits."""
        return {"k": k.unsigned().at_most(self._tile.stop("k") - 1)}
