"""Full-width loads of 8-bit and 16-bit elements from rows that start anywhere."""

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.problem import WIDEST_ACCESS

_WORDS = WIDEST_ACCESS // 4


def load_realigned(source: Pointer, valid: Int, readable: Pointer, element: int) -> ir.Value:
    """16 bytes as four words, zero past the first `valid`. With none, only `readable` is touched.

    They are cut from two aligned loads. Each holds a wanted byte, so it stays in a mapped page.
    """
    source = source.where(valid > 0, readable)
    shift = source.address(32) & WIDEST_ACCESS - 1
    first = source + (0 - shift)
    second = first + (shift + valid > WIDEST_ACCESS).select(Int.of(WIDEST_ACCESS, 32), 0)
    type_ = types.lanes(_WORDS, types.integer(32))
    loaded = [place.load(type_, WIDEST_ACCESS) for place in (first, second)]
    words = [Int(vectors.lane(x, i)) for x in loaded for i in range(_WORDS)]
    for skipped in (2, 1):
        stays = (shift & 4 * skipped).equals(0)
        words = [stays.select(x, y) for x, y in zip(words, words[skipped:], strict=False)]
    bits, result = (shift & 4 - element) * 8, []
    for i in range(_WORDS):
        word = Int(llvm.intr_fshr(words[i + 1].value, words[i].value, bits.value))
        for size in reversed(range(0, 4, element)):
            word = (valid > 4 * i + size).select(word, word & 256**size - 1)
        result.append(word)
    return vectors.from_lanes([word.value for word in result])
