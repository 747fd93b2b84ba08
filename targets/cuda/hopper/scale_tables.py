"""A step's scales and zero points in shared memory, as the consumers want them.

Their rows are too short and too unaligned for TMA. So the spare warps load them, and compute all of
a widening that does not depend on its codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import (
    Access,
    Elementwise,
    Expression,
    TileProgram,
    Uniform,
    leaves_of,
)
from gemmgen.targets.cuda.hopper import geometry

_STORED_BITS = 8, 16, 32


@dataclass(frozen=True, eq=False)
class ScaleTable:
    """The `value` for each `group` of positions along an axis, and each `chunk` of a step's k."""

    value: Expression
    axis: str
    entries: int
    group: int
    chunk: int
    chunks: int
    offset: int

    @property
    def reads(self) -> list[Access]:
        return [x for x in leaves_of(self.value) if isinstance(x, Access)]

    @property
    def scalar(self) -> ir.Type:
        """The type in which it holds the values."""
        own = _scalar_of(self.value)
        return types.integer(8) if own.width == 8 else own

    @property
    def scalar_bytes(self) -> int:
        return int(self.scalar.width) // 8

    @property
    def size(self) -> int:
        return self.entries * self.chunks * self.scalar_bytes

    def place(self, start: Pointer, entry: Int | int, chunk: Int | int) -> Pointer:
        return start + (entry * self.chunks + chunk) * self.scalar_bytes + self.offset

    def load(self, start: Pointer, entry: Int | int, chunk: Int | int, count: int) -> ir.Value:
        """An entry's values for so many chunks, from a multiple of that."""
        alignment = min(count * self.scalar_bytes, WIDEST_ACCESS)
        return self.place(start, entry, chunk).load(types.lanes(count, self.scalar), alignment)


def scale_tables(program: TileProgram, extents: dict[str, int], columns: str) -> list[ScaleTable]:
    """The tables of a block whose stage has these `extents`, with wgmma's `columns` along that
    axis."""
    values = {x.value: x.axis for product in program.products for x in product.scales}
    for axis in extents:
        for widening in (x.widening for x in program.factors(axis) if x.widening):
            values |= dict.fromkeys(_without(widening.codes, widening.value), axis)
    tables, offset, depth = [], 0, program.tile["k"]
    least = geometry.DEPTH_BYTES // program.products[0].factors[0].dtype.size
    for value, axis in values.items():
        reads = [x for x in leaves_of(value) if isinstance(x, Access)]
        chunk = min([depth, *(x.operand.block_along("k") or depth for x in reads)])
        if chunk < least or not all(x.is_plain for x in reads):
            raise UnsupportedError("wgmma needs whole scales, each for 32 bytes or more along k")
        groups = (
            geometry.scale_group(x.operand, extents[axis], program.packed_axis) for x in reads
        )
        group = min(groups, default=extents[axis]) if axis == columns else 1
        shape = extents[axis] // group, group, chunk, depth // chunk
        tables.append(ScaleTable(value, axis, *shape, offset))
        offset += -(-tables[-1].size // WIDEST_ACCESS) * WIDEST_ACCESS
    return tables


def _without(codes: Access, expression: Expression) -> Iterator[Expression]:
    """The largest parts of an expression that read something, but not the codes."""
    reads = [x for x in leaves_of(expression) if isinstance(x, Access)]
    if reads and codes not in reads and _is_storable(_scalar_of(expression)):
        yield expression
    elif isinstance(expression, Elementwise):
        for each in expression.inputs:
            yield from _without(codes, each)


def _is_storable(scalar: ir.Type) -> bool:
    return not isinstance(scalar, ir.IndexType) and scalar.width in _STORED_BITS


def _scalar_of(expression: Expression) -> ir.Type:
    if isinstance(expression, Access):
        return types.held(expression.dtype)
    assert isinstance(expression, Elementwise | Uniform)
    value = expression.value if isinstance(expression, Uniform) else expression.op.result
    return types.scalar_of(value.type)
