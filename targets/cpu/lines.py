"""Reads a factor in place, along the lines in which its elements adjoin."""

from collections.abc import Callable
from typing import Protocol

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.factor import Factor

LINES_AHEAD = 8
"""How far ahead a line is prefetched."""

Line = Callable[[Int, bool], list[ir.Value]]
"""Gives the vectors of the piece that starts at a position. One that is cut ends in zeros."""


class Lines(Protocol):
    order: list[int]
    """Which of a piece's elements each lane of its vectors holds."""
    streams: int
    """The lines that are best read side by side."""

    def line(self, number: Int, stream: int) -> Line:
        """The line with this number. It serves until the stream's next."""


class PlainLines:
    """The Lines of any factor. A piece is one vector."""

    streams = 8

    def __init__(self, factor: Factor, lanes: int, scalar: ir.Type) -> None:
        self._factor, self._scalar, self.order = factor, scalar, list(range(lanes))

    def line(self, number: Int, stream: int) -> Line:
        factor, lanes = self._factor, len(self.order)
        axis = "k" if factor.unit_axis == "k" else factor.axis

        def piece(start: Int, is_cut: bool) -> list[ir.Value]:
            place = (number, start) if axis == "k" else (start, number)
            return [factor.run(axis, *place, lanes, self._scalar, is_cut)]

        return piece


def reorder(buffer: Pointer, count: Int, scalar: ir.Type, order: list[int]) -> None:
    """Permute each piece of a buffer's first `count` elements."""
    if order != sorted(order):
        size = scalar.width // 8
        with loop(0, count * size, len(order) * size) as offset:
            piece = (buffer + offset).load(types.lanes(len(order), scalar))
            (buffer + offset).store(vectors.lanes_of(piece, order))
