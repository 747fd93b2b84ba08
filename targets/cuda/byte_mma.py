"""The mma.sync atom for int8 and fp8: 16 rows by 32 deep. A word holds four elements along k."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.cuda.fp8 import NAMES
from gemmgen.targets.cuda.mma import HalfMma, load_atoms, load_matrices, matrix_row, multiply
from gemmgen.targets.cuda.prmt import EVEN_BYTES, ODD_BYTES, OTHER_WORD_FIRST, permuted
from gemmgen.targets.gpu.hardware import Atom, Lane, Read, Registers
from gemmgen.targets.gpu.panel import Panel


class ByteMma(Atom):
    """The atom for bytes. ldmatrix transposes only pairs, so of a factor whose rows run along the
    output a lane gets two adjacent positions: two rows down, or a column of two atoms across.

    fp8 that the chip cannot multiply becomes float16, which holds all of its values.
    """

    rows, columns, depth, run = 16, 8, 32, 2

    def __init__(self, program: TileProgram, multiplies_fp8: bool) -> None:
        factors = {x: program.factors(x)[0] for x in (program.down, program.across)}
        self._inner = {axis: x.unit_axis or "k" for axis, x in factors.items()}
        self._dtypes = [x.dtype for x in factors.values()]
        self._pairs_rows, pairs_columns = (x != "k" for x in self._inner.values())
        self.turns = 1, 2 if pairs_columns else 1
        is_native = self._dtypes[0] == DType.INT8 or (multiplies_fp8 and self._dtypes[0] in NAMES)
        self._halves = None if is_native else HalfMma(DType.FLOAT16)

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        return Panel(axis, sizes, dtype, self._inner[axis])

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        row = lane // 4
        return [2 * row, 2 * row + 1] if self._pairs_rows else [row, row + 8], lane % 4 * self.run

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
        """A lane's first read. Of a factor that runs along the output, two matrices bring each lane
        its four values of k, two from each. From k = 8 on they swap, so a matrix's rows differ in
        their low bits."""
        if panel.inner == "k":
            return matrix_row(panel, is_down, lane)
        row = lane % 8
        k = lane // 16 * 16 + row // 2 * 4 + (lane // 8 % 2 ^ row // 4) * 2 + row % 2
        return Read({"k": k}, WIDEST_ACCESS)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        load = load_atoms if panel.inner == "k" else self._load_transposed
        atoms = load(panel, stage, first, k, is_down, count, lane)
        return [[self._widened(x, panel.dtype, is_down) if self._halves else x] for x in atoms]

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        if self._halves:
            sums = self._halves.multiply(down[:4], across[:2], sums)
            return self._halves.multiply(down[4:], across[2:], sums)
        if self._dtypes[0] == DType.INT8:
            return multiply("m16n8k32.row.col.s8", down, across, sums)
        # The instruction keeps fewer bits than float32 has, so it only ever adds to zero.
        name = "m16n8k32.row.col.f32.{}.{}.f32".format(*map(NAMES.get, self._dtypes))
        return arith.addf(
            sums, multiply(name, down, across, vectors.zeros(4, sums.type.element_type))
        )

    def _load_transposed(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[Registers]:
        own = self.first_read(panel, is_down, lane).place | {panel.axis: first}
        each, atoms = 4 if is_down else 2, list[Registers]()
        for top in range(0, count * each * 4, 16):
            row = panel.place(stage, own, {panel.axis: top, "k": k})
            words = self._sorted(load_matrices(row, is_transposed=True), is_down, lane)
            atoms += [words[i : i + each] for i in range(0, len(words), each)]
        return atoms

    @staticmethod
    def _sorted(words: Sequence[ir.Value], is_down: bool, lane: Int) -> list[ir.Value]:
        """The bytes of four transposed matrices, with one position's in each word."""
        swap = lane % 4 // 2 * OTHER_WORD_FIRST

        def picked(first: int, choice: int) -> ir.Value:
            return permuted(Int(words[first]), Int(words[first + 1]), swap ^ choice).value

        if is_down:
            return [picked(first, choice) for first in (0, 2) for choice in (EVEN_BYTES, ODD_BYTES)]
        return [picked(first, choice) for choice in (EVEN_BYTES, ODD_BYTES) for first in (0, 2)]

    @staticmethod
    def _widened(words: Sequence[ir.Value], dtype: DType, is_down: bool) -> Registers:
        """fp8 words as float16 registers. Each word gives the 16 of k that one float16 instruction
        takes. Both factors take k in the same order, so it need not be the usual one."""
        bytes_ = vector.bitcast(
            types.lanes(4 * len(words), types.integer(8)), vectors.from_lanes(words)
        )
        halves = vectors.widen(bytes_, dtype, types.element(DType.FLOAT16))
        starts = (0, 4, 2, 6, 8, 12, 10, 14) if is_down else range(0, 4 * len(words), 2)
        return [vectors.lanes_of(halves, (x, x + 1)) for x in starts]
