"""Arithmetic on a number for each entry of a list.

A NumPy call takes a microsecond or more, and one of Python's builtins 30 ns for each entry. So a
short list's columns are lists, and a long one's are arrays.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from itertools import chain
from operator import add, eq, le, or_
from typing import Any

import numpy as np

Column = Any
Traits = Callable[..., tuple[Any, Any, Any]]
"""From an entry's numbers, or from arrays of all entries': some bits, and two more numbers."""


class Lists:
    """The operations on columns, for those that are Python's lists."""

    are_equal: Callable[[Column, Column], bool] = staticmethod(eq)

    def words(self, data: bytes) -> Column:
        return memoryview(data).cast("q").tolist()

    def constant(self, column: Column) -> int | None:
        return column[0] if column.count(column[0]) == len(column) else None

    def doubled(self, column: Column) -> Column:
        return [2 * x for x in column]

    def divided_up(self, column: Column, divisor: int) -> Column:
        return column if divisor == 1 else [-(-x // divisor) for x in column]

    def bounds_and_sum(self, column: Column) -> tuple[int, int, int]:
        return min(column), max(column), sum(column)

    def key(self, column: Column) -> Any:
        return tuple(column)

    def joined(self, columns: Iterable[Column]) -> Column:
        return [*chain.from_iterable(columns)]

    def for_all(self, traits: Traits) -> Traits:
        """Returns `traits` for whole columns, which gives the union of the bits and two columns."""
        # Entries come back far more often than whole lists do.
        of_one = lru_cache(4096)(traits)

        def of_all(*columns: Column) -> tuple[int, Column, Column]:
            bits, first, second = zip(*map(of_one, *columns))  # noqa: B905
            return reduce(or_, bits), first, second

        return of_all

    def are_apart(self, places: Sequence[int], lows: Column, highs: Column, inputs: int) -> bool:
        """Whether the outputs' spans meet neither each other nor the first `inputs` spans.

        Where outputs are apart, an input meets one if more of them start before its end than end by
        its start.
        """
        lows, highs = [*map(add, places, lows)], [*map(add, places, highs)]
        starts, ends = sorted(lows[inputs:]), sorted(highs[inputs:])
        for low, high in zip(lows[:inputs], highs):  # noqa: B905
            if bisect_left(starts, high) > bisect_right(ends, low):
                return False
        return all(map(le, ends, starts[1:]))


class Arrays(Lists):
    """The same operations as in Lists, for columns that are NumPy's arrays."""

    are_equal = staticmethod(np.array_equal)

    def words(self, data: bytes) -> Column:
        return np.frombuffer(data, np.int64)

    def constant(self, column: Column) -> int | None:
        return None if np.count_nonzero(column != column[0]) else int(column[0])

    def doubled(self, column: Column) -> Column:
        return 2 * column

    def divided_up(self, column: Column, divisor: int) -> Column:
        return -(-column // divisor)

    def bounds_and_sum(self, column: Column) -> tuple[int, int, int]:
        return int(column.min()), int(column.max()), int(column.sum())

    def key(self, column: Column) -> Any:
        return column.tobytes()

    def joined(self, columns: Iterable[Column]) -> Column:
        return np.concatenate([*columns])

    def for_all(self, traits: Traits) -> Traits:
        def of_all(*columns: Column) -> tuple[int, Column, Column]:
            bits, first, second = traits(*columns)
            return int(np.bitwise_or.reduce(bits)), first, second

        return of_all

    def are_apart(self, places: Sequence[int], lows: Column, highs: Column, inputs: int) -> bool:
        addresses = np.fromiter(places, np.int64, len(places))
        lows, highs = addresses + lows, addresses + highs
        starts, ends = np.sort(lows[inputs:]), np.sort(highs[inputs:])
        meets = starts.searchsorted(highs[:inputs]) > ends.searchsorted(lows[:inputs], "right")
        return not (meets.any() or (ends[:-1] > starts[1:]).any())


LISTS, ARRAYS = Lists(), Arrays()
