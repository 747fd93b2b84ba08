"""Refuses an output that is read-only, or provably overlaps itself or another operand."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmgen.arrays.array import NOWHERE, Array, Layout
from gemmgen.arrays.interned import Interned
from gemmgen.arrays.table import Table
from gemmgen.calls.regions import Region, Regions, share, sharing_pair
from gemmgen.model.errors import ArgumentError
from gemmgen.model.recorded import cached_unless_recorded, settled
from gemmgen.model.roles import argument_name, index_of, role_of


class _RegionsKey(NamedTuple):
    """Regions, as a cache's key."""

    rows: Interned
    rank: int
    element: int

    def table(self) -> np.ndarray:
        return self.rows.values.reshape(-1, 1 + 2 * self.rank)


def check_outputs(
    outputs: Mapping[str, Array | Table], inputs: Mapping[str, Array | Table]
) -> None:
    for name, out in outputs.items():
        if isinstance(out, Table):
            _check_table(name, out, inputs)
        else:
            _check_array(name, out, inputs)
        inputs = {**inputs, name: out}


def check_own_elements(name: str, out: Layout) -> None:
    if 0 not in out.shape and _overlaps_itself(out.stored.shape, out.strides, out.dtype.size):
        raise ArgumentError(f"{argument_name(name)} overlaps itself: it is {out.outline()}")


def _may_be_one(output: str, other: str) -> bool:
    return output == "d" and role_of(other).may_be_the_output


def _check_array(own: str, out: Array, others: Mapping[str, Array | Table]) -> None:
    if not out.writable:
        raise ArgumentError(f"{argument_name(own)} is read-only")
    low, high = span_of(out.layout)
    if low == high:
        return
    check_own_elements(own, out.layout)
    for name, other in others.items() if out.device != NOWHERE else ():
        if isinstance(other, Table):
            _check_apart(own, _regions(out), name, _regions(other))
            continue
        other_low, other_high = span_of(other.layout)
        distance = other.address - out.address
        is_alike = not distance and _may_be_one(own, name) and out.layout.matches(other.layout)
        if is_alike and _place_of_index(own, others) == _place_of_index(name, others):
            continue
        if low - other_high < distance < high - other_low and share(_region(out), _region(other)):
            raise ArgumentError(
                f"{argument_name(own)} overlaps {argument_name(name)},"
                f" which starts {distance} bytes from it"
            )


def _place_of_index(name: str, operands: Mapping[str, Array | Table]) -> object:
    index = operands.get(index_of(name))
    return isinstance(index, Array) and (index.address, index.layout.dtype, index.layout.steps)


def _check_table(own: str, out: Table, others: Mapping[str, Array | Table]) -> None:
    if out.first_read_only is not None:
        raise ArgumentError(f"{argument_name(own)}[{out.first_read_only}] is read-only")
    outputs = _regions(out)
    if outputs is None:
        _check_on_the_device(own, out, others)
    _check_apart(own, outputs, own, outputs)
    for name, other in others.items():
        _check_apart(own, outputs, name, _regions(other))


def _check_on_the_device(own: str, out: Table, others: Mapping[str, Array | Table]) -> None:
    """Refuses the overlaps that show even though only the device has the addresses."""
    shape, steps = (
        tuple(x for x in each if isinstance(x, int)) for each in (out.shape, out.strides)
    )
    if not out.problems or 0 in shape:
        return
    if len(shape) == len(steps) == 2:
        _check_entry(own, shape, tuple(x * out.unit for x in steps), out.dtype.size)
    for name, other in others.items() if out.device != NOWHERE else ():
        if isinstance(other, Table) and other.serial == out.serial and not _may_be_one(own, name):
            raise ArgumentError(
                f"{argument_name(own)} overlaps {argument_name(name)}: they are the same Pointers"
            )


@lru_cache(maxsize=32)
def _check_apart(
    own: str, outputs: _RegionsKey | None, name: str, others: _RegionsKey | None
) -> None:
    if outputs is None or others is None:
        return
    ours, rows = Regions(outputs.table(), outputs.element), others.table()
    if name == own:
        for row in np.unique(rows[:, 1:], axis=0).tolist():
            _check_entry(own, tuple(row[:2]), tuple(row[2:]), outputs.element)
    elif _may_be_one(own, name):
        # An entry of C that is its own problem's output counts as empty.
        rows = rows * (rows != ours.rows).any(axis=1, keepdims=True)
    if pair := sharing_pair(ours, None if name == own else Regions(rows, others.element)):
        raise ArgumentError(
            f"{argument_name(own)} overlaps {argument_name(name)}:"
            f" their entries {pair[0]} and {pair[1]} share memory"
        )


def _check_entry(own: str, shape: tuple[int, ...], strides: tuple[int, ...], element: int) -> None:
    if 0 not in shape and _overlaps_itself(shape, strides, element):
        raise ArgumentError(f"an entry of {argument_name(own)}, of shape {shape}, overlaps itself")


def _region(array: Array) -> Region:
    layout = array.layout.stored
    return Region(array.address, layout.shape, layout.strides, layout.dtype.size)


def _regions(operand: Array | Table) -> _RegionsKey | None:
    if operand.device == NOWHERE:
        return None
    if isinstance(operand, Table):
        rows = operand.host_rows
        return None if rows is None else _RegionsKey(rows, len(operand.shape), operand.dtype.size)
    address, shape, strides, element = _region(operand)
    row = np.array([address, *shape, *strides], np.int64)
    return _RegionsKey(Interned.of(row), len(shape), element)


@cached_unless_recorded(1024)
def span_of(layout: Layout) -> tuple[int, int]:
    """The first byte and the end, from the array's address."""
    if 0 in layout.shape:
        return 0, 0
    sizes = layout.stored.shape
    reach = [(size - 1) * stride for size, stride in zip(sizes, layout.strides, strict=True)]
    return sum(x for x in reach if x < 0), sum(x for x in reach if x > 0) + layout.dtype.size


@cached_unless_recorded(1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], element: int) -> bool:
    reach = element
    for stride, size in sorted((abs(x), y) for x, y in zip(strides, shape, strict=True) if y > 1):
        if stride < reach:
            break
        reach += (size - 1) * stride
    else:
        return False  # Each axis steps over all that the smaller strides reach.
    shape, strides = settled((shape, strides))
    # Two elements that meet first differ along some axis. Move both until one's index there is 0.
    return any(
        share(
            Region(0, shape[axis + 1 :], strides[axis + 1 :], element),
            Region(strides[axis], (size - 1, *shape[axis + 1 :]), strides[axis:], element),
        )
        for axis, size in enumerate(shape)
    )
