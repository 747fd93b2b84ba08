"""Element types."""

from enum import StrEnum


class DType(StrEnum):
    """An element type, named as NumPy and PyTorch name it."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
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


_SIZES = {dtype: int(dtype[-2:]) // 8 for dtype in DType}

HALVES = (DType.FLOAT16, DType.BFLOAT16)
FLOATS = (*HALVES, DType.FLOAT32, DType.FLOAT64)
INTEGERS = (DType.INT32, DType.INT64)
