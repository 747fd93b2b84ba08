"""A matrix for each problem, each with an address, sizes and strides of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from gemmgen.arrays.array import NOWHERE, Array, Library
from gemmgen.arrays.columns import Column, Columns, host_column
from gemmgen.arrays.interned import Interned
from gemmgen.arrays.libraries import view
from gemmgen.arrays.placeholder import PLACEHOLDERS, Ranges, ranges_of
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.model import fields
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.forks import cached_property
from gemmgen.model.problem import Placement
from gemmgen.runtime.cards import card

Owners = list[tuple[Library, tuple[Any, ...]]]
"""Some arrays, by library."""

FIRST_MAPPED_BYTE = 4096
# CUDA and HIP give this one handle to a stream of each thread's own.
STREAM_OF_EACH_THREAD = 2


class TableOwner:
    """The base of Pointers, by which the modules that `pointers.py` imports can tell one."""

    def _transposed(self) -> "TableOwner":
        raise NotImplementedError


@dataclass
class Table(Columns):
    """An operand with a matrix or a vector for each problem.

    Where entries repeat along some of the result's axes, `axes` holds the others; a reduced
    output's has _ for its axis of one element. Its `home` is the stream that it was made on,
    since freed memory is reused only after that one's work. A `block` is as in a Layout, but a
    table's sizes count stored elements.
    """

    max_shape: tuple[int, ...] | None = None
    entries: Sequence[Array] = ()
    axes: str | None = None
    ranges: Ranges = ()
    home: int | None = None
    block: tuple[int, ...] = ()
    serial: int = field(default_factory=count().__next__)
    _uploaded: Array | None = None
    _fields: dict[str, dict[str, int]] = field(default_factory=dict)

    @staticmethod
    def of(name: str, arrays: Any, rank: int | None) -> "Table":
        """The table of a list of arrays. With no `rank`, they may have any one up to 2."""
        return Table.of_entries(name, entries_of(name, arrays, rank), rank)

    @staticmethod
    def of_entries(name: str, entries: Sequence[Array], rank: int | None) -> "Table":
        rank = rank or min([2, *(len(x.layout.shape) for x in entries[:1])])
        if not entries:
            empty = (np.zeros(0, np.int64),) * rank
            return Table(DType.FLOAT32, 0, 0, 0, empty, empty, 1, NOWHERE, PLACEHOLDERS)
        _check_alike(name, entries, rank)
        if len({entry.layout.conjugate for entry in entries}) > 1:
            entries = [_resolved(name, x) if x.layout.conjugate else x for x in entries]
        first = entries[0]
        addresses, shapes, strides = (
            np.array(values, np.int64)
            for values in zip(
                *((x.address, x.layout.shape, x.layout.strides) for x in entries), strict=True
            )
        )
        return Table(
            first.layout.dtype,
            len(entries),
            addresses,
            0,
            tuple(map(host_column, shapes.T)),
            tuple(map(host_column, strides.T)),
            1,
            first.device,
            first.library,
            entries=entries,
            ranges=_common_ranges(name, entries) if first.device == NOWHERE else (),
        )

    @cached_property
    def layout(self) -> TableLayout:
        shape = tuple(
            None if isinstance(x, Array) else x if isinstance(x, int) else Interned.of(x)
            for x in self.shape
        )
        unit_dimension = self.unit_dimension(self._dimensions_of_runs())
        strides = tuple(x * self.unit if isinstance(x, int) else None for x in self.strides)
        return TableLayout(
            self.dtype,
            self.problems,
            shape,
            unit_dimension,
            self.alignment(unit_dimension),
            Placement(self.start_alignment(), strides),
            self.max_shape,
            any(entry.layout.conjugate for entry in self.entries[:1]),
            self.axes,
            self.block,
        )

    def _dimensions_of_runs(self) -> Sequence[int]:
        """The dimensions that may count as having a unit stride.

        Nibbles adjoin only along the axis of their pairs. Scales and zero points have no unit
        stride, so that one kernel takes any.
        """
        if not self.block:
            return range(len(self.shape))
        return [self.block.index(2)] if self.dtype in NIBBLES else []

    @cached_property
    def without_repeats(self) -> "Table":
        """The table without the dimensions in which every entry has one element."""
        kept = [i for i, x in enumerate(self.shape) if not (isinstance(x, int) and x == 1)]
        table = replace(
            self,
            shape=tuple(self.shape[i] for i in kept),
            strides=tuple(self.strides[i] for i in kept),
            max_shape=self.max_shape and tuple(self.max_shape[i] for i in kept),
            ranges=self.ranges and tuple(self.ranges[i] for i in kept),
            axes="".join("mn"[i - len(self.shape)] for i in kept),
            _fields={},
        )
        if len(table._host_columns) < len(self._host_columns) and self._uploaded:
            table._uploaded = None
            table.upload(None)
        return table

    def transposed(self) -> "Table":
        """The table of each matrix's transpose. It is only for one made from raw addresses."""
        columns = self.addresses, self.offset, self.shape[::-1], self.strides[::-1], self.unit
        promises = self.promised_alignment, self.max_shape and self.max_shape[::-1]
        place, ranges = (self.device, self.library), self.ranges[::-1]
        table = Table(self.dtype, self.problems, *columns, *place, *promises, ranges=ranges)
        table.settle(None)
        table.upload(None)
        return table

    def downloaded(self) -> "Table":
        """The table as it now stands on the device, with every column on the host."""

        def held(column: Column) -> Column:
            if isinstance(column, Array):
                return column.library.download(column.owner).astype(np.int64)
            return column

        return replace(
            self,
            addresses=held(self.addresses),
            offset=held(self.offset),
            shape=tuple(map(held, self.shape)),
            strides=tuple(map(held, self.strides)),
        )

    @cached_property
    def first_read_only(self) -> int | None:
        return next((i for i, entry in enumerate(self.entries) if not entry.writable), None)

    @cached_property
    def owners(self) -> Owners:
        """The arrays whose library is to be told of a write to the table."""
        return owners_of(self.entries)

    @cached_property
    def device_columns(self) -> dict[str, Array]:
        """The columns that only the device reads, by their arguments' names in `Pointers`."""
        named = {"addresses": self.addresses, "offset": self.offset}
        for name, columns in (("shape", self.shape), ("strides", self.strides)):
            named |= {f"{name}[{i}]": x for i, x in enumerate(columns)}
        return {name: x for name, x in named.items() if isinstance(x, Array)}

    @cached_property
    def null_entries(self) -> np.ndarray:
        """The numbers of the entries whose address the host knows to be null."""
        if isinstance(self.addresses, Array) or isinstance(self.offset, Array):
            return np.zeros(0, np.int64)
        starts = self.addresses + self.offset * self.unit
        is_null = (self.addresses == 0) | (starts < FIRST_MAPPED_BYTE)
        return np.flatnonzero(np.broadcast_to(is_null, self.problems))

    @cached_property
    def host_rows(self) -> Interned | None:
        """Each entry's start, sizes and strides in bytes, as int64, if the host knows them all."""
        columns = [self.addresses, self.offset, *self.shape, *self.strides]
        known = [np.broadcast_to(x, self.problems) for x in columns if not isinstance(x, Array)]
        if len(known) < len(columns):
            return None
        addresses, offset, *rest = known
        shape, strides = rest[: len(self.shape)], rest[len(self.shape) :]
        steps = [
            stride * self.unit * (size > 1) for size, stride in zip(shape, strides, strict=True)
        ]
        return Interned.of(np.stack([addresses + offset * self.unit, *shape, *steps], axis=1))

    def settle(self, stream: int | None) -> int:
        """Makes this stream its home, or with None the current one, and returns it."""
        stream = self.library.current_stream(self.device) if stream is None else stream
        self.home = None if stream == STREAM_OF_EACH_THREAD else stream
        return stream

    def upload(self, stream: int | None) -> None:
        """Copy the host's columns to the device, once."""
        if self._uploaded or not (held := self._host_columns):
            return
        ordered_on = self.settle(stream)
        if self.device.is_card and card(self.device).is_capturing(ordered_on):
            raise ArgumentError(
                "a table cannot be copied from the host while a graph is being captured;"
                " make its Pointers beforehand"
            )
        copy = self.library.upload(np.stack(held), self.device, stream)
        self._uploaded = view("table", copy)

    def fields(self, name: str) -> dict[str, int]:
        """The kernel's arguments for an uploaded table that is passed as this operand."""
        if name not in self._fields:
            values = {fields.unit(name): self.unit}
            next_row = self._uploaded.address if self._uploaded else 0
            # The addresses are never a constant, so any column may point at them.
            readable = self.addresses.address if isinstance(self.addresses, Array) else next_row
            for key, column in self._columns(name).items():
                if isinstance(column, Array):
                    parts = 0, column.address, column.layout.strides[0], column.layout.dtype.size
                elif isinstance(column, int):
                    parts = column, readable, 0, 0
                else:
                    parts = 0, next_row, column.itemsize, column.itemsize
                    next_row += column.nbytes
                values.update(zip(fields.column(key), parts, strict=True))
            self._fields[name] = values
        return self._fields[name]

    def _columns(self, name: str) -> dict[str, Column]:
        columns = {fields.address(name): self.addresses, fields.offset(name): self.offset}
        for dimension, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            columns[fields.size(name, dimension)] = size
            columns[fields.stride(name, dimension)] = stride
        return columns

    @cached_property
    def _host_columns(self) -> list[np.ndarray]:
        return [x for x in self._columns("").values() if isinstance(x, np.ndarray)]


