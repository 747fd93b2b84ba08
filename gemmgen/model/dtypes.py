"""Element types."""

import re
from enum import StrEnum
from typing import NamedTuple


class DType(StrEnum):
    """An element type, named as NumPy and PyTorch name it."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    E4M3 = "float8_e4m3fn"
    E5M2 = "float8_e5m2"
    E4M3_FNUZ = "float8_e4m3fnuz"
    E5M2_FNUZ = "float8_e5m2fnuz"
    E8M0 = "float8_e8m0fnu"
    E2M1 = "float4_e2m1fn"
    UINT4 = "uint4"
    UINT8 = "uint8"
    INT8 = "int8"
    INT32 = "int32"
    INT64 = "int64"
    BOOL = "bool"

    @property
    def size(self) -> int:
        """Bytes in one element, or the one byte that two of 4 bits share."""
        return _SIZES[self]

    @property
    def bits(self) -> int:
        return 4 if self in NIBBLES else 8 * self.size

    @property
    def sums(self) -> "DType":
        """The type in which products of this type are summed."""
        return DType.INT32 if self == DType.INT8 else self.floating

    @property
    def floating(self) -> "DType":
        """The type in which products of this type get their epilogue, unless it stays integer."""
        return DType.FLOAT32 if self.size < DType.FLOAT32.size else self

    @property
    def partners(self) -> tuple["DType", ...]:
        """The types that it can be multiplied by."""
        return next((pair for pair in (OCP_FP8, FNUZ_FP8) if self in pair), (self,))

    @property
    def outputs(self) -> tuple["DType", ...]:
        """The types that its products can be written in, the default first."""
        if self == DType.INT8:
            return (DType.INT32, DType.INT8, *HALVES, DType.FLOAT32)
        if self in FP8:
            return (DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, *FP8)
        return (self, DType.FLOAT32, *FP8) if self in HALVES else (self,)

    @property
    def real(self) -> "DType":
        """The type of each of an element's `parts`."""
        return COMPLEX.get(self, self)

    @property
    def parts(self) -> int:
        return 2 if self in COMPLEX else 1


class Fp8Format(NamedTuple):
    """A narrow float's bits of fraction, the bias of its exponent, and its largest number."""

    fraction: int
    bias: int
    largest: float


FP8_FORMATS = {
    DType.E4M3: Fp8Format(3, 7, 448.0),
    DType.E5M2: Fp8Format(2, 15, 57344.0),
    DType.E4M3_FNUZ: Fp8Format(3, 8, 240.0),
    DType.E5M2_FNUZ: Fp8Format(2, 16, 57344.0),
}
_SIZES = {x: 1 if x == DType.BOOL else -(-int(re.findall(r"\d+", x)[0]) // 8) for x in DType}

HALVES = (DType.FLOAT16, DType.BFLOAT16)
COMPLEX = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}
OCP_FP8 = (DType.E4M3, DType.E5M2)
FNUZ_FP8 = (DType.E4M3_FNUZ, DType.E5M2_FNUZ)
FP8 = (*OCP_FP8, *FNUZ_FP8)
REALS = (*HALVES, DType.FLOAT32, DType.FLOAT64)
FLOATS = (*REALS, *COMPLEX)
"""The floating-point types of 16 bits or more."""
INDICES = (DType.INT32, DType.INT64)
INTEGERS = (DType.INT8, *INDICES, DType.BOOL)
FACTORS = (*FLOATS, *FP8, DType.INT8)
NIBBLES = (DType.E2M1, DType.UINT4)
UNSIGNED = (DType.UINT4, DType.UINT8)
OF_ARRAYS = tuple(x for x in DType if x not in NIBBLES)
