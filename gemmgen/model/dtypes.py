"""Element types."""

from enum import StrEnum


class DType(StrEnum):
    """An element type, named as NumPy and PyTorch name it."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    INT32 = "int32"
    INT64 = "int64"

    @property
    def size(self) -> int:
        """Bytes in one element."""
        return _SIZES[self]

    @property
    def sums(self) -> "DType":
        """The type in which products of this type are summed, and their epilogue runs."""
        return DType.FLOAT32 if self in HALVES else self

    @property
    def real(self) -> "DType":
        """The type of each of an element's `parts`."""
        return COMPLEX.get(self, self)

    @property
    def parts(self) -> int:
        return 2 if self in COMPLEX else 1


_SIZES = {dtype: int("".join(filter(str.isdigit, dtype))) // 8 for dtype in DType}

HALVES = (DType.FLOAT16, DType.BFLOAT16)
COMPLEX = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}
FLOATS = (*HALVES, DType.FLOAT32, DType.FLOAT64, *COMPLEX)
INTEGERS = (DType.INT32, DType.INT64)
