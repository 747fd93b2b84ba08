"""The epilogue's matrices, such as C, follow a tile's k steps through the ring of stages.

So TMA loads them while the tile is still being multiplied, and they take no further shared memory.
A stage holds several pieces. A piece has one slab of each matrix for each of a team's warpgroups.
"""

from collections import deque
from collections.abc import Callable, Iterator

from iree.compiler import ir

from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.ring import Cursor
from gemmgen.targets.cuda.hopper.tensor_maps import BoxMap, Shift
from gemmgen.targets.cuda.threads import WARPGROUP, WARPS_IN_GROUP, Warp, fence_async_proxy
from gemmgen.targets.parts.scope import Scope

# Reading ahead frees a stage sooner, for the other team's steps or the next tile's. What is read
# shares this many registers with the sums that are left.
_REGISTERS, _REGISTER_BYTES = 176, 4

Reader = Callable[[BoxMap, Pointer], ir.Value]
"""Reads a thread's elements of a slab, given where one matrix's boxes start."""


def _matrices(
    layout: HopperLayout, place: int, group: Int | int
) -> Iterator[tuple[BoxMap, Int | int]]:
    """A warpgroup's matrices in the piece that has this `place` in its stage, and their offsets."""
    offset = (place * layout.groups_in_team + group) * layout.piece_bytes
    for access in layout.loaded:
        yield layout.maps[access], offset
        offset += layout.slab_bytes(access)


def load_inputs(tile: Scope, layout: HopperLayout, step: Int, cursor: Cursor) -> None:
    """One thread fills a stage with the slabs of an input step that lie inside the output."""
    rows, columns = (tile.extent(x).to(32) for x in (layout.row_axis, layout.column_axis))
    in_a_block, slabs = layout.columns // layout.slab_width, []
    for place in range(layout.pieces_in_a_step):
        piece = step * layout.pieces_in_a_step + place
        left = piece % in_a_block * layout.slab_width
        for group in range(layout.groups_in_team):
            top = layout.top(piece // in_a_block, group) // layout.row_width
            slabs.append((place, group, top, left, (top < rows) & (left < columns)))
    copied = sum(x.select(Int.of(layout.piece_bytes, 32), 0) for *_, x in slabs)
    cursor.full().arrive_expecting(copied)
    for place, group, top, left, is_inside in slabs:
        with when(is_inside):
            for box_map, offset in _matrices(layout, place, group):
                for box in range(layout.slab_bytes(box_map.access) // box_map.box_bytes):
                    shift: Shift = {layout.row_axis: top + box * box_map.width}
                    shift[layout.column_axis] = left
                    buffer = cursor.slot() + (offset + box * box_map.box_bytes)
                    box_map.load(tile, shift, buffer, cursor.full(), 1, is_passing=False)


class InputSteps:
    """A consumer warp's way through one tile's input steps, of which it needs so many `blocks`."""

    def __init__(
        self,
        layout: HopperLayout,
        warp: Warp,
        cursor: Cursor,
        release: Callable[[Int], None],
        blocks: int,
    ) -> None:
        self._layout, self._warp, self._cursor, self._release = layout, warp, cursor, release
        self._group = (warp.number // WARPS_IN_GROUP - 1) % layout.groups_in_team
        self._pieces, self._read, self._steps = blocks * layout.columns // layout.slab_width, 0, 0
        self._ahead = deque[dict[Access, ir.Value]]()

    def next(self, read: Reader) -> dict[Access, ir.Value]:
        """The next slab's inputs. Every warp must ask for every slab, and under no branch."""
        layout = self._layout
        if not layout.loaded:
            return {}
        left = self._pieces - self._read + len(self._ahead)
        spare = _REGISTERS - left * layout.sums_in_a_block * layout.slab_width // layout.columns
        most = max(1, spare * _REGISTER_BYTES * WARPGROUP // layout.piece_bytes)
        while self._read < self._pieces and len(self._ahead) < most:
            place, self._read = self._read % layout.pieces_in_a_step, self._read + 1
            if place == 0:
                self._cursor.wait_until_ready()
            matrices = _matrices(layout, place, self._group)
            self._ahead.append({x.access: read(x, self._cursor.slot() + y) for x, y in matrices})
            if place + 1 == layout.pieces_in_a_step or self._read == self._pieces:
                self._end_step()
        return self._ahead.popleft()

    def finish(self) -> None:
        """Pass over the steps of row blocks that lie past the output."""
        while self._steps < self._layout.input_steps:
            self._cursor.wait_until_ready()
            self._end_step()

    def _end_step(self) -> None:
        # The loads must not be overtaken by TMA's next writes to the stage.
        fence_async_proxy()
        self._warp.sync()
        self._release(self._cursor.index())
        self._cursor.advance()
        self._steps += 1
