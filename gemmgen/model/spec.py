"""The part of a problem that its linalg IR, and so its binary, depends on."""

from typing import Literal

from msgspec import Struct

from gemmgen.model.dtypes import DType

Mode = Literal["strided", "array", "grouped", "ragged"]
Storage = Literal["number", "array", "table"]


class Operand(Struct, frozen=True):
    """One argument of a kernel.

    `axes` has a letter for each dimension: p for the problem, and m, n and k. A table's
    axes are those of one entry. `unit_axis` is the one whose elements are adjacent, if any.
    """

    name: str
    dtype: DType
    storage: Storage
    axes: str = ""
    unit_axis: str = ""


class Spec(Struct, frozen=True, cache_hash=True):
    """Types, layouts and the epilogue, with no sizes. `split` is the axis that offsets cut."""

    mode: Mode
    operands: tuple[Operand, ...]
    split: str = ""
    activation: str | None = None

    def __getitem__(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)
