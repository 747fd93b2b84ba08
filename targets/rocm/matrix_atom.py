"""The MFMA and WMMA atoms, all 16 by 16.

In each, lane l holds row l % 16 of both factors. Every 16 lanes are a group, and the groups divide
k among them. In the sums, lane l holds column l % 16, and the groups divide the rows: in runs, or
dealt out in turn. So the factor across goes first, and a lane's sums are a run across.
"""

from collections.abc import Mapping

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import FP8, FP8_FORMATS, DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.hardware import Atom, Lane, Read, Registers
from gemmgen.targets.gpu.panel import Panel
from gemmgen.targets.rocm.waves import intrinsic

_SIDE = 16
# In a read that transposes, a group's lanes take so many rows of 16, and each gets one column.
_TRANSPOSED = 4
_BY_FRACTION = {3: "fp8", 2: "bf8"}


class MatrixAtom(Atom):
    """An MFMA or WMMA atom. A lane takes a widest load's worth of k, which may feed several
    instructions. Both factors take k in the same order, so it need not be the instructions' own.

    Where a narrow factor's rows run along the output, a lane reads two positions at each k, and so
    two atoms take turns at them, or four in a wide share. A chip that transposes its reads needs no
    turns for halves. fp8 that the chip cannot multiply is held as bfloat16.
    """

    rows = columns = _SIDE

    def __init__(self, program: TileProgram, chip: RocmChip, columns: int) -> None:
        factors = [program.factors(axis)[0].stored for axis in (program.down, program.across)]
        given = max((x.dtype for x in factors), key=lambda x: x.parts)
        self._dtype = given if given.real in chip.instructions else DType.BFLOAT16
        self._is_converted = self._dtype != given
        self._instruction = chip.instructions[self._dtype.real]
        self._operand = ir.Type.parse(self._instruction.operand)
        formats = [_BY_FRACTION[FP8_FORMATS[x.dtype].fraction] for x in factors if x.dtype in FP8]
        self._name = self._instruction.name.format(*reversed(formats))

        self._groups = chip.warp_size // _SIDE
        self._sharing_k = 1 if chip.repeats_factors else self._groups
        self._in_an_operand = _bytes(self._operand) // self._dtype.real.size
        self._in_a_lane = max(self._in_an_operand, WIDEST_ACCESS // self._dtype.size)
        self.depth, self.run = self._sharing_k * self._in_a_lane, _SIDE // self._groups
        self._inner = {
            axis: x.unit_axis or "k"
            for axis, x in zip((program.down, program.across), factors, strict=True)
        }
        self._transposes = chip.transposes_reads and self._dtype.size == 2
        is_paired = self._dtype.size < 4 and not self._transposes
        down, across = (1 + (x != "k" and is_paired) for x in self._inner.values())
        if across > 1 and given.size == 2 and columns >= 4 * _SIDE:
            across = 4
        # A share that spans the blocks of a quantized output may have only one atom's rows.
        self.turns = 1 if program.output_block else down, across

    def panel(self, axis: str, sizes: Mapping[str, int], dtype: DType, unit_axis: str) -> Panel:
        return Panel(axis, sizes, self._dtype if self._is_converted else dtype, self._inner[axis])

    def places(self, lane: Int) -> tuple[list[Int], Int]:
        return [lane % _SIDE], lane // _SIDE * self.run

    def first_read(self, panel: Panel, is_down: bool, lane: Lane) -> Read[Lane]:
        row, turns = lane % _SIDE, self.turns[not is_down]
        if self._transposes and panel.inner != "k":
            k = lane // _SIDE * self._in_a_lane + row // _TRANSPOSED
            return Read({panel.axis: row % _TRANSPOSED * _TRANSPOSED, "k": k}, 2 * _TRANSPOSED)
        if self._instruction.deals_rows and not is_down:
            row = row % self._groups * self.run + row // self._groups
        place = {panel.axis: row * turns, "k": lane // _SIDE % self._sharing_k * self._in_a_lane}
        along_k = min(WIDEST_ACCESS, self._in_a_lane * panel.dtype.size)
        return Read(place, along_k if panel.inner == "k" else turns * panel.dtype.size)

    def load(
        self, panel: Panel, stage: Pointer, first: Int, k: int, is_down: bool, count: int, lane: Int
    ) -> list[list[Registers]]:
        (place, width), turns = self.first_read(panel, is_down, lane), self.turns[not is_down]
        place[panel.axis] += first
        parts, size = panel.dtype.parts, panel.dtype.size
        type_ = types.lanes(width // panel.dtype.real.size, types.integer(8 * size // parts))
        transposes = self._transposes and panel.inner != "k"
        each = width // size if panel.inner == "k" or transposes else 1
        steps = range(k, k + self._in_a_lane, each)
        atoms = []
        for start in range(0, count * _SIDE, turns * _SIDE):
            places = (panel.place(stage, place, {panel.axis: start, "k": x}) for x in steps)
            elements = vectors.concatenate(
                [
                    intrinsic("ds.read.tr16.b64", type_, x.value)
                    if transposes
                    else x.load(type_, width)
                    for x in places
                ]
            )
            for own in vectors.separate(elements, turns):
                atoms.append([self._operands(part) for part in vectors.separate(own, parts)])
        return atoms

    def multiply(self, down: Registers, across: Registers, sums: ir.Value) -> ir.Value:
        for second, first in zip(down, across, strict=True):
            operands = [first, second, sums]
            if self._name.startswith("mfma"):
                # No lane's factors are broadcast to others.
                operands += [Int.of(0, 32).value] * 3
            elif self._name.endswith("iu8"):
                is_signed, saturates = Int.of(1, 1).value, Int.of(0, 1).value
                operands = [is_signed, first, is_signed, second, sums, saturates]
            sums = intrinsic(self._name, sums.type, *operands)
        return sums

    def _operands(self, elements: ir.Value) -> Registers:
        scalar, each = types.scalar_of(self._operand), self._in_an_operand
        type_ = types.lanes(_bytes(self._operand) * 8 // scalar.width, scalar)
        operands = [
            vector.bitcast(type_, vectors.lanes_of(elements, range(start, start + each)))
            for start in range(0, self._in_a_lane, each)
        ]
        return operands if type_ == self._operand else [vectors.lane(x, 0) for x in operands]


def _bytes(type_: ir.Type) -> int:
    count = type_.shape[0] if isinstance(type_, ir.VectorType) else 1
    return int(count * types.scalar_of(type_).width // 8)
