"""The innermost loop with an atom that works in vector registers."""

from itertools import product

from iree.compiler import ir
from iree.compiler.dialects import llvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.atoms import Atom
from gemmgen.targets.cpu.geometry import Blocking, Panels
from gemmgen.targets.cpu.register_tile import Registers, RegisterTile, Rows, Step


class DotTile(RegisterTile):
    """A register tile in whose outer products a word takes an element's place."""

    def __init__(self, blocking: Blocking, width: int, scalar: ir.Type) -> None:
        super().__init__(blocking, width, scalar)
        assert blocking.atom
        self._atom, self._scalar = blocking.atom, types.element(blocking.down_panels.dtype)
        self._vector = types.lanes(blocking.lanes, self._scalar)

    def add_step(self, step: Step) -> None:
        super().add_step(step._replace(depth=step.depth.divided_up(self._atom.group)))

    def _start(self, rows: Rows, row: int) -> ir.Value:
        if not self._atom.is_offset:
            return vectors.zeros(self._blocking.lanes, self._sums_scalar)
        place = rows.starts[row] + _spare_line(self._blocking.down_panels)
        return vectors.splat(place.load(self._sums_scalar), self._blocking.lanes)

    def _multiply_add(self, down: ir.Value, across: ir.Value, sums: ir.Value) -> ir.Value:
        return _apply(self._atom, sums, across, down)


class SquareTile(DotTile):
    """A register tile of "square" atoms. Within a step, the register of row r and vector v holds a
    square: the rows from r - r % 2, and the columns from 4 v + r % 2 * 2."""

    def _add_outer_products(
        self, registers: Registers, rows: Rows, panel: Pointer, k: Int, count: int
    ) -> None:
        blocking, pair = self._blocking, types.lanes(2, self._scalar)
        for own in (k + x for x in range(count)):
            downs = [(x + own * rows.step_bytes).load(pair) for x in rows.starts[::2]]
            line = panel + own * blocking.across_panels.step_bytes
            for column, half in product(range(self._width), range(2)):
                across = (line + (2 * column + half) * blocking.chip.vector_bytes).load(pair)
                for number, down in enumerate(downs):
                    sums = registers[2 * number + half, column]
                    sums.set(_apply(self._atom, sums.get(), down, across))

    def _row_of(self, registers: Registers, row: int, column: int) -> ir.Value:
        left, right = (registers[row - row % 2 + x, column].get() for x in range(2))
        return vector.shuffle(left, right, [x + row % 2 * 2 for x in (0, 1, 4, 5)])


def note_offsets(blocking: Blocking, buffer: Pointer, rows: Int, words: Int) -> None:
    """Leaves after each panel of the down factor what undoes the 128 in the across factor."""
    panels, word = blocking.down_panels, types.integer(32)
    assert blocking.atom
    offsets = vectors.splat(Int.of(-128, 8).value, panels.step_bytes)
    with loop(0, rows.divided_up(panels.width)) as number:
        panel = buffer + number * panels.panel_bytes
        sums = Variable(zeros := vectors.zeros(panels.pitch, word))
        with loop(0, words) as k:
            line = (panel + k * panels.step_bytes).load(zeros.type)
            # Each from zero, since an addition has a fifth of the instruction's latency.
            own = _apply(blocking.atom, zeros, offsets, line)
            sums.set((Number(sums.get()) - Number(own)).value)
        (panel + _spare_line(panels)).store(sums.get())


def _spare_line(panels: Panels) -> int:
    return panels.depth * panels.step_bytes


def _apply(atom: Atom, sums: ir.Value, *factors: ir.Value) -> ir.Value:
    bits = sums.type.shape[0] * 32
    elements = types.lanes(bits // atom.dtype.bits, types.element(atom.dtype))
    operands = [sums, *(vector.bitcast(elements, x) for x in factors)]
    return llvm.call_intrinsic(sums.type, atom.intrinsic.format(bits=bits), operands, [], [])
