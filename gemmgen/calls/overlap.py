"""Refuses an output that is read-only, or provably overlaps itself or another operand."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.array import NOWHERE, Array, Layout
from gemmgen.arrays.interned import Interned
from gemmgen.arrays.table import Table
from gemmgen.calls.names import argument_name
from gemmgen.model.errors import ArgumentError

# Deciding overlap is NP-hard, and interleaved tables have a pair for every two entries.
_EFFORT_FOR_A_PAIR: Any = 10_000
_MOST_PAIRS = 2_000
_FAR_FROM_NULL = 2**60


class _Region(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: int


class _Regions(NamedTuple):
    """Many regions, hashable. Each int64 row of `rows` is an address, a shape and strides."""

    rows: Interned
    rank: int
    element: int

    def table(self) -> np.ndarray:
        return self.rows.values.reshape(-1, 1 + 2 * self.rank)

    def region(self, number: int) -> _Region:
        address, *rest = self.table()[number].tolist()
        return _Region(address, tuple(rest[: self.rank]), tuple(rest[self.rank :]), self.element)

    def spans(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The numbers of the regions that are not empty, and each one's first and end byte."""
        table = self.table()
        numbers = np.flatnonzero((table[:, 1 : 1 + self.rank] > 0).all(axis=1))
        address, shape, strides = np.split(table[numbers], [1, 1 + self.rank], axis=1)
        reach = (shape - 1) * strides
        low, high = reach.clip(max=0).sum(axis=1), reach.clip(min=0).sum(axis=1) + self.element
        return numbers, address[:, 0] + low, address[:, 0] + high


def check_outputs(
    outputs: Mapping[str, Array | Table], inputs: Mapping[str, Array | Table]
) -> None:
    """The first output may be C."""
    for name, out in outputs.items():
        if isinstance(out, Table):
            _check_table(name, out, inputs)
        else:
            _check_array(name, out, inputs)
        inputs = {**inputs, name: out}


def check_own_elements(name: str, out: Layout) -> None:
    if 0 not in out.shape and _overlaps_itself(out.shape, out.strides, out.dtype.size):
        raise ArgumentError(f"{argument_name(name)} overlaps itself: it is {out.outline()}")


def _check_array(own: str, out: Array, others: Mapping[str, Array | Table]) -> None:
    if not out.writable:
        raise ArgumentError(f"{argument_name(own)} is read-only")
    low, high = _span(out.layout)
    if low == high:
        return
    check_own_elements(own, out.layout)
    for name, other in others.items() if out.device != NOWHERE else ():
        if isinstance(other, Table):
            _check_apart(own, _regions(out), name, _regions(other))
            continue
        other_low, other_high = _span(other.layout)
        distance = other.address - out.address
        if low - other_high < distance < high - other_low and _share(_region(out), _region(other)):
            if (own, name) == ("d", "c") and not distance and out.layout.matches(other.layout):
                continue
            raise ArgumentError(
                f"{argument_name(own)} overlaps {argument_name(name)},"
                f" which starts {distance} bytes from it"
            )


def _check_table(own: str, out: Table, others: Mapping[str, Array | Table]) -> None:
    if out.first_read_only is not None:
        raise ArgumentError(f"{argument_name(own)}[{out.first_read_only}] is read-only")
    outputs = _regions(out)
    _check_apart(own, outputs, own, outputs)
    for name, other in others.items():
        _check_apart(own, outputs, name, _regions(other))


@lru_cache(maxsize=32)
def _check_apart(own: str, outputs: _Regions | None, name: str, others: _Regions | None) -> None:
    if outputs is None or others is None:
        return
    out = argument_name(own)
    if name == own:
        for shape_and_strides in np.unique(outputs.table()[:, 1:], axis=0).tolist():
            shape, strides = tuple(shape_and_strides[:2]), tuple(shape_and_strides[2:])
            if 0 not in shape and _overlaps_itself(shape, strides, outputs.element):
                raise ArgumentError(f"an entry of {out}, of shape {shape}, overlaps itself")
    is_same = np.zeros(len(others.table()), bool)
    if name == own or (own, name) == ("d", "c"):
        is_same = (outputs.table() == others.table()).all(axis=1)
    for i, j in _suspects(outputs, others, is_same):
        if _share(outputs.region(i), others.region(j)):
            raise ArgumentError(
                f"{out} overlaps {argument_name(name)}: their entries {i} and {j} share memory"
            )


def _suspects(
    outputs: _Regions, others: _Regions, is_same: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Pairs whose spans meet: all that start at one byte, and then as many more as is quick."""
    numbers, low, high = outputs.spans()
    other_numbers, other_low, other_high = others.spans()
    order = np.argsort(low, kind="stable")
    numbers, low, high = numbers[order], low[order], high[order]

    def pairs(first: np.ndarray, stop: np.ndarray) -> Iterator[tuple[int, int]]:
        # An entry that is the output of its own problem meets that one, and may.
        for position in np.flatnonzero(stop - first > is_same[other_numbers]):
            j = int(other_numbers[position])
            met = numbers[first[position] : stop[position]].tolist()
            yield from ((i, j) for i in met if i != j or not is_same[j])

    yield from pairs(low.searchsorted(other_low), low.searchsorted(other_low, "right"))
    reached = np.maximum.accumulate(high).searchsorted(other_low, "right")
    yield from islice(pairs(reached, low.searchsorted(other_high)), _MOST_PAIRS)


def _region(array: Array) -> _Region:
    return _Region(array.address, array.layout.shape, array.layout.strides, array.layout.dtype.size)


def _regions(operand: Array | Table) -> _Regions | None:
    if operand.device == NOWHERE:
        return None
    if isinstance(operand, Table):
        rows = operand.host_rows
        return None if rows is None else _Regions(rows, len(operand.shape), operand.dtype.size)
    address, shape, strides, element = _region(operand)
    row = np.array([address, *shape, *strides], np.int64)
    return _Regions(Interned.of(row), len(shape), element)


@lru_cache(maxsize=1024)
def _span(layout: Layout) -> tuple[int, int]:
    """The first byte and the end, from the array's address."""
    if 0 in layout.shape:
        return 0, 0
    reach = [(size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)]
    return sum(x for x in reach if x < 0), sum(x for x in reach if x > 0) + layout.dtype.size


@lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], element: int) -> bool:
    # Two elements that meet first differ along some axis. Move both until one's index there is 0.
    return any(
        _share(
            _Region(0, shape[axis + 1 :], strides[axis + 1 :], element),
            _Region(strides[axis], (size - 1, *shape[axis + 1 :]), strides[axis:], element),
        )
        for axis, size in enumerate(shape)
    )


def _share(first: _Region, second: _Region) -> bool:
    try:
        return np.shares_memory(_phantom(first), _phantom(second), max_work=_EFFORT_FOR_A_PAIR)
    except (np.exceptions.TooHardError, OverflowError):
        return False


def _phantom(region: _Region) -> np.ndarray:
    """An array for NumPy to reason about. Its memory is never touched, and may be a card's."""
    interface = {
        "version": 3,
        "data": (region.address + _FAR_FROM_NULL, True),
        "shape": region.shape,
        "strides": region.strides,
        "typestr": f"|V{region.element}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
