"""Full-width loads from rows that start anywhere."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.problem import WIDEST_ACCESS

_WORDS = WIDEST_ACCESS // 4


def load_realigned(source: Pointer, valid: Int, readable: Pointer, element: int) -> ir.Value:
    """16 bytes as four words, zero past the first `valid`. With none, it reads `readable`."""
    source = source.where(valid > 0, readable)
    return cut_words(realigned(load_around(source, valid), source, element), valid, element)


def load_words(source: Pointer) -> ir.Value:
    return source.load(types.lanes(_WORDS, types.integer(32)), WIDEST_ACCESS)


def load_around(source: Pointer, valid: Int) -> list[ir.Value]:
    """The two aligned loads around `source`. Each holds a wanted byte, so its page is mapped."""
    shift = _shift(source)
    first = source + (0 - shift)
    second = first + (shift + valid > WIDEST_ACCESS).select(Int.of(WIDEST_ACCESS, 32), 0)
    return [load_words(first), load_words(second)]


def realigned(around: Sequence[ir.Value], source: Pointer, element: int) -> ir.Value:
    """The 16 bytes at `source`, cut from the loads around it."""
    shift, words = _shift(source), [Int(vectors.lane(x, i)) for x in around for i in range(_WORDS)]
    for skipped in (x for x in (2, 1) if 4 * x >= element):
        stays = (shift & 4 * skipped).equals(0)
        words = [stays.select(x, y) for x, y in zip(words, words[skipped:], strict=False)]
    if element >= 4:
        return vectors.from_lanes([word.value for word in words[:_WORDS]])
    bits = (shift & 4 - element) * 8
    return vectors.from_lanes(
        [llvm.intr_fshr(words[i + 1].value, words[i].value, bits.value) for i in range(_WORDS)]
    )


def cut_words(words: ir.Value, valid: Int, element: int) -> ir.Value:
    """The words, with zeros past their first `valid` bytes."""
    result = []
    for i in range(words.type.shape[0]):
        word = Int(vectors.lane(words, i))
        if element == 1:
            kept = (valid - 4 * i).at_least(0).at_most(4).to(64) * 8
            word &= ~Int(arith.shli(Int.of(-1).value, kept.value)).to(32)
        else:
            for size in reversed(range(0, 4, element)):
                word = (valid > 4 * i + size).select(word, word & 256**size - 1)
        result.append(word.value)
    return vectors.from_lanes(result)


def _shift(source: Pointer) -> Int:
    return source.address(32) & WIDEST_ACCESS - 1
