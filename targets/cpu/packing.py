"""Copies one k step of a factor into the panels that register tiles read."""

from dataclasses import dataclass
from typing import Protocol

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.geometry import Panels

_ROWS_IN_A_BAND = 8


class Source(Protocol):
    """A Factor, or its words."""

    @property
    def axis(self) -> str: ...

    @property
    def unit_axis(self) -> str: ...

    def size(self, axis: str) -> Int: ...

    def uncut(self, axis: str) -> Int:
        """How much of that a run may read without being cut."""

    def spacing(self, axis: str) -> Int | int: ...

    def prefetch(self, position: Int, k: Int, offset: Int | int = 0) -> None: ...

    def run(
        self, axis: str, position: Int, k: Int, count: int, scalar: ir.Type, is_cut: bool = False
    ) -> ir.Value: ...


def pack(factor: Source, panels: Panels, lanes: int, buffer: Pointer) -> None:
    packer = _Packer(factor, panels, min(lanes, panels.pitch), buffer)
    if factor.unit_axis == "k":
        packer.transpose_squares()
    else:
        packer.copy_runs()


@dataclass(frozen=True)
class _Packer:
    factor: Source
    panels: Panels
    lanes: int
    buffer: Pointer

    def copy_runs(self) -> None:
        factor, panels, axis = self.factor, self.panels, self.factor.axis
        extent, overhang = factor.size(axis), panels.pitch - panels.width
        whole = Int.of(0)
        if factor.unit_axis:
            whole = (factor.uncut(axis) - overhang).at_least(0) // panels.width * panels.width
            # In bands of k, so that both the source and the panels are passed in long runs.
            with (
                loop(0, factor.size("k"), _ROWS_IN_A_BAND) as top,
                loop(0, whole, panels.width) as first,
                loop(top, (top + _ROWS_IN_A_BAND).at_most(factor.size("k"))) as k,
            ):
                factor.prefetch(first, k + _ROWS_IN_A_BAND)
                for lane in range(0, panels.pitch, self.lanes):
                    self._place(first, k, lane).store(self._run(axis, first + lane, k, False))
        with (
            loop(whole, extent, panels.width) as first,
            loop(0, (extent - first).at_most(panels.width), self.lanes) as start,
            loop(0, factor.size("k")) as k,
        ):
            self._place(first, k, start).store(self._run(axis, first + start, k, True))

    def transpose_squares(self) -> None:
        factor, panels, lanes = self.factor, self.panels, self.lanes
        extent, depth = factor.size(factor.axis), factor.size("k")
        whole = factor.uncut("k") & -lanes
        ahead = factor.spacing(factor.axis) * lanes
        assert panels.depth % lanes == 0
        with (
            loop(0, extent, panels.width) as first,
            loop(0, (extent - first).at_most(panels.width), lanes) as lane,
        ):
            positions = [first + lane + i for i in range(lanes)]
            for start, stop, is_cut in ((0, whole, False), (whole, depth, True)):
                with loop(start, stop, lanes) as k:
                    # The next square's rows are too many and too short for the hardware to foresee.
                    for position in positions[: 0 if is_cut else None]:
                        factor.prefetch(position, k, ahead)
                    rows = [self._run("k", position, k, is_cut) for position in positions]
                    for step, values in enumerate(vectors.transpose(rows)):
                        (self._place(first, k, lane) + step * panels.step_bytes).store(values)

    def _place(self, first: Int, k: Int, lane: Int | int) -> Pointer:
        panels = self.panels
        panel = self.buffer + first // panels.width * panels.panel_bytes
        return panel + k * panels.step_bytes + lane * panels.dtype.size

    def _run(self, axis: str, position: Int, k: Int, is_cut: bool) -> ir.Value:
        return self.factor.run(
            axis, position, k, self.lanes, types.element(self.panels.dtype), is_cut
        )
