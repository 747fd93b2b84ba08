"""Pointers: the user's handle on a table of matrices."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gemmgen.arrays.array import CPU, NOWHERE, Array, parse_dtype
from gemmgen.arrays.libraries import view
from gemmgen.arrays.placeholder import Ranges, integers, largest_and_ranges
from gemmgen.arrays.table import Column, Table, host_column
from gemmgen.model.dtypes import INDICES, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import WIDEST_ACCESS


class Pointers:
    """Matrices given by their addresses, for `gemm_array` and `gemm_grouped`.

    `addresses` is an int64 array on the device that will run. `shape` is (rows, columns).
    `strides` and `offset` count elements, and the default is packed row-major. For
    `gemm_grouped`, any of those numbers may be an integer array with an entry for each problem.
    Host arrays are copied now; device arrays are read by the kernel at each launch.

    `alignment` promises that every start and pitch is a multiple of that many bytes, and
    `max_shape` that no matrix is larger. Where `addresses` is a Placeholder, a size may be a range.
    """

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
        self._table = Table(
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
        check_sizes(self._table, "shape")
        self._table.upload(None)

    @classmethod
    def of(cls, arrays: Sequence[Any]) -> "Pointers":
        """Builds the table once, notes sizes and alignment, and keeps the arrays alive."""
        pointers = cls.__new__(cls)
        pointers._table = Table.of("arrays", arrays, 2)
        for i, (entry, array) in enumerate(zip(pointers._table.entries, arrays, strict=True)):
            if entry.owner is not array:
                raise ArgumentError(
                    f"arrays[{i}] is lazily negated, or lazily conjugated unlike the others, so the"
                    " table would hold a copy of it; resolve it first"
                )
        pointers._table.upload(None)
        return pointers

    def __repr__(self) -> str:
        return f"<Pointers: {self._table.layout.outline()}, on {self._table.device}>"


def table_of(name: str, matrices: Any) -> Table:
    return matrices._table if isinstance(matrices, Pointers) else Table.of(name, matrices, 2)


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