def entries_of(name: str, arrays: Any, rank: int | None) -> list[Array]:
    if not isinstance(arrays, Sequence) or isinstance(arrays, str | bytes):
        raise ArgumentTypeError(
            f"{name} is a {type(arrays).__name__}; it must be a sequence of {rank or 2}-D arrays"
        )
    whose = f"an entry of {name}"
    return [view(whose, array) for array in arrays]


def owners_of(arrays: Sequence[Array]) -> Owners:
    libraries = {type(x.library): x.library for x in arrays}
    return [
        (library, tuple([x.owner for x in arrays if type(x.library) is kind]))
        for kind, library in libraries.items()
    ]


def _resolved(name: str, entry: Array) -> Array:
    """A copy of a lazily conjugated tensor, for a table whose other entries are not."""
    return view(name, entry.owner.resolve_conj())._replace(writable=False)


def _common_ranges(name: str, entries: Sequence[Array]) -> Ranges:
    for number, entry in enumerate(entries):
        if ranges_of(entry) != ranges_of(entries[0]):
            raise ArgumentError(
                f"{name}[{number}] is {entry.owner}, but {name}[0] is {entries[0].owner};"
                " all entries must have the same ranges"
            )
    return ranges_of(entries[0])


def _check_alike(name: str, entries: Sequence[Array], rank: int) -> None:
    first = entries[0]
    for number, entry in enumerate(entries):
        if len(entry.layout.shape) != rank:
            raise ArgumentError(
                f"{name}[{number}] has shape {entry.layout.shape}; it must be {rank}-D"
            )
        if entry.layout.dtype != first.layout.dtype:
            raise ArgumentTypeError(
                f"{name}[{number}] has type {entry.layout.dtype},"
                f" but {name}[0] has type {first.layout.dtype}"
            )
        if entry.device != first.device:
            raise ArgumentError(
                f"{name}[{number}] is on {entry.device}, but {name}[0] is on {first.device}"
            )
