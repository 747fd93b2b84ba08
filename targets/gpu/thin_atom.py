"""The atom for a few rows: each lane has a column, and takes its dot products with all rows."""

from collections.abc import Mapping

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.gpu.geometry import THIN_ROWS
from gemmgen.targets.gpu.hardware import Atom, Registers
from gemmgen.targets.gpu.panel import Panel


class ThinAtom(Atom):
    """The atom for a tile of `THIN_ROWS`. Memory is the limit, so the wide factor keeps its order
    and is copied at full width."""

    rows, run, sums_steps_apart = THIN_ROWS, 1, True

    def __init__(self, dtype: DType, warp_size: int, program: TileProgram) -> None:
        self._dtype, self._across = dtype, program.across
        # A gate's column and its up's must be in one lane.
        self.turns = 1, 2 if program.woven else 1
        self.columns, self.depth = warp_size, WIDEST_ACCESS // dtype.size

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        inner = axis if axis == unit_axis == self._across else "k"
        return Panel(axis, sizes, dtype, inner, WIDEST_ACCESS)

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        return [Int.of(row, 32) for row in range(self.rows)], lane

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        turns = self.turns[not is_down]
        start = stage + panel.offset({panel.axis: first if is_down else first + lane * turns})
        extent, parts = self.rows if is_down else self.columns, panel.dtype.parts
        run = self.depth if panel.inner == "k" else 1
        type_ = types.lanes(run * parts, types.element(self._dtype.real))

        def along_k(position: int) -> ir.Value:
            places = ({panel.axis: position, "k": k + i} for i in range(0, self.depth, run))
            size = run * panel.dtype.size
            return vectors.concatenate(
                [(start + panel.offset(x)).load(type_, size) for x in places]
            )

        def atom(corner: int) -> list[Registers]:
            rows = range(self.rows) if is_down else [0]
            loaded = vectors.concatenate([along_k(corner + row) for row in rows])
            # For each k, what goes with each of the sums.
            starts = [row * self.depth * is_down for row in range(self.rows)]
            return [
                [vectors.lanes_of(part, [x + i for x in starts]) for i in range(self.depth)]
                for part in vectors.separate(loaded, parts)
            ]

        return [atom(x // turns * turns * extent + x % turns) for x in range(count)]

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        for left, right in zip(down, across, strict=True):
            sums = vector.fma(left, right, sums)
        return sums
