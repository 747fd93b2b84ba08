"""Finds two strided regions of memory that share a byte, among any number of them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

# For arbitrary strides, deciding this for even one pair is NP-hard.
_EFFORT_FOR_A_PAIR: Any = 10_000
_FAR_FROM_NULL = 2**60


class Region(NamedTuple):
    """An array's memory. The strides and the `element` count bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: int


class Regions(NamedTuple):
    """Many regions. Each int64 row of `rows` is an address, a shape and strides."""

    rows: np.ndarray
    element: int

    def region(self, number: int) -> Region:
        address, *rest = self.rows[number].tolist()
        rank = len(rest) // 2
        return Region(address, tuple(rest[:rank]), tuple(rest[rank:]), self.element)


class _Combs(NamedTuple):
    """Bounds on regions. Each lies from `low` to `high`, and for each of its two `periods`, within
    the first `widths` bytes of each period from `low` on. A period of 0 says nothing."""

    numbers: np.ndarray
    low: np.ndarray
    high: np.ndarray
    periods: np.ndarray
    widths: np.ndarray

    def picked(self, places: Any) -> "_Combs":
        return _Combs(*(x[places] for x in self))


def share(first: Region, second: Region) -> bool:
    try:
        return np.shares_memory(_phantom(first), _phantom(second), max_work=_EFFORT_FOR_A_PAIR)
    except (np.exceptions.TooHardError, OverflowError):
        return False


def sharing_pair(first: Regions, second: Regions | None = None) -> tuple[int, int] | None:
    """The numbers of one region of each that share memory, or of two of the first."""
    ours = _combs(first)
    pairs: Iterator[tuple[int, int]]
    if second is None:
        pairs = ((max(x), min(x)) for x in _suspects(ours, np.arange(len(ours.low))))
    else:
        theirs = _combs(second)
        both = _Combs(*map(np.concatenate, zip(ours, theirs, strict=True)))
        pairs = _suspects(both, np.repeat([0, 1], [len(ours.low), len(theirs.low)]), across=True)
    other = second or first
    return next(((i, j) for i, j in pairs if share(first.region(i), other.region(j))), None)


def _combs(regions: Regions) -> _Combs:
    """The bounds of the regions that are not empty."""
    rank, element = regions.rows.shape[1] // 2, regions.element
    numbers = np.flatnonzero((regions.rows[:, 1 : 1 + rank] > 0).all(axis=1))
    address, shape, strides = np.split(regions.rows[numbers], [1, 1 + rank], axis=1)
    steps = abs(strides) * (shape > 1)
    reach = (shape - 1) * steps
    low, length = address[:, 0] - (reach * (strides < 0)).sum(axis=1), reach.sum(axis=1) + element
    # Slices of a matrix's columns lie apart within its pitch, and interleaved ones within a step.
    pitch = steps.max(axis=1, initial=0)
    row = (reach * (steps < pitch[:, None])).sum(axis=1) + element
    periods = np.stack([pitch, np.gcd.reduce(steps, axis=1)], axis=1)
    widths = np.stack([row, np.full_like(row, element)], axis=1)
    has_gaps = widths < periods
    return _Combs(
        numbers, low, low + length, periods * has_gaps, np.where(has_gaps, widths, length[:, None])
    )


def _suspects(combs: _Combs, sides: np.ndarray, across: bool = False) -> Iterator[tuple[int, int]]:
    """Pairs whose bounds meet. With `across`, one of side 0 and then one of side 1.

    The slices of one matrix all span each other, so they are first parted into groups that cannot
    meet. The time then grows with their number, and not with its square.
    """
    places = np.arange(len(sides))
    groups = _runs(np.zeros_like(places), combs.low, combs.high)
    for level in range(combs.periods.shape[1]):
        is_shared = np.bincount(groups)[groups] > 1
        if across:
            is_shared = np.bincount(groups, sides[places])[groups] % np.bincount(groups)[groups] > 0
        if not is_shared.any():
            return
        places, groups = places[is_shared], groups[is_shared]
        kept, groups = _parted(combs.picked(places), groups, level)
        places = places[kept]
    combs, sides = combs.picked(places), sides[places]
    low, high = _in_one_line(groups, combs.low, combs.high)
    order = np.argsort(low, kind="stable")
    for side in (0, 1) if across else (None,):
        # Of two that meet, one starts within the other.
        outer = order if side is None else order[sides[order] == side]
        inner = order if side is None else order[sides[order] != side]
        first = (
            np.arange(1, len(order) + 1) if side is None else low[inner].searchsorted(low[outer])
        )
        stop = low[inner].searchsorted(high[outer])
        for i in np.flatnonzero(first < stop):
            one, others = combs.picked(outer[i]), combs.picked(inner[first[i] : stop[i]])
            for j in others.numbers[_may_meet(one, others)].tolist():
                if across or j != one.numbers:
                    yield (j, int(one.numbers)) if side else (int(one.numbers), j)


def _parted(combs: _Combs, groups: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits groups by where their members lie within the period that they have in common.

    Returns places and their new groups. One that runs over the period's end is there twice.
    """
    common = np.zeros(groups.max() + 1, np.int64)
    np.gcd.at(common, groups, combs.periods[:, level])
    period = common[groups].clip(min=1)
    is_narrow = combs.widths[:, level] < period
    start = combs.low % period * is_narrow
    end = start + np.minimum(combs.widths[:, level], period)
    wrapped = np.flatnonzero(end > period)
    places = np.concatenate([np.arange(len(groups)), wrapped])
    starts = np.concatenate([start, np.zeros_like(wrapped)])
    return places, _runs(groups[places], starts, np.concatenate([end, (end - period)[wrapped]]))


def _runs(groups: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A new group for each run of intervals, within a group, that has no gap."""
    low, high = _in_one_line(groups, low, high)
    order = np.argsort(low, kind="stable")
    runs = np.zeros_like(order)
    runs[order[1:]] = np.cumsum(low[order[1:]] >= np.maximum.accumulate(high[order[:-1]]))
    return runs


def _in_one_line(groups: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Moves each group's intervals past those of the group before."""
    ends = np.stack([low, high])
    if not groups.any():
        return ends
    return np.asarray(np.sort(ends, axis=None).searchsorted(ends) + groups * ends.size)


def _may_meet(one: _Combs, others: _Combs) -> np.ndarray:
    period = np.gcd(one.periods, others.periods).clip(min=1)
    distance = (others.low - one.low)[:, None] % period
    return np.asarray(((distance < one.widths) | (period - distance < others.widths)).all(axis=1))


def _phantom(region: Region) -> np.ndarray:
    """An array for NumPy to reason about. Its memory is never touched, and may be a card's."""
    interface = {
        "version": 3,
        "data": (region.address + _FAR_FROM_NULL, True),
        "shape": region.shape,
        "strides": region.strides,
        "typestr": f"|V{region.element}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
