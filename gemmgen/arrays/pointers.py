"""Pointers: the user's handle on a table of matrices."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gemmgen.arrays.array import CPU, NOWHERE, Array, Watch, parse_dtype
from gemmgen.arrays.columns import Column, host_column
from gemmgen.arrays.libraries import view
from gemmgen.arrays.members import Member, Window, members_of
from gemmgen.arrays.placeholder import Ranges, integers, largest_and_ranges
from gemmgen.arrays.quantized import of_lists
from gemmgen.arrays.table import Table, TableOwner, entries_of, owners_of
from gemmgen.arrays.torch_private import hidden_from_dynamo
from gemmgen.model.dtypes import INDICES, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.runtime import holds


class Pointers(TableOwner):
    """Matrices given by their addresses, for `gemm_array` and `gemm_grouped`.

    `Pointers.of` makes one from arrays. Work on a stream or in a graph keeps the table alive, so it
    may be dropped at any time. Raw addresses cannot be pickled or deep-copied.

    Args:
        addresses: An int64 array on the device that will run. Here and below, a host array is
            copied now, and a GPU's is read by the kernel at each launch.
        dtype: The elements' type.
        shape: `(rows, columns)`. For `gemm_grouped`, each number here, in `strides` and in `offset`
            may be an integer array with an entry for each problem. Where `addresses` is a
            Placeholder, a size may be a range.
        strides: Two counts of elements. The default is packed row-major.
        offset: The elements from each address to its matrix.
        alignment: A promise that every start and pitch is a multiple of so many bytes.
        max_shape: A promise that no matrix is larger.

    Example:
        >>> import numpy as np, gemmgen
        >>> a, out = np.ones((2, 4, 4), np.float32), np.empty((2, 4, 4), np.float32)
        >>> left = gemmgen.Pointers(np.array([x.ctypes.data for x in a]), "float32", (4, 4))
        >>> _ = gemmgen.gemm_array(left, left, out=list(out))
        >>> float(out[1, 0, 0])
        4.0
    """

    _members: Sequence[Member] = ()
    _is_raw = False
    _table: Table | None = None
    _watches: Sequence[Watch] = ()

    @hidden_from_dynamo
    def __init__(
        self,
        addresses: Any,
        dtype: Any,
        shape: Sequence[Any],
        strides: Sequence[Any] | None = None,
        *,
        offset: Any = 0,
        alignment: int | None = None,
        max_shape: Sequence[int] | None = None,
    ) -> None:
        table = view("addresses", addresses)
        if table.layout.dtype != DType.INT64:
            raise ArgumentTypeError(f"addresses has type {table.layout.dtype}; it must be int64")
        if len(table.layout.shape) != 1:
            raise ArgumentError(f"addresses has shape {table.layout.shape}; it must be 1-D")
        element = parse_dtype("dtype", dtype)
        ranges: Ranges = ()
        if table.device == NOWHERE and isinstance(shape, Sequence):
            shape, ranges = largest_and_ranges(shape)
        sizes = _pair("shape", shape, table)
        built = Table(
            element,
            table.layout.shape[0],
            table.library.download(addresses).copy() if table.device == CPU else table,
            _column("offset", offset, table),
            sizes,
            (sizes[1], 1) if strides is None else _pair("strides", strides, table),
            element.size,
            table.device,
            table.library,
            _checked_alignment(alignment),
            _checked_max_shape(max_shape),
            ranges=ranges,
        )
        check_sizes(built, "shape")
        built.settle(None)
        built.upload(None)
        self._is_raw = True
        self._adopt(built)

    @classmethod
    @hidden_from_dynamo
    def of(cls, arrays: Sequence[Any]) -> Any:
        """Build the table of some arrays once, for calls that would otherwise take their list.

        It stands for that list: it keeps the arrays alive, follows a tensor whose memory moves,
        obeys autograd, and is copied or pickled together with its arrays.

        Args:
            arrays: A sequence of 2-D arrays of one type, on one device. For a sequence of
                `Quantized`, the result is a `Quantized` whose parts are `Pointers`.

        Example:
            >>> import numpy as np, gemmgen
            >>> a = gemmgen.Pointers.of([np.ones((m, 8), np.float32) for m in (2, 5)])
            >>> b = gemmgen.Pointers.of([np.ones((8, 3), np.float32)] * 2)
            >>> results = [np.empty((m, 3), np.float32) for m in (2, 5)]
            >>> _ = gemmgen.gemm_grouped(a, b, out=gemmgen.Pointers.of(results))
            >>> float(results[1][4, 2])
            8.0
        """
        if listed := of_lists("arrays", arrays):
            return listed.with_parts(*(cls.of(x) if type(x) is list else x for x in listed.parts))
        pointers = cls.__new__(cls)
        pointers._members, entries = members_of(arrays, entries_of("arrays", arrays, 2))
        pointers._build("arrays", entries)
        return pointers

    def _transposed(self) -> "Pointers":
        """Each matrix's transpose, by which raw addresses say that nibbles pair along the rows."""
        if not self._is_raw:
            raise ArgumentError("mT cannot follow the arrays of Pointers.of; give that their mT")
        table, turned = self._current("Pointers"), Pointers.__new__(Pointers)
        turned._is_raw = True
        turned._adopt(table.transposed())
        return turned

    def _current(self, name: str) -> Table:
        """The table, for the arrays as they are now. They are refused as a list's would be."""
        table = self._table
        for watch in self._watches:
            if not watch.is_unchanged():
                break
        else:
            if table is not None:
                return table
        if table is not None and self._is_raw:
            columns = {f"{name}'s {x}": y for x, y in table.device_columns.items()}
            for whose, before in columns.items():
                if _place(view(whose, before.owner)) != _place(before):
                    raise ArgumentError(
                        f"{whose} has other memory or another shape than when the Pointers was"
                        " made; make it again"
                    )
            return self._adopt(table)
        entries = [x.entry(f"{name}[{i}]") for i, x in enumerate(self._members)]
        if table is None or [*map(_place, entries)] != [*map(_place, table.entries)]:
            return self._build(name, entries)
        return self._adopt(table)

    def _build(self, name: str, entries: Sequence[Array]) -> Table:
        table = Table.of_entries(name, entries, 2)
        for i, (entry, member) in enumerate(zip(table.entries, self._members, strict=True)):
            if not isinstance(member.held, Window) and entry.owner is not member.held:
                raise ArgumentError(
                    f"{name}[{i}] is lazily negated, or lazily conjugated unlike the others, so the"
                    " table would hold a copy of it; resolve it first"
                )
        table.upload(None)
        return self._adopt(table)

    def _adopt(self, table: Table) -> Table:
        """Takes a table as its own, and watches its entries, or else its columns on the device."""
        watched = owners_of(table.entries or list(table.device_columns.values()))
        watches = [(library, x) for library, arrays in watched if (x := library.watch(arrays))]
        table.owners = [(library, x.representatives) for library, x in watches if table.entries]
        self._table, self._watches = table, [x for _, x in watches]
        return table

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds only its arrays. Its first call builds its table, once they all exist."""
        if not self._is_raw:
            return {"_members": [Member(x.to_copy()) for x in self._members]}
        if self._table is not None and self._table.device != NOWHERE:
            raise ArgumentTypeError(
                "Pointers made from raw addresses cannot be pickled or deep-copied, since the copy"
                " would point at the original's memory; use Pointers.of"
            )
        return vars(self)

    def __copy__(self) -> "Pointers":
        return self

    def __repr__(self) -> str:
        if self._table is None:
            return f"<Pointers: {len(self._members)} copied arrays>"
        return f"<Pointers: {self._table.layout.outline()}, on {self._table.device}>"

    def __del__(self, release: Callable[[], None] = holds.release) -> None:
        release()


def table_of(name: str, matrices: Any) -> Table:
    if isinstance(matrices, Pointers):
        return matrices._current(name)
    return Table.of(name, matrices, 2)


def _place(array: Array) -> tuple[Any, ...]:
    return array.address, array.layout, array.device


def _pair(name: str, values: Any, addresses: Array) -> tuple[Column, ...]:
    if not isinstance(values, Sequence) or len(values) != 2:
        raise ArgumentError(f"{name} is {values!r}; it must be a pair, for rows and columns")
    return tuple(_column(f"{name}[{i}]", value, addresses) for i, value in enumerate(values))


def _column(name: str, values: Any, addresses: Array) -> Column:
    if isinstance(values, Integral):
        if abs(int(values)) >= 2**63:
            raise ArgumentError(f"{name} is {values}; it must fit in 64 bits")
        return int(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        values = values if values.dtype == np.int32 else values.astype(np.int64, copy=False)
    array = view(name, values)
    if array.layout.dtype not in INDICES:
        raise ArgumentTypeError(f"{name} has type {array.layout.dtype}; it must be int32 or int64")
    if array.layout.shape != addresses.layout.shape:
        raise ArgumentError(
            f"{name} has shape {array.layout.shape},"
            f" but addresses has shape {addresses.layout.shape}"
        )
    if array.device == CPU:
        return host_column(array.library.download(array.owner).astype(np.int64))
    if array.device != addresses.device:
        raise ArgumentError(f"{name} is on {array.device}, but addresses is on {addresses.device}")
    return array


def _checked_alignment(alignment: Any) -> int | None:
    if alignment is None:
        return None
    if not isinstance(alignment, Integral) or int(alignment) < 1 or int(alignment).bit_count() != 1:
        raise ArgumentError(f"alignment is {alignment!r}; it must be a power of two")
    return min(int(alignment), WIDEST_ACCESS)


def _checked_max_shape(max_shape: Any) -> tuple[int, ...] | None:
    sizes = None if max_shape is None else integers("max_shape", max_shape)
    if sizes is not None and (len(sizes) != 2 or min(sizes) < 0):
        raise ArgumentError(f"max_shape is {sizes}; it must be two sizes")
    return sizes


def check_sizes(table: Table, name: str) -> None:
    for dimension in range(len(table.shape)):
        sizes = table.layout.sizes(dimension)
        if sizes is None or not sizes.size:
            continue
        if sizes.min() < 0:
            raise ArgumentError(
                f"{name}[{dimension}] holds {sizes.min()}; sizes cannot be negative"
            )
        if table.max_shape and sizes.max() > table.max_shape[dimension]:
            raise ArgumentError(
                f"{name}[{dimension}] holds {sizes.max()}, but max_shape is {table.max_shape}"
            )
