"""Finds the largest magnitudes in a row's blocks, which are wider than any vector."""

from functools import cache, reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import loop, on_stack
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int
from gemmgen.model.dtypes import DType
from gemmgen.passes.tile_program import Amax, Elementwise, Expression, TileProgram
from gemmgen.targets.cpu.geometry import CACHE_LINE

_DTYPE = DType.FLOAT32


def amaxes_of(program: TileProgram) -> list[Amax]:
    """The program's amaxes, each after those that it depends on."""
    found: list[Amax] = []

    @cache
    def visit(each: Expression) -> None:
        if isinstance(each, Amax):
            visit(each.value)
            found.append(each)
        for x in each.inputs if isinstance(each, Elementwise) else ():
            visit(x)

    for result in program.results:
        visit(result.value)
    return found


class RowAmax:
    """Keeps the values of one row of a tile, and then in each column that of its block's amax."""

    def __init__(self, program: TileProgram, amax: Amax, lanes: int, columns: Int) -> None:
        self._amax, self._lanes, self._columns = amax, lanes, columns
        self._vector, self._size = types.lanes(lanes, types.element(_DTYPE)), _DTYPE.size
        room = program.tile[program.across] + amax.columns
        self._values, self._largest = (
            on_stack(self._vector.element_type, room, CACHE_LINE) for _ in range(2)
        )
        # A partial block is filled out with zeros.
        last = self._values + (columns & -amax.columns) * self._size
        last.store(vectors.zeros(amax.columns, self._vector.element_type))

    def keep(self, column: Int, values: ir.Value, inside: Int | None) -> None:
        if inside is not None:
            zeros = vectors.zeros(self._lanes, self._vector.element_type)
            values = arith.select(vectors.first_lanes(inside, self._lanes), values, zeros)
        (self._values + column * self._size).store(values)

    def find(self) -> None:
        """Find each block's amax. As integers, magnitudes keep their order, and NaN is above them
        all."""
        offsets = range(0, self._amax.columns * self._size, self._lanes * self._size)
        with loop(0, self._columns * self._size, self._amax.columns * self._size) as block:
            runs = (Number((self._values + block + x).load(self._vector)) for x in offsets)
            sizes = reduce(Number.at_least, (abs(x).bits() for x in runs))
            bits = vector.reduction(sizes.scalar, vector.CombiningKind.MAXSI, sizes.value)
            for x in offsets:
                (self._largest + block + x).store(vectors.splat(bits, self._lanes))

    def known(self, column: Int) -> dict[Expression, ir.Value]:
        buffers = {self._amax.value: self._values, self._amax: self._largest}
        return {x: (y + column * self._size).load(self._vector) for x, y in buffers.items()}
