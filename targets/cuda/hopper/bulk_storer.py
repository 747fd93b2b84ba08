"""The storer of rows that start anywhere, which a tensor map cannot describe.

Results wait in shared memory at the alignment that they will have in the output, and leave in bulk
copies of whole sectors. L2 takes twice as long over a sector that reaches it in parts.
"""

from collections.abc import Sequence
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.cuda.hopper.geometry import ImageSize
from gemmgen.targets.cuda.hopper.tensor_maps import leaving_first
from gemmgen.targets.cuda.threads import WARP, Warp, fence_async_proxy
from gemmgen.targets.parts.epilogue import Epilogue, Fragment
from gemmgen.targets.parts.scope import Scope

_PIECE = WARP // 2
"""A copy is of aligned pieces of this many elements: sectors, if those have 16 bits."""


class BulkStorer:
    """One warp's bulk storer, whose buffer has an image of this `shape` for each output."""

    def __init__(self, tile: Scope, warp: Warp, buffer: Pointer, shape: ImageSize) -> None:
        self._tile, self._warp, self._buffer, self._shape = tile, warp, buffer, shape
        self._epilogue, self._last = Epilogue(tile, reads_runs=False), tile.last()

    def store(self, top: Int, left: int, fragments: Sequence[Fragment]) -> None:
        """Write the results of fragments that count from the corner at `top` and `left`."""
        with when((top <= self._last[0]) & (self._last[1] >= left)):
            images, start = [], self._buffer
            for write in self._tile.program.writes:
                images.append(_Image(self._tile, write.access, (top, left), self._shape, start))
                start += self._shape.bytes(write.access.dtype)
            nvvm.cp_async_bulk_wait_group(0, read=True)
            self._warp.sync()
            for fragment in fragments:
                rows, first = [top + x for x in fragment.rows], fragment.left + left
                placed = replace(fragment, rows=rows, left=first, last=self._last)
                for image, results in zip(images, self._epilogue.apply(placed), strict=True):
                    image.fill(fragment, results)
            fence_async_proxy()
            self._warp.sync()
            for image in images:
                image.send(self._warp)
            nvvm.cp_async_bulk_commit_group()


class _Image:
    """One output's rows in shared memory, with the output's own start and pitch modulo 16.

    It leaves in spans: one for each row, or one for all where they adjoin in the output.
    """

    def __init__(
        self,
        tile: Scope,
        access: Access,
        corner: tuple[Int, int],
        shape: ImageSize,
        buffer: Pointer,
    ) -> None:
        (top, left), (height, width), (last_row, last_column) = corner, shape, tile.last()
        self._output, down = tile.window(access), tile.program.down
        self._size, self._stride = access.dtype.size, Int.of(self._output.strides[down])
        self._corner = self._output.at({down: top, tile.program.across: Int.of(left)})
        self._start = buffer + self._corner.address(32) % WIDEST_ACCESS
        self._columns = (last_column + 1 - left).at_most(width)
        rows, row = (last_row + 1 - top).at_most(height), self._columns * self._size
        is_one_span = self._stride.equals(row)
        apart = self._stride.to(32) % WIDEST_ACCESS + shape.least_pitch(access.dtype)
        self._pitch = is_one_span.select(row, apart)
        self._spans = is_one_span.select(1, rows)
        self._length = is_one_span.select(rows * row, row)

    def fill(self, fragment: Fragment, results: ir.Value) -> None:
        room = self._columns - fragment.left
        for lane, (row, column) in enumerate(fragment.places()):
            own = self._start + (row * self._pitch + fragment.left * self._size)
            value = vectors.lanes_of(results, [lane])
            self._output.store(own + column * self._size, value, room > column)

    def send(self, warp: Warp) -> None:
        """Copy the spans out. Half of the warp takes what is left at the end of one, and half at
        the start of the next. Where those share a sector, one instruction then fills it."""
        piece, length, lane = _PIECE * self._size, self._length, warp.lane()
        before = (lane < _PIECE).select(Int.of(1, 32), 0)
        # The piece to take is the one that holds this byte, just outside the span.
        outside = (lane < _PIECE).select(length, -self._size)
        with loop(0, self._spans + 1) as span:
            source, destination = self._places(span)
            head = (0 - destination.address(32)) % piece
            whole = (length - head) & -piece
            with when((span < self._spans) & (whole > 0)), when(warp.is_leader()):
                nvvm.cp_async_bulk_global_shared_cta(
                    (destination + head).value,
                    (source + head).value,
                    i32(whole),
                    l2_cache_hint=leaving_first(),
                )
            source, destination = self._places(span - before)
            byte = (
                outside - (destination.address(32) + outside) % piece + lane % _PIECE * self._size
            )
            with when(byte.is_in_range(length) & (span - before).is_in_range(self._spans)):
                element = (source + byte).load(types.integer(8 * self._size), self._size)
                (destination + byte).store(element, self._size)

    def _places(self, span: Int) -> tuple[Pointer, Pointer]:
        return self._start + span * self._pitch, self._corner + self._stride * span
