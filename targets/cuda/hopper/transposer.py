"""The transposer warps: turn a factor that TMA has left with a row for each k.

wgmma reads TF32 and bytes from shared memory only in rows that run along k. TF32 along its rows can
come from registers instead, but any other must be turned where it lies.
"""

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cuda.hopper.boxes import store_halves
from gemmgen.targets.cuda.hopper.geometry import (
    ROW_BYTES,
    UNIT_BYTES,
    UNITS_IN_A_ROW,
    WORDS_IN_A_UNIT,
)
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.producer import FIRST_PRODUCER_WARP
from gemmgen.targets.cuda.hopper.ring import Cursor
from gemmgen.targets.cuda.hopper.tile_queue import Receiver
from gemmgen.targets.cuda.hopper.wgmma import SQUARE, SQUARE_BYTES
from gemmgen.targets.cuda.mma import load_matrices
from gemmgen.targets.cuda.prmt import EVEN_BYTES, OTHER_PARITY, OTHER_WORD_FIRST, permuted
from gemmgen.targets.cuda.threads import Warp, fence_async_proxy
from gemmgen.targets.parts.scope import Scope

_BLOCK = 32


class Transposer:
    """A transposer warp. It takes every other square of TF32, and half of each one of bytes."""

    def __init__(self, scope: Scope, layout: HopperLayout, shared: Pointer, warp: Warp) -> None:
        self._layout, self._warp, self._cursor = layout, warp, Cursor(layout.ring(shared))
        self._shared = shared
        self._number = warp.number - (FIRST_PRODUCER_WARP + layout.producers)
        self._queue = Receiver(layout.queue(shared), warp, scope, layout.config, 0, 1)

    def run(self) -> None:
        layout = self._layout
        with self._queue.each_ticket() as ticket:
            tile = ticket.tile
            with loop(0, ticket.steps + layout.input_steps) as step:
                stage = self._cursor.index() * layout.stage_bytes
                self._cursor.wait_until_full()
                for part in layout.transposed:
                    extent = tile.extent(part.axis).to(32) * tile.program.width(part.axis)
                    extent = (step < ticket.steps).select(extent, 0)
                    if part.access.dtype.size == 1:
                        with loop(0, extent, ROW_BYTES) as first:
                            self._turn_bytes(stage + (part.offset + first * ROW_BYTES))
                        continue
                    squares = extent.divided_up(SQUARE)
                    with loop(self._number, squares, layout.transposers) as number:
                        self._turn(stage + (part.offset + number * SQUARE_BYTES))
                fence_async_proxy()
                self._warp.sync()
                with when(self._warp.is_leader()):
                    self._cursor.ready().arrive()
                self._cursor.advance()

    def _turn(self, square: Int) -> None:
        """Transpose a square of TF32. Each lane moves two blocks of 4 x 4. The eight lanes that
        shared memory serves together take blocks that share no row or column, so neither loads nor
        stores meet in a bank."""
        lane, words = self._warp.lane(), types.lanes(WORDS_IN_A_UNIT, types.integer(32))
        across = lane % UNITS_IN_A_ROW
        downs = [across ^ (lane // UNITS_IN_A_ROW * 2 + i) for i in range(2)]
        blocks = [[x.load(words, UNIT_BYTES) for x in self._rows(square, y, across)] for y in downs]
        self._warp.sync()
        for down, block in zip(downs, blocks, strict=True):
            places = self._rows(square, across, down)
            for place, unit in zip(places, vectors.transpose(block), strict=True):
                place.store(unit, UNIT_BYTES)

    def _rows(self, square: Int, down: Int, across: Int) -> list[Pointer]:
        """The swizzled rows of a block of 4 x 4. With the square's offset inside the swizzle, LLVM
        cannot keep each row's place in a register all through the loops."""
        top, rows = down * WORDS_IN_A_UNIT, range(WORDS_IN_A_UNIT)
        first = square + top * ROW_BYTES + (across ^ top % UNITS_IN_A_ROW) * UNIT_BYTES
        return [self._shared + (first ^ i * UNIT_BYTES) + i * ROW_BYTES for i in rows]

    def _turn_bytes(self, square: Int) -> None:
        """Transpose a square of bytes. Blocks of 32 x 32 change places in pairs. Those whose row
        and column differ in the same bits make two pairs, and each warp takes half of the
        differences."""
        blocks, lane = range(0, ROW_BYTES, _BLOCK), self._warp.lane()
        row, matrix = lane % 8, lane // 8
        # Of each eight rows that are moved together, the last four swap with their neighbours'. So
        # all eight lie in different banks.
        k = matrix // 2 * 16 + row // 2 * 4 + (matrix % 2 ^ row // 4) * 2 + row % 2
        position = row * 2 + (matrix % 2 ^ row // 4)
        source = square + k * ROW_BYTES + k % UNITS_IN_A_ROW * UNIT_BYTES
        unit = matrix // 2 ^ position % UNITS_IN_A_ROW
        destination = square + position * ROW_BYTES + unit * UNIT_BYTES
        # ldmatrix transposes pairs, so two words hold four k of two adjacent positions.
        choices = (lane % 4 // 2 * OTHER_WORD_FIRST) ^ (lane // 16 * OTHER_PARITY) ^ EVEN_BYTES
        step = self._layout.transposers * _BLOCK
        with loop(self._number * _BLOCK, ROW_BYTES, step) as difference:
            corners = [(top, (difference ^ top) + x) for top in blocks for x in (0, UNIT_BYTES)]
            places = (self._shared + (source ^ left) + top * ROW_BYTES for top, left in corners)
            loaded = [list(map(Int, load_matrices(x, is_transposed=True))) for x in places]
            self._warp.sync()
            for (top, left), words in zip(corners, loaded, strict=True):
                turned = [
                    permuted(words[i], words[i + 1], choices ^ parity).value
                    for i in (0, 2)
                    for parity in (0, OTHER_PARITY)
                ]
                place = self._shared + (destination ^ top) + left * ROW_BYTES
                store_halves([place], vectors.from_lanes(turned), is_transposed=False)
