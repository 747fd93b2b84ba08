"""The atom for types that no matrix instruction keeps exact: each lane makes an outer product."""

from collections.abc import Mapping

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.gpu.hardware import Lane, Read, Registers
from gemmgen.targets.gpu.panel import Panel

_LANES_ACROSS = 8


class FmaAtom:
    """A lane takes one widest load of each factor, so both panels run along the output."""

    depth, turns = 1, (1, 1)

    def __init__(self, dtype: DType, warp_size: int) -> None:
        self._dtype = dtype
        self.run = WIDEST_ACCESS // dtype.size
        self.rows = warp_size // _LANES_ACROSS * self.run
        self.columns = _LANES_ACROSS * self.run

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        return Panel(axis, sizes, dtype, axis, WIDEST_ACCESS)

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        top, left = self._corner(lane)
        return [top + row for row in range(self.run)], left

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
        return Read({panel.axis: self._corner(lane)[not is_down]}, WIDEST_ACCESS)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        own = self.first_read(panel, is_down, lane).place
        if panel.swizzle:
            own[panel.axis] += first
        else:
            # With the two offsets added first, ptxas's registers conflict, at a cost of 4%.
            stage += panel.offset({panel.axis: first})
        step, parts = self.rows if is_down else self.columns, self._dtype.parts
        type_ = types.lanes(self.run * parts, types.element(self._dtype.real))
        places = (panel.place(stage, own, {panel.axis: i * step, "k": k}) for i in range(count))
        loaded = [place.load(type_, WIDEST_ACCESS) for place in places]
        return [[[part] for part in vectors.separate(x, parts)] for x in loaded]

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        places = range(self.run * self.run)
        rows = vectors.lanes_of(down[0], (place // self.run for place in places))
        columns = vectors.lanes_of(across[0], (place % self.run for place in places))
        return vector.fma(rows, columns, sums)

    def _corner(self, lane: Lane) -> tuple[Lane, Lane]:
        # In this order neighbouring lanes share each load, which halves its cycles.
        top = lane // (2 * _LANES_ACROSS) * 2 + lane % 2
        return top * self.run, lane // 2 % _LANES_ACROSS * self.run
