"""The atom for types that no matrix instruction keeps exact: each lane makes an outer product."""

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.gpu.hardware import Panel, Registers

_LANES_ACROSS = 8


class FmaAtom:
    """A lane takes one widest load of each factor, so both panels run along the output."""

    depth = 1

    def __init__(self, dtype: DType, warp_size: int) -> None:
        self._dtype = dtype
        self.run = WIDEST_ACCESS // dtype.size
        self.rows = warp_size // _LANES_ACROSS * self.run
        self.columns = _LANES_ACROSS * self.run

    def layout(self, axis: str, unit_axis: str) -> tuple[str, int]:
        return axis, WIDEST_ACCESS

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        # In this order neighbouring lanes share each load, which halves its cycles.
        top = (lane // (2 * _LANES_ACROSS) * 2 + lane % 2) * self.run
        return [top + row for row in range(self.run)], lane // 2 % _LANES_ACROSS * self.run

    def load(
        self, panel: Panel, corner: Pointer, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        rows, left = self.places(lane)
        start = corner + panel.offset({panel.axis: rows[0] if is_down else left})
        step = panel.offset({panel.axis: self.rows if is_down else self.columns})
        parts = self._dtype.parts
        type_ = types.lanes(self.run * parts, types.element(self._dtype.real))
        loaded = [(start + number * step).load(type_, WIDEST_ACCESS) for number in range(count)]
        return [[[part] for part in vectors.separate(x, parts)] for x in loaded]

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        places = range(self.run * self.run)
        rows = vectors.lanes_of(down[0], (place // self.run for place in places))
        columns = vectors.lanes_of(across[0], (place % self.run for place in places))
        return vector.fma(rows, columns, sums)
