"""The instructions that multiply narrow factors as they are, several steps of k at a time."""

from typing import Literal, NamedTuple

from gemmgen.model.dtypes import DType


class Atom(NamedTuple):
    """An instruction that takes the elements along k in words of `word_bytes`, and has sums of 32
    bits.

    A "dot" multiplies the words in each lane, and a "square" two rows' words by two columns'.
    "tiles" are AMX's, of 16 rows by 16 words. One that `is_offset` takes the across factor's
    elements unsigned.
    """

    dtype: DType
    form: Literal["dot", "square", "tiles"]
    intrinsic: str
    features: str
    word_bytes: int = 4
    is_offset: bool = False

    @property
    def group(self) -> int:
        """The elements in a word."""
        return self.word_bytes // self.dtype.size

    @property
    def speed(self) -> int:
        """Its multiply-adds in a cycle, over float32's."""
        return self.group * (4 if self.form == "tiles" else 1)


TILE_SIDE = 16
_VNNI = "llvm.x86.avx512.vpdpbusd.{bits}"
ATOMS = {
    "avxvnni": Atom(DType.INT8, "dot", _VNNI, "+avxvnni", is_offset=True),
    "vnni": Atom(DType.INT8, "dot", _VNNI, "+avx512vnni", is_offset=True),
    "dpbf16": Atom(DType.BFLOAT16, "dot", "llvm.x86.avx512bf16.dpbf16ps.{bits}", "+avx512bf16"),
    "amxint8": Atom(DType.INT8, "tiles", "llvm.x86.tdpbssd", "+amx-tile,+amx-int8"),
    "amxbf16": Atom(DType.BFLOAT16, "tiles", "llvm.x86.tdpbf16ps", "+amx-tile,+amx-bf16"),
    "sdot": Atom(DType.INT8, "dot", "llvm.aarch64.neon.sdot", "+dotprod"),
    "smmla": Atom(DType.INT8, "square", "llvm.aarch64.neon.smmla", "+i8mm", 8),
    "bfmmla": Atom(DType.BFLOAT16, "square", "llvm.aarch64.neon.bfmmla", "+bf16", 8),
}
