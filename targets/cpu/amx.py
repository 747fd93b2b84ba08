"""The innermost loop with AMX: four tile registers of sums, and two of each factor."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, product

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, on_stack
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.cpu.atoms import TILE_SIDE
from gemmgen.targets.cpu.geometry import CACHE_LINE, Blocking
from gemmgen.targets.cpu.register_tile import Step
from gemmgen.targets.parts.epilogue import Fragment

_REGISTERS = 8
_DOWN, _ACROSS = 4, 6  # Each factor's first register. Those before hold the sums.
_ROW_BYTES = 64


@contextmanager
def configured_tiles() -> Iterator[None]:
    """Inside, AMX's registers are configured, all as large as they can be. Once released, they cost
    a context switch nothing."""
    palette = [1] + [0] * 15
    widths, heights = [_ROW_BYTES, 0] * _REGISTERS, [TILE_SIDE] * _REGISTERS
    layout = palette + widths + [0] * 16 + heights + [0] * 8
    memory = on_stack(types.integer(8), len(layout), CACHE_LINE)
    memory.store(vectors.from_lanes([Int.of(x, 8).value for x in layout]))
    instruction("llvm.x86.ldtilecfg", [], memory.value)
    yield
    instruction("llvm.x86.tilerelease", [])


class AmxTile:
    """A register tile in AMX's registers. Its sums go on from the earlier ones, since adding those
    afterwards would take them through memory once more."""

    def __init__(self, blocking: Blocking, width: int, scalar: ir.Type) -> None:
        self._blocking, self._columns = blocking, range(width)
        self._rows = range(blocking.rows // TILE_SIDE)

    def add_step(self, step: Step) -> None:
        rows, panel, depth, earlier, take_turn = step
        blocking, pitch = self._blocking, self._blocking.across_panels.step_bytes
        assert blocking.atom
        self._move_sums("llvm.x86.tileloadd64", earlier)
        with loop(0, depth.divided_up(blocking.turn_depth)) as turn:
            take_turn()
            downs = rows.starts[0] + turn * rows.step_bytes
            acrosses = panel + turn * TILE_SIDE * pitch
            # A load must wait for its register's last use, so L2's latency would show.
            ahead = iter(range(TILE_SIDE * pitch, 2 * TILE_SIDE * pitch, CACHE_LINE))
            for row, column in product(self._rows, self._columns):
                if not column:
                    start = downs + row * TILE_SIDE * _ROW_BYTES
                    _move("llvm.x86.tileloadd64", _DOWN + row, start, _ROW_BYTES)
                if not row:
                    # This hint says that they are not needed again soon, as the down factor is.
                    start = acrosses + column * _ROW_BYTES
                    _move("llvm.x86.tileloaddt164", _ACROSS + column, start, pitch)
                registers = row * blocking.vectors + column, _DOWN + row, _ACROSS + column
                instruction(blocking.atom.intrinsic, list(registers))
                for offset in islice(ahead, TILE_SIDE // len(self._rows)):
                    (acrosses + offset).prefetch(level=1)

    def save(self, saved: Pointer) -> None:
        self._move_sums("llvm.x86.tilestored64", saved)

    def fragments(self, top: Int, left: Int) -> list[Fragment]:
        raise AssertionError("a tile register can only be stored")

    def _move_sums(self, name: str, start: Pointer) -> None:
        pitch = self._blocking.vectors * _ROW_BYTES
        for row, column in product(self._rows, self._columns):
            place = start + (row * TILE_SIDE * pitch + column * _ROW_BYTES)
            _move(name, row * self._blocking.vectors + column, place, pitch)


def instruction(name: str, registers: list[int], *operands: ir.Value) -> None:
    llvm.call_intrinsic(None, name, [*(Int.of(x, 8).value for x in registers), *operands], [], [])


def _move(name: str, register: int, start: Pointer, pitch: int) -> None:
    instruction(name, [register], start.value, Int.of(pitch).value)
