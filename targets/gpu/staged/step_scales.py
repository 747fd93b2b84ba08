"""The scales that a step's sums are multiplied by, on their way through shared memory.

A thread follows the index and the blocks for one row or column. So the lanes that hold its sums
only read a float32.
"""

from collections.abc import Iterator
from contextlib import nullcontext

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.quantization import WHOLE
from gemmgen.passes.tile_program import Access, Expression, Scale
from gemmgen.targets.gpu.staged.layout import StagedLayout, side_of
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import computed, starts_on_blocks

_SINGLE = DType.FLOAT32


class StepScales:
    """A tile's scales, a step at a time. Steps take turns at two buffers. With a barrier in each
    step, no warp can be two behind."""

    def __init__(self, layout: StagedLayout, tile: Scope, shared: Pointer) -> None:
        self._layout, self._tile, self._shared = layout, tile.at({"k": Int.of(0)}), shared
        self._thread = layout.hardware.thread()
        self._windows = {x: self._tile.window(x) for y in layout.scales for x in y.blocked}
        for read in self._windows:
            _check_steps(tile, read)
        self._held = {
            (read, first): Variable(vectors.zeros(1, types.held(read.operand.dtype)))
            for scale, first, _ in self._units()
            for read in scale.blocked
        }

    def fetch(self, k: Int) -> None:
        """Start the loads for the step at `k`, which must lie inside the factors."""
        for scale, first, position in self._units():
            for read in scale.blocked:
                window = self._windows[read]
                self._held[read, first].set(window.load(window.at(position | {"k": k}), 1))

    def deposit(self, step: Int) -> None:
        """Write a step's scales to its buffer. An index that picks nothing gets 0, since what was
        loaded in its place may be NaN."""
        for scale, first, position in self._units():
            given: dict[Expression, ir.Value] = {
                x: self._held[x, first].get() for x in scale.blocked
            }
            value = computed(self._tile, scale.value, 1, given)
            for read in scale.blocked:
                value = self._windows[read].masked(position, value)
            own, count = self._thread + first, self._count(scale)
            with when(own < count) if count % self._layout.threads else nullcontext():
                self._place(scale, step, own).store(value, _SINGLE.size)

    def load(self, scale: Scale, step: Int, first: Int, count: int) -> ir.Value:
        """The scales of adjacent rows or columns, from a multiple of their count."""
        type_ = types.lanes(count, types.element(_SINGLE))
        return self._place(scale, step, first).load(type_, min(count * _SINGLE.size, WIDEST_ACCESS))

    def _place(self, scale: Scale, step: Int, position: Int) -> Pointer:
        layout = self._layout
        buffer = self._shared + layout.ring_bytes + step % 2 * layout.scales_bytes
        return buffer + layout.scales[scale] + position * _SINGLE.size

    def _count(self, scale: Scale) -> int:
        program = self._tile.program
        return program.tile[scale.axis] * program.width(scale.axis)

    def _units(self) -> Iterator[tuple[Scale, int, dict[str, Int]]]:
        """Each turn that the threads take at a scale, and the nearest place that the factor has."""
        for scale in self._layout.scales:
            last = self._tile.extent(scale.axis).to(32) * self._tile.program.width(scale.axis) - 1
            for first in range(0, self._count(scale), self._layout.threads):
                yield scale, first, {scale.axis: (self._thread + first).at_most(last)}


def _check_steps(tile: Scope, read: Access) -> None:
    side = side_of(read, "k")
    if side != WHOLE and (side % tile.program.tile["k"] or not starts_on_blocks(tile, read, "k")):
        raise UnsupportedError(
            f"the IR's steps along k may cross the blocks of {read.operand.name}, which this"
            " configuration takes out of the sum; pin one that is not scaled with config="
        )
