"""Computes what depends only on scales and zero points, once for each block of a line."""

from collections.abc import Sequence

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, Variable, either, loop, on_stack, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.quantization import WHOLE
from gemmgen.passes.tile_program import Access, Expression, Widening
from gemmgen.targets.cpu.geometry import CACHE_LINE
from gemmgen.targets.cpu.lines import LINES_AHEAD, reorder
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import Position, computed, parts_on, side_along

_SHORTEST_USUAL_LINE = 1024
"""A vector has no more lanes than such a line has blocks, so that it can be loaded whole."""


class BlockValues:
    """A line's values for each block, kept for as long as the next lines share them. `order` is
    that of a piece."""

    def __init__(self, step: Scope, widening: Widening, axis: str, order: list[int]) -> None:
        self._step, self._axis, self._order = step, axis, order
        (self._other,) = set(widening.codes.axes) - {axis, "p"}
        self._windows = {x: step.window(x) for x in widening.blocked}
        side, longest = side_along(widening.blocked[0], axis), step.program.tile[axis]
        self._side = longest if side == WHOLE else side
        self._most_lanes = 1 if side == WHOLE else _SHORTEST_USUAL_LINE // side
        self._buffers = {
            x: on_stack(_scalar(x), longest // self._side + len(order), CACHE_LINE)
            for x in parts_on(widening, widening.blocked)
        }
        self._sources = {x: IntVariable(-1) for x in widening.blocked}

    def take(self, corner: Position, length: Int, lanes: int) -> None:
        """Compute the values of the line that starts at a corner, unless they are the last
        line's."""
        starts = {x: y.at(corner) for x, y in self._windows.items()}
        count, lanes = length.divided_up(self._side), min(lanes, self._most_lanes)
        is_new = Int.of(0, 1)
        for read, start in starts.items():
            is_new |= ~start.address().equals(self._sources[read].get())
            self._sources[read].set(start.address())
        with when(is_new):
            with loop(0, count, lanes) as first:
                # The last vector steps back, so that it ends where the line does.
                first = first.at_most(count - lanes).at_least(0)
                given: dict[Expression, ir.Value] = {
                    x: self._load(y, starts[x], first, lanes, count)
                    for x, y in self._windows.items()
                }
                for part in self._buffers:
                    self._at(part, first).store(computed(self._step, part, lanes, given))
            for part, buffer in self._buffers.items() if self._side == 1 else ():
                reorder(buffer, count, _scalar(part), self._order)

    def of_lanes(self, start: Int, lanes: Sequence[int]) -> dict[Expression, ir.Value]:
        """The values for some lanes of the piece at `start`, counted through its vectors."""
        blocks = [x if self._side == 1 else self._order[x] // self._side for x in lanes]
        first, found = min(blocks), {}
        for part in self._buffers:
            type_ = types.lanes(max(blocks) - first + 1, _scalar(part))
            loaded = self._at(part, start // self._side + first).load(type_)
            found[part] = vectors.lanes_of(loaded, [x - first for x in blocks])
        return found

    def _at(self, part: Expression, block: Int) -> Pointer:
        return self._buffers[part] + block * int(_scalar(part).width // 8)

    def _load(self, window: View, start: Pointer, first: Int, lanes: int, count: Int) -> ir.Value:
        """A vector of scales or zero points. Only at run time is it known whether they adjoin."""
        stride = Int.of(window.spacing(self._axis))
        (start + first * stride + window.spacing(self._other) * LINES_AHEAD).prefetch(level=1)
        loaded = Variable(vectors.zeros(lanes, types.held(window.dtype)))
        adjoining, apart = either(stride.equals(window.dtype.size) & (count >= lanes))
        with adjoining:
            loaded.set(window.load(start + first * stride, lanes))
        with apart:
            places = (start + (first + x).at_most(count - 1) * stride for x in range(lanes))
            loaded.set(vectors.from_lanes([window.load(x) for x in places]))
        return loaded.get()


def _scalar(part: Expression) -> ir.Type:
    return types.held(part.dtype if isinstance(part, Access) else DType.FLOAT32)
