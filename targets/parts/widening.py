"""Reads runs of a quantized factor, and clones the expression that widens it onto them."""

from collections.abc import Collection, Mapping
from functools import cache

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int
from gemmgen.model.dtypes import DType
from gemmgen.model.quantization import WHOLE
from gemmgen.passes.tile_program import (
    Access,
    Elementwise,
    Expression,
    Uniform,
    Widening,
    leaves_of,
)
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.expressions import evaluator
from gemmgen.targets.parts.picks import Blocks
from gemmgen.targets.parts.scope import Scope

Position = dict[str, Int]


def computed(
    scope: Scope, expression: Expression, lanes: int, given: Mapping[Expression, ir.Value]
) -> ir.Value:
    """A widening's expression, or a part of it, on the vectors that are `given` for its reads."""

    def known(each: Expression) -> ir.Value | None:
        if isinstance(each, Uniform):
            return vectors.splat(scope.scalar(each.value), lanes)
        return given.get(each)

    return evaluator(lanes, known)(expression)


def parts_on(widening: Widening, reads: Collection[Access]) -> list[Expression]:
    """The largest expressions in float32 that depend on these reads alone, or else the reads."""

    @cache
    def within(each: Expression) -> list[Expression]:
        own = {x for x in leaves_of(each) if isinstance(x, Access)}
        if own.isdisjoint(reads):
            return []
        if not isinstance(each, Elementwise):
            return [each]
        if own.issubset(reads) and each.scalar == types.element(DType.FLOAT32):
            return [each]
        return list(dict.fromkeys(x for y in each.inputs for x in within(y)))

    return within(widening.value)


def side_along(read: Access, axis: str) -> int:
    """How many positions along a loop share a stored element."""
    return read.operand.block_along(read.labels[read.axes.index(axis)])


def unpacked(bytes_: ir.Value) -> ir.Value:
    """The nibbles of a vector of bytes, each byte's low one first."""
    return vector.bitcast(types.lanes(2 * bytes_.type.shape[0], types.integer(4)), bytes_)


def starts_on_blocks(scope: Scope, access: Access, axis: str) -> bool:
    """Whether a tile's positions along an axis are its operand's, less a multiple of the tile."""
    label = access.labels[access.axes.index(axis)]
    is_a_half = access.pair is not None and label == "n"
    has_step = any(x.steps[access.axes.index(axis)] != 1 for x in access.slices)
    is_moved = axis in access.trimmed + access.picked or label == scope.program.packed_axis
    return not (is_moved or is_a_half or has_step)


class Widener:
    """One factor, from the corner of a tile's step.

    A run is `count` elements along an axis, from a `corner` inside the factor. Only the first so
    many are `inside`, if that is given, and the rest may be anything. One that `is_aligned` starts
    at a multiple of its length from the operand's start, if `starts_on_blocks` holds.
    """

    def __init__(self, step: Scope, access: Access) -> None:
        assert access.widening
        self._scope, self._widening = step, access.widening
        self._reads = access.widening.codes, *access.widening.blocked
        self.windows = {x: step.window(x) for x in self._reads}

    def run(
        self, corner: Position, axis: str, count: int, inside: Int | None, is_aligned: bool
    ) -> ir.Value:
        """A run of the factor, with zeros where an index picks nothing."""
        given = ((x, self.load(x, corner, axis, count, inside, is_aligned)) for x in self._reads)
        return self.widen(dict(given), corner, axis, inside)

    def load(
        self,
        read: Access,
        corner: Position,
        axis: str,
        count: int,
        inside: Int | None,
        is_aligned: bool,
    ) -> ir.Value:
        """A lane for each element of a run, of the codes or of something blocked."""
        window, side = self.windows[read], side_along(read, axis)
        is_aligned = is_aligned and starts_on_blocks(self._scope, read, axis)
        if read.unbroken_axis == axis and (side == 1 or (is_aligned and count % side == 0)):
            stored = None if inside is None else inside.divided_up(side)
            loaded = window.load(window.at(corner), count // side, stored)
            return loaded if side == 1 else unpacked(loaded)
        is_shared = is_aligned and read is not self._widening.codes
        repeats = count if side == WHOLE else min(side, count) if is_shared else 1
        each = [
            _element(window, x) for x in _places(corner, axis, range(0, count, repeats), inside)
        ]
        return vectors.from_lanes([x for x in each for _ in range(repeats)])

    def widen(
        self, given: Mapping[Expression, ir.Value], corner: Position, axis: str, inside: Int | None
    ) -> ir.Value:
        codes = self._widening.codes
        window, count = self.windows[codes], given[codes].type.shape[0]
        values = computed(self._scope, self._widening.value, count, given)
        if axis not in codes.picked:
            return window.masked(corner, values)
        holds = [window.holds(x) for x in _places(corner, axis, range(count), inside)]
        if holds[0] is None:
            return values
        mask = vectors.from_lanes([x.value for x in holds if x is not None])
        return arith.select(mask, values, vectors.zeros(count, values.type.element_type))


def _places(corner: Position, axis: str, steps: range, inside: Int | None) -> list[Position]:
    last = None if inside is None else (inside - 1).at_least(0)
    return [corner | {axis: corner[axis] + (x if last is None else last.at_most(x))} for x in steps]


def _element(window: View, position: Position) -> ir.Value:
    loaded = window.load(window.at(position))
    if window.dtype.bits >= 8:
        return loaded
    ((axis, picks),) = ((x, y) for x, y in window.picks.items() if isinstance(y.index, Blocks))
    return (Int(loaded) >> (picks.row(position[axis]) & 1).to(8) * 4).to(4).value
