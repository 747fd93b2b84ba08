"""The atom for types that no matrix instruction keeps exact: each lane makes an outer product."""

from collections.abc import Mapping

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.gpu.hardware import Atom, Lane, Read, Registers
from gemmgen.targets.gpu.panel import Panel

_LANES_ACROSS = 8


class FmaAtom(Atom):
    """An atom in which a lane has one sum. It takes one widest load of each factor, which serves
    that many atoms in turn, so both panels run along the output."""

    depth, run, columns = 1, 1, _LANES_ACROSS

    def __init__(self, dtype: DType, warp_size: int) -> None:
        self._dtype, self._vector = dtype, WIDEST_ACCESS // dtype.size
        self.rows, self.turns = warp_size // _LANES_ACROSS, (self._vector, self._vector)

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        return Panel(axis, sizes, dtype, axis, WIDEST_ACCESS)

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        row, column = _place(lane)
        return [row], column

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
        place = {panel.axis: _place(lane)[not is_down] * self._vector}
        return Read(place, self._vector * panel.dtype.size)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        own, width = self.first_read(panel, is_down, lane)
        if panel.swizzle:
            own[panel.axis] += first
        else:
            stage += panel.offset({panel.axis: first})
        step, parts = self.rows if is_down else self.columns, panel.dtype.parts
        type_ = types.lanes(self._vector * parts, types.element(self._dtype.real))
        loaded = [
            panel.place(stage, own, {panel.axis: i * step, "k": k}).load(type_, width)
            for i in range(0, count, self._vector)
        ]
        return [
            [[vectors.lanes_of(x, [i * parts + part])] for part in range(parts)]
            for x in loaded
            for i in range(self._vector)
        ]

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        return vector.fma(down[0], across[0], sums)

    def finished(self, sums: ir.Value) -> ir.Value:
        """The sums plus zero. Sums that are stored as vectors need adjacent registers, half of
        which then share a bank with a factor. An addition, which no assembler may drop, lets it
        place them freely."""
        return arith.addf(sums, vectors.zeros(1, sums.type.element_type))


def _place(lane: Lane) -> tuple[Lane, Lane]:
    # In this order neighbouring lanes share each load, which halves its cycles.
    return lane // (2 * _LANES_ACROSS) * 2 + lane % 2, lane // 2 % _LANES_ACROSS
