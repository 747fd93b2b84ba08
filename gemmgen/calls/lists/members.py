"""Where a warm call's lists lie in its table.

The table has the shapes of the entries that were given and then their strides; the same for those
that were made; and all their addresses. All but the addresses are the call's geometry.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from gemmgen.arrays.array import Array, Layout, QuickLibrary
from gemmgen.arrays.readers import WORD
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.model import fields
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.roles import role_of


class Member(NamedTuple):
    """An operand that is a list, or else one array.

    Its `entries` are among all of the call's. Its shapes and its strides start at these words of
    the table, and a stride counts `unit` bytes. A list's dimension has one of the `axes`, or else
    "" if it is broadcast. Its `block` is as in a Table.
    """

    name: str
    dtype: DType
    is_list: bool
    entries: slice
    axes: tuple[str, ...]
    unit: int
    shapes_at: int
    strides_at: int
    block: tuple[int, ...] = ()

    def packing(self, dimension: int) -> int:
        """The elements that share a stored one."""
        return self.block[dimension] if self.dtype in NIBBLES else 1

    def own(self, geometry: bytes) -> tuple[bytes, bytes]:
        """Its own shapes and strides, out of a call's geometry."""
        length = WORD * len(self.axes) * (self.entries.stop - self.entries.start)
        shapes, strides = WORD * self.shapes_at, WORD * self.strides_at
        return geometry[shapes : shapes + length], geometry[strides : strides + length]

    def layout(self, geometry: bytes) -> Layout:
        """The Layout of a member that is an array. It claims no alignment."""
        shape, strides = (memoryview(x).cast("q").tolist() for x in self.own(geometry))
        return Layout(self.dtype, tuple(shape), tuple([x * self.unit for x in strides]), 1)


def members_of(call: Call, given: Sequence[str]) -> list[Member]:
    """The arrays, and then the lists in the kernel's order: first those given, then those made."""
    in_elements = cast(QuickLibrary, call.library).shortcuts().in_elements
    operands = {name: cast(Array | Table, x) for name, x in call.operands.items()}
    listed = sorted((x for x in operands if x in given), key=lambda x: type(operands[x]) is Table)
    members: list[Member] = []
    entry = word = 0
    for names in (listed, call.made):
        shapes = [_axes_and_count(name, operands[name]) for name in names]
        half = sum(len(axes) * count for axes, count in shapes)
        for name, (axes, count) in zip(names, shapes, strict=True):
            dtype, is_list = operands[name].layout.dtype, isinstance(operands[name], Table)
            unit, entries = dtype.size if in_elements else 1, slice(entry, entry + count)
            rest = unit, word, word + half, operands[name].layout.block
            members.append(Member(name, dtype, is_list, entries, axes, *rest))
            entry, word = entries.stop, word + len(axes) * count
        word += half
    return members


def dimensions_of(members: Sequence[Member]) -> list[tuple[Member, int]]:
    """Each dimension of each member that is a list."""
    return [(x, i) for x in members if x.is_list for i in range(len(x.axes))]


def column_fields(members: Sequence[Member]) -> Iterator[tuple[fields.ColumnFields, Member, int]]:
    """For each dimension's sizes and then each's strides: its fields, its list and its first word.

    The kernel has no field for a dimension that is broadcast.
    """
    for field in (fields.size, fields.stride):
        for member, i in dimensions_of(members):
            name = field(member.name, sum(map(bool, member.axes[:i]))) if member.axes[i] else ""
            start = member.shapes_at if field is fields.size else member.strides_at
            yield fields.column(name), member, start + i


def table_fields(
    members: Sequence[Member], constants: Sequence[int | None], start: int, addresses: int
) -> dict[str, float]:
    """The kernel's arguments for a table at `start`, whose last part is at `addresses`."""
    values: dict[str, float] = {}
    for member in (x for x in members if x.is_list):
        own = 0, addresses + WORD * member.entries.start, WORD, WORD
        values.update(zip(fields.column(fields.address(member.name)), own, strict=True))
        values.update(zip(fields.column(fields.offset(member.name)), (0, start, 0, 0), strict=True))
        values[fields.unit(member.name)] = member.unit
    for (names, member, word), constant in zip(column_fields(members), constants, strict=True):
        varying = 0, start + WORD * word, WORD * len(member.axes), WORD
        parts = varying if constant is None else (constant, start, 0, 0)
        values.update(zip(names, parts, strict=True))
    return values


def _axes_and_count(name: str, operand: Array | Table) -> tuple[tuple[str, ...], int]:
    if isinstance(operand, Array):
        return ("",) * len(operand.layout.shape), 1
    if operand.axes is None:
        return tuple(role_of(name).axes), operand.problems
    letters = "mn"[2 - len(operand.entries[0].layout.shape) :]
    return tuple(x if x in operand.axes else "" for x in letters), operand.problems
