"""Widens packed 4-bit codes four at a time, with prmt as a table of bytes.

Each code becomes the low byte of a 16-bit float whose high byte is fixed. One subtraction then
leaves its value, for two codes at once.
"""

from collections.abc import Callable
from functools import cache, partial

from iree.compiler import ir
from iree.compiler.dialects import llvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int
from gemmgen.model.dtypes import DType
from gemmgen.passes.traversal import find, producer, replacing
from gemmgen.targets.cuda.prmt import permuted
from gemmgen.targets.cuda.threads import Warp

# The high byte of the floats whose last place is 1, and the first of them.
_WHOLE = {DType.BFLOAT16: (0x43, 128), DType.FLOAT16: (0x64, 1024)}
_QUARTERS = {DType.BFLOAT16: (0x42, 32), DType.FLOAT16: (0x5C, 256)}
_E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6

Tables = list[tuple[Int, int]]


def widen_packed_nibbles(module: ir.Module) -> None:
    for function in find(module.operation, "llvm.func"):
        _widen_in(function, cache(partial(_e2m1_tables, function)))


def _widen_in(function: ir.Operation, tables: Callable[[], Tables]) -> None:
    for op in find(function, "arith.extf", "arith.uitofp"):
        if (bytes_ := _packed(op.operands[0])) is None:
            continue
        wanted = types.scalar_of(op.result.type)
        half = DType.FLOAT16 if isinstance(wanted, ir.F16Type) else DType.BFLOAT16
        widen = partial(_e2m1, tables()) if op.name == "arith.extf" else _uint4
        with replacing(op) as use:
            count = bytes_.type.shape[0] // 2
            shorts = vector.bitcast(types.lanes(count, types.integer(16)), bytes_)
            fours = [widen(_in_a_word(vectors.lane(shorts, i)), half) for i in range(count)]
            use(vectors.convert(vectors.concatenate(fours), wanted))


def _packed(codes: ir.Value) -> ir.Value | None:
    """The bytes that hold some codes, if there are whole fours of those."""
    if types.scalar_of(codes.type) not in map(types.element, (DType.E2M1, DType.UINT4)):
        return None
    cast = producer(codes, "arith.bitcast")
    unpacking = producer(cast.operands[0] if cast else codes, "vector.bitcast")
    return unpacking.operands[0] if unpacking and codes.type.shape[0] % 4 == 0 else None


def _in_a_word(short: ir.Value) -> Int:
    """16 bits in a word, with anything in its upper half, which spares clearing that."""
    halves = vectors.from_lanes([short, llvm.mlir_undef(short.type)])
    return Int(llvm.bitcast(types.integer(32), halves))


def _e2m1_tables(function: ir.Operation) -> Tables:
    """Quarters above the least value: those of the positive codes, and of the negative ones."""
    tables = []
    with ir.InsertionPoint.at_block_begin(function.regions[0].blocks[0]):
        warp = Warp()
        for sign in (1, -1):
            table = bytes(int(4 * (_E2M1[-1] + sign * x)) for x in _E2M1)
            low, high = (int.from_bytes(table[x : x + 4], "little") for x in (0, 4))
            # prmt takes one constant. If ptxas knew the other, it would set that up each time.
            tables.append((warp.fetch(warp.lane() + low, warp.lane()) - warp.lane(), high))
    return tables


def _e2m1(tables: Tables, codes: Int, half: DType) -> ir.Value:
    """Four e2m1 codes' values. A negative code picks a sign from the first table, and so zero; a
    positive one, from the second."""
    high, first = _QUARTERS[half]
    low_bytes = permuted(*tables[0], codes) + permuted(*tables[1], codes ^ 0x8888)
    pairs = [permuted(low_bytes, high, x) for x in (0x4140, 0x4342)]
    return _less(pairs, half, first + _E2M1[-1])


def _uint4(codes: Int, half: DType) -> ir.Value:
    high, first = _WHOLE[half]
    even, odd = codes & 0x0F0F | high << 16, codes >> 4 & 0x0F0F
    return _less([permuted(even, odd, x) for x in (0x2420, 0x2521)], half, first)


def _less(pairs: list[Int], half: DType, offset: float) -> ir.Value:
    words = vectors.from_lanes([x.value for x in pairs])
    return (Number(vector.bitcast(types.lanes(4, types.element(half)), words)) - offset).value
