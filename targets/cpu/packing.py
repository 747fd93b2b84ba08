"""Copies one k step of a factor into the panels that register tiles read."""

from dataclasses import dataclass

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.arguments import View
from gemmgen.targets.cpu.blocking import Panels

_ROWS_AHEAD = 6


@dataclass(frozen=True)
class Factor:
    """One k step of a factor: `extent` along its output `axis`, and `depth` along k."""

    view: View
    axis: str
    unit_axis: str
    extent: Int
    depth: Int

    def at(self, position: Int, k: Int) -> Pointer:
        """Positions past the edge repeat the last one, whose sums are never written."""
        return self.view.at({self.axis: position.at_most(self.extent - 1), "k": k})


def pack(factor: Factor, panels: Panels, lanes: int, buffer: Pointer) -> None:
    """Whole vectors where the factor has a unit stride, and its edges element by element."""
    packer = _Packer(factor, panels, min(lanes, panels.pitch), buffer)
    if factor.unit_axis == factor.axis:
        overhang = panels.pitch - panels.width
        inside = (factor.extent - overhang).at_least(0) // panels.width * panels.width
        packer.copy_vectors(inside)
        packer.copy_elements(inside, Int.of(0))
    elif factor.unit_axis == "k":
        whole_squares = factor.depth // packer.lanes * packer.lanes
        packer.transpose_squares(whole_squares)
        packer.copy_elements(Int.of(0), whole_squares)
    else:
        packer.copy_elements(Int.of(0), Int.of(0))


@dataclass(frozen=True)
class _Packer:
    factor: Factor
    panels: Panels
    lanes: int
    buffer: Pointer

    def copy_vectors(self, stop: Int) -> None:
        factor, panels = self.factor, self.panels
        # k is the outer loop, so that the source is read in the order it is stored.
        with loop(0, factor.depth) as k, loop(0, stop, panels.width) as first:
            source = factor.view.at({factor.axis: first, "k": k})
            (source + factor.view.strides["k"] * _ROWS_AHEAD).prefetch()
            for lane in range(0, panels.pitch, self.lanes):
                values = factor.view.load(source + lane * factor.view.dtype.size, self.lanes)
                self._place(first, k, lane).store(self._widened(values))

    def transpose_squares(self, stop: Int) -> None:
        factor, panels = self.factor, self.panels
        with (
            loop(0, factor.extent, panels.width) as first,
            loop(0, panels.pitch, self.lanes) as lane,
            loop(0, stop, self.lanes) as k,
        ):
            sources = [factor.at(first + lane + i, k) for i in range(self.lanes)]
            # The next square's rows are too many and too short for the hardware to foresee.
            for source in sources:
                (source + factor.view.strides[factor.axis] * self.lanes).prefetch()
            rows = [self._widened(factor.view.load(source, self.lanes)) for source in sources]
            for step, values in enumerate(vectors.transpose(rows)):
                (self._place(first, k, lane) + step * panels.step_bytes).store(values)

    def copy_elements(self, start: Int, first_k: Int) -> None:
        factor, panels = self.factor, self.panels
        with (
            loop(start, factor.extent, panels.width) as first,
            loop(0, (factor.extent - first).at_most(panels.width), self.lanes) as lane,
            loop(first_k, factor.depth) as k,
        ):
            elements = [factor.view.load(factor.at(first + lane + i, k)) for i in range(self.lanes)]
            self._place(first, k, lane).store(self._widened(vectors.from_lanes(elements)))

    def _place(self, first: Int, k: Int, lane: Int | int) -> Pointer:
        panels = self.panels
        panel = self.buffer + first // panels.width * panels.panel_bytes
        return panel + k * panels.step_bytes + lane * panels.dtype.size

    def _widened(self, values: ir.Value) -> ir.Value:
        return vectors.widen(values, self.factor.view.dtype, types.element(self.panels.dtype))
