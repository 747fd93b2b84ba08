"""The part of a problem that its linalg IR, and so its binary, depends on."""

from typing import Literal

from msgspec import Struct

from gemmgen.model.dtypes import DType

Mode = Literal["strided", "array", "grouped", "ragged"]
Storage = Literal["number", "array", "table"]
Compute = Literal["strict", "tf32"]

BATCH_AXES = "pqrstuvw"
"""From the outermost in. Only a batch that no single stride steps through has more than p."""


class Operand(Struct, frozen=True):
    """One argument of a kernel.

    `axes` has a letter for each dimension: the batch's, and m, n and k. A table's axes are those
    of one entry. `unit_axis` is the one of m, n and k whose elements are adjacent, if any.
    """

    name: str
    dtype: DType
    storage: Storage
    axes: str = ""
    unit_axis: str = ""

    @property
    def batch_axes(self) -> str:
        return self.axes.rstrip("mnk")


class Spec(Struct, frozen=True, cache_hash=True):
    """Types, layouts and the epilogue, with no sizes.

    `split` is the axis that offsets cut. The memory of the `conjugated` operands holds the
    conjugates of their values.
    """

    mode: Mode
    operands: tuple[Operand, ...]
    split: str = ""
    activation: str | None = None
    conjugated: tuple[str, ...] = ()
    compute: Compute = "strict"

    @property
    def across(self) -> str:
        """The output axis for vectors to run along: the one whose elements are adjacent."""
        return "m" if self["d"].unit_axis == "m" else "n"

    @property
    def down(self) -> str:
        return "n" if self.across == "m" else "m"

    def __getitem__(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)
