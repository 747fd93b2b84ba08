"""The mma.sync atoms.

In all of them lane l holds row l // 4 of a factor, and in an atom of 16 rows also the one 8
below it. The four lanes of a row divide its k, or its 8 columns of sums, among them.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.gpu.hardware import Atom, Lane, Read, Registers
from gemmgen.targets.gpu.panel import Panel


@dataclass
class _Mma(Atom):
    dtype: DType
    rows: int
    depth: int
    suffix: str
    columns: int = 8
    run: int = 2
    turns: tuple[int, int] = (1, 1)

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        return [lane // 4 + top for top in range(0, self.rows, 8)], lane % 4 * self.run

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        shape = f"m{self.rows}n{self.columns}k{self.depth}"
        return multiply(f"{shape}.row.col.{self.suffix}", down, across, sums)


class HalfMma(_Mma):
    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype, 16, 16, "bf16" if dtype == DType.BFLOAT16 else "f32.f32")

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        return Panel(axis, sizes, dtype, unit_axis or "k")

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
        return matrix_row(panel, is_down, lane)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        words = load_atoms(panel, stage, first, k, is_down, count, lane)
        return [[list(map(self._as_factor, x))] for x in words]

    def _as_factor(self, word: ir.Value) -> ir.Value:
        if self.dtype == DType.BFLOAT16:
            return word
        return vector.bitcast(types.lanes(2, types.element(self.dtype)), vectors.splat(word, 1))


class WideMma(_Mma):
    """The atom for float64. Each lane loads its own elements: every fourth along k."""

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        inner, padding = (axis, 32) if unit_axis == axis else ("k", 4 * dtype.size)
        return Panel(axis, sizes, dtype, inner, padding)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        corner = stage + panel.offset({panel.axis: first}) + panel.offset({"k": k})
        start = corner + panel.offset({panel.axis: lane // 4, "k": lane % 4})
        extent = self.rows if is_down else self.columns
        type_ = types.lanes(panel.dtype.parts, types.element(self.dtype.real))
        atoms: list[list[Registers]] = []
        for top in range(0, count * extent, extent):
            elements = [
                (start + panel.offset({panel.axis: top + row, "k": step})).load(
                    type_, panel.dtype.size
                )
                for step in range(0, self.depth, 4)
                for row in range(0, extent, 8)
            ]
            parts = range(panel.dtype.parts)
            atoms.append([[vectors.lane(x, i) for x in elements] for i in parts])
        return atoms


class Tf32Mma(WideMma):
    """The atom for TF32. Where real elements run along k, ldmatrix takes each for two halves."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype, 16, 8, "tf32")

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        if unit_axis == axis or dtype.parts > 1:
            return super().panel(axis, sizes, dtype, unit_axis)
        return Panel(axis, sizes, dtype, "k")

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
        return matrix_row(panel, is_down, lane)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        given = panel, stage, first, k, is_down, count, lane
        atoms = super().load(*given) if panel.padding_bytes else [[x] for x in load_atoms(*given)]
        return [[list(map(_rounded, part)) for part in atom] for atom in atoms]


def _rounded(element: ir.Value) -> ir.Value:
    """An element rounded to TF32. The instruction itself would truncate."""
    single = llvm.bitcast(types.element(DType.FLOAT32), element)
    return llvm.call_intrinsic(types.integer(32), "llvm.nvvm.f2tf32.rna", [single], [], [])


class StackedMma(WideMma):
    """The atom for complex128 where an instruction has 16 rows: the real parts of 8 rows are its
    upper half, and their imaginary parts its lower.

    An instruction wants each factor in adjacent registers. This way, and with a depth of only 4,
    that is how one load leaves them. Any other takes several moves for each instruction.
    """

    stacks_parts = True

    def __init__(self) -> None:
        super().__init__(DType.COMPLEX128, 8, 4, "f64")

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        return multiply("m16n8k4.row.col.f64", down, across, sums)


def multiply(name: str, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
    before = [vectors.lane(sums, i) for i in range(sums.type.shape[0])]
    scalar = str(sums.type.element_type)
    return vectors.from_lanes(_call(f"mma.{name}", [*down, *across, *before], scalar, len(before)))


def matrix_row(panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
    """A lane's row of the four blocks that make one atom down, or two across."""
    fast, slow = (panel.axis, "k") if is_down else ("k", panel.axis)
    sides = {panel.outer: 8, panel.inner: WIDEST_ACCESS // panel.dtype.size}
    position = {fast: lane // 8 % 2 * sides[fast], slow: lane // 16 * sides[slow]}
    position[panel.outer] += lane % 8
    return Read(position, WIDEST_ACCESS)


def load_atoms(
    panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
) -> list[Registers]:
    """The words of each of `count` atoms, by ldmatrix."""
    own, each = matrix_row(panel, is_down, lane).place, 4 if is_down else 2
    own[panel.axis] += first
    rows = (
        panel.place(stage, own, {panel.axis: x, "k": k}) for x in range(0, 4 * count * each, 16)
    )
    words = [word for row in rows for word in load_matrices(row, panel.inner != "k")]
    return [words[i : i + each] for i in range(0, len(words), each)]


def load_matrices(row: Pointer, is_transposed: bool) -> list[ir.Value]:
    """Load four blocks of 8 rows by 16 bytes. Each lane gives the address of one row."""
    name = "ldmatrix.sync.aligned.m8n8.x4" + ".trans" * is_transposed + ".b16"
    return _call(name, [row.value], "i32", 4)


def _call(name: str, operands: Registers, scalar: str, count: int) -> list[ir.Value]:
    results = ir.Type.parse(f"!llvm.struct<({', '.join([scalar] * count)})>")
    packed = llvm.call_intrinsic(results, f"llvm.nvvm.{name}", operands, [], [])
    return [llvm.extractvalue(ir.Type.parse(scalar), packed, [i]) for i in range(count)]
