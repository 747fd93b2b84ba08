"""One-dimensional vectors, and conversions between types."""

from collections.abc import Iterable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types
from gemmgen.dialects.values import Int, i32
from gemmgen.model.dtypes import DType


def splat(scalar: ir.Value, count: int) -> ir.Value:
    return vector.broadcast(types.lanes(count, scalar.type), scalar)


def from_lanes(scalars: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(types.lanes(len(scalars), scalars[0].type), scalars)


def lane(source: ir.Value, position: int) -> ir.Value:
    return vector.extract(source, [], [position])


def lanes_of(source: ir.Value, positions: Iterable[int]) -> ir.Value:
    return vector.shuffle(source, source, list(positions))


def concatenate(pieces: Sequence[ir.Value]) -> ir.Value:
    if len(pieces) == 1:
        return pieces[0]
    halves = concatenate(pieces[: len(pieces) // 2]), concatenate(pieces[len(pieces) // 2 :])
    return vector.shuffle(*halves, list(range(sum(x.type.shape[0] for x in halves))))


def interleave(parts: Sequence[ir.Value]) -> ir.Value:
    """A lane of each part in turn, as memory holds complex elements. A lone part is kept."""
    if len(parts) == 1:
        return parts[0]
    count, numbers = parts[0].type.shape[0], range(len(parts))
    return lanes_of(concatenate(parts), [i + x * count for i in range(count) for x in numbers])


def separate(elements: ir.Value, parts: int) -> list[ir.Value]:
    """Undo `interleave`."""
    if parts == 1:
        return [elements]
    count = elements.type.shape[0]
    return [lanes_of(elements, range(part, count, parts)) for part in range(parts)]


def zeros(count: int, scalar: ir.Type) -> ir.Value:
    return splat(arith.constant(scalar, 0.0 if isinstance(scalar, ir.FloatType) else 0), count)


def first_lanes(inside: Int, count: int) -> ir.Value:
    """A mask of `count` lanes, of which the first `inside` are set."""
    numbers, stop = from_lanes([i32(x) for x in range(count)]), i32(inside.at_most(count))
    return arith.cmpi(arith.CmpIPredicate.slt, numbers, splat(stop, count))


def convert(value: ir.Value, scalar: ir.Type) -> ir.Value:
    """Widen or round a scalar, or each lane of a vector. Integers have a sign, but for one bit."""
    current = types.scalar_of(value.type)
    if current == scalar:
        return value
    if isinstance(current, ir.IndexType):
        build = arith.index_cast
    elif isinstance(current, ir.FloatType):
        if isinstance(scalar, ir.FloatType) and scalar.width == current.width:
            return convert(convert(value, types.element(DType.FLOAT32)), scalar)
        resize = arith.extf if scalar.width > current.width else arith.truncf
        build = resize if isinstance(scalar, ir.FloatType) else arith.fptosi
    elif isinstance(scalar, ir.FloatType):
        build = arith.uitofp if current.width == 1 else arith.sitofp
    else:
        extend = arith.extui if current.width == 1 else arith.extsi
        build = extend if scalar.width > current.width else arith.trunci
    return build(types.shaped_like(value.type, scalar), value)


def reinterpret(value: ir.Value, scalar: ir.Type) -> ir.Value:
    if types.scalar_of(value.type) == scalar:
        return value
    return arith.bitcast(types.shaped_like(value.type, scalar), value)


def widen(held: ir.Value, dtype: DType, scalar: ir.Type) -> ir.Value:
    """Convert what was loaded from an operand of this type."""
    return convert(reinterpret(held, types.element(dtype.real)), scalar)


def multiply_add(x: ir.Value, y: ir.Value, sums: ir.Value) -> ir.Value:
    if isinstance(sums.type.element_type, ir.FloatType):
        return vector.fma(x, y, sums)
    return arith.addi(arith.muli(x, y), sums)


def transpose(rows: Sequence[ir.Value]) -> list[ir.Value]:
    """Transpose a square whose side is a power of two.

    Each round swaps blocks of one size, so only the widest rounds cross 128-bit lanes.
    """
    side, result = len(rows), list(rows)
    for block in (1 << bit for bit in range(side.bit_length() - 1)):
        upper = [side + i - block if i & block else i for i in range(side)]
        lower = [side + i if i & block else i + block for i in range(side)]
        for row in (row for row in range(side) if not row & block):
            pair = result[row], result[row + block]
            result[row] = vector.shuffle(*pair, upper)
            result[row + block] = vector.shuffle(*pair, lower)
    return result
