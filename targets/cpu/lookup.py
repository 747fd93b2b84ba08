"""Looks 4-bit codes up in a table of 16 floats, in registers."""

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.targets.chip import CpuChip

CODES, CODES_IN_A_WORD = 16, 8
_BYTES_SHUFFLED_TOGETHER = 16


def as_words(bytes_: ir.Value) -> Number:
    return Number(_recast(bytes_, 32))


def in_one_vector(table: ir.Value, indices: Number) -> ir.Value:
    """A table's entries at the indices, with AVX-512, which reads only an index's low 4 bits."""
    return _call("llvm.x86.avx512.permvar.sf.512", table, indices.value)


def each_code(chip: CpuChip, table: ir.Value, words: Number, is_short: bool) -> list[ir.Value]:
    """For each of a word's codes, from the lowest, a vector with a lane for each word.

    The entries of a table that `is_short` have 16 zeros as their low bits.
    """
    if words.value.type.shape[0] == CODES:
        return [in_one_vector(table, words >> 4 * x) for x in range(CODES_IN_A_WORD)]
    # Narrower vectors permute too few floats, so each byte of the entries is a table of its own.
    planes = vectors.separate(_recast(table, 8), 4)
    # Interleaving works within 16 bytes. After this, it gives each word back to its own lane.
    order = [4 * word + 2 * half + x for half in range(2) for word in range(4) for x in range(2)]
    bytes_, found = Number(_each_16_bytes([_recast(words.value, 8)], order)), {}
    for nibble, indices in enumerate((bytes_ & 15, _lowered(bytes_, 4))):
        each = [_shuffled_bytes(chip, x, indices.value) for x in planes[2 * is_short :]]
        for half in range(2):
            *lows, high = (_pairs(each[x : x + 2], half) for x in range(0, len(each), 2))
            first, second = high << 16, high & -(2**16)
            for low in lows:
                first, second = first | low & 0xFFFF, second | _lowered(low, 16)
            found[4 * half + nibble], found[4 * half + 2 + nibble] = first, second
    return [found[x].reinterpreted(table.type.element_type).value for x in sorted(found)]


def _shuffled_bytes(chip: CpuChip, plane: ir.Value, indices: ir.Value) -> ir.Value:
    name = "llvm.x86.avx2.pshuf.b" if chip.architecture == "x86_64" else "llvm.aarch64.neon.tbl1"
    copies = chip.vector_bytes // _BYTES_SHUFFLED_TOGETHER
    return _call(name, vectors.concatenate([plane] * copies), indices)


def _pairs(planes: list[ir.Value], half: int) -> Number:
    """Words of two 16-bit values, from the first or the second 8 of each 16 bytes."""
    count = planes[0].type.shape[0]
    order = [8 * half + x + plane * count for x in range(8) for plane in range(2)]
    return as_words(_each_16_bytes(planes, order))


def _each_16_bytes(sources: list[ir.Value], order: list[int]) -> ir.Value:
    starts = range(0, sources[0].type.shape[0], _BYTES_SHUFFLED_TOGETHER)
    return vector.shuffle(sources[0], sources[-1], [start + x for start in starts for x in order])


def _lowered(x: Number, bits: int) -> Number:
    return x.apply(arith.shrui, bits)


def _recast(value: ir.Value, bits: int) -> ir.Value:
    count = value.type.shape[0] * value.type.element_type.width // bits
    return vector.bitcast(types.lanes(count, types.integer(bits)), value)


def _call(name: str, table: ir.Value, indices: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(table.type, name, [table, indices], [], [])
