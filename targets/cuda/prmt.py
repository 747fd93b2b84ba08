"""The prmt instruction, which makes a word from any four bytes of two."""

from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.values import Int, i32

EVEN_BYTES, ODD_BYTES = 0x6420, 0x7531
OTHER_PARITY, OTHER_WORD_FIRST = 0x1111, 0x4444
"""The bits to flip in such choices."""


def permuted(low: Int | int, high: Int | int, choices: Int | int) -> Int:
    """A word of chosen bytes. Each of the four low nibbles of `choices` picks one of the eight
    bytes. With its top bit, it gives that byte's sign in all bits."""
    operands = [i32(low), i32(high), i32(choices)]
    return Int(llvm.call_intrinsic(types.integer(32), "llvm.nvvm.prmt", operands, [], []))
