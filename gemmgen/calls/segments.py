"""The rules of calls whose problems each add up a segment of the products."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from gemmgen.arrays.array import CPU, Array
from gemmgen.arrays.table import Table
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.indices import Limit, check_index
from gemmgen.calls.shapes import Shape, check_size
from gemmgen.calls.table_shapes import Known, known_sizes
from gemmgen.model import fields
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import LARGEST_SIZE
from gemmgen.model.roles import role_of

T = TypeVar("T")

SHORTEST_STEP = 4
"""The shortest step along k. A kernel counts a segment's steps in 32 bits."""


def segment_count(shape: Shape) -> int:
    if len(shape) != 1:
        raise ArgumentError(f"segments has shape {shape}; it must be 1-D")
    check_size("the length of segments", shape[0])
    return shape[0]


def factors_and_others(operands: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """The operands with an entry for each product, and those with one for each segment."""
    factors = {name: x for name, x in operands.items() if role_of(name).is_of_a_factor}
    return factors, {name: x for name, x in operands.items() if name not in factors}


def joined_depths(
    members: int, among: int, k: int, largest_k: int
) -> tuple[int, int, list[tuple[str, int]]]:
    """The average and the largest k where so many `members` are shared `among` problems, given
    those of one product; and the fields that say how."""
    if members * (k // SHORTEST_STEP + 1) > LARGEST_SIZE:
        raise ArgumentError(
            f"{members} products with a k of {k} are to be added up;"
            f" their number times (k + {SHORTEST_STEP}) must be under 2**33"
        )
    average = min(-(-members * k // max(among, 1)), LARGEST_SIZE)
    values = [(fields.MEMBERS, members), (fields.MEMBER_K, k)]
    return average, min(members * largest_k, LARGEST_SIZE), values


def segment_sizes(
    tables: Mapping[str, TableLayout], count: int, is_uniform: bool, is_gated: bool
) -> Known:
    """As `known_sizes`, but with each segment's m and n, and each product's k."""
    factors, others = factors_and_others(tables)
    if not factors["a"].problems:
        raise ArgumentError("a has no entries; with segments, it needs one at least")
    each = known_sizes(factors, factors["a"].problems, is_uniform, is_gated)
    sums = known_sizes(others, count, is_uniform, is_gated)
    for axis in "mn" if is_uniform else "":
        if (sums.setdefault(axis, np.full(count, each[axis][0])) != each[axis][0]).any():
            raise ArgumentError(
                f"{axis} is {each[axis][0]} in the products, but {sums[axis][0]} in the segments"
            )
    return sums | {axis: x for axis, x in each.items() if axis == "k"}


def check_members(tables: Mapping[str, TableLayout], ends: np.ndarray, is_gated: bool) -> None:
    """Refuses a product that does not have its segment's shape."""
    factors, others = factors_and_others(tables)
    each = known_sizes(factors, factors["a"].problems, False, is_gated)
    sums = known_sizes(others, len(ends), False, is_gated)
    owners = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
    for axis in (x for x in "mn" if x in each and x in sums):
        for i in np.flatnonzero(each[axis][: len(owners)] != sums[axis][owners])[:1]:
            raise ArgumentError(
                f"{axis} is {each[axis][i]} in product {i},"
                f" but {sums[axis][owners[i]]} in its segment, {owners[i]}"
            )


def result_shapes(inputs: Mapping[str, Array | Table], is_gated: bool) -> list[Shape]:
    """Each segment's output shape: C's, the one that all products share, or its first product's."""
    ends = inputs["segments"]
    assert isinstance(ends, Array)
    count = segment_count(ends.layout.shape)
    factors, others = factors_and_others(
        {name: x.layout for name, x in inputs.items() if isinstance(x, Table)}
    )
    members = factors["a"].problems
    each = known_sizes(factors, members, False, is_gated)
    sums = known_sizes({x: y for x, y in others.items() if x == "c"}, count, False, is_gated)
    for axis in (x for x in "mn" if x not in sums):
        if len(np.unique(each[axis])) == 1 or not members:
            sums[axis] = np.full(count, each[axis].max(initial=0))
        elif ends.device != CPU:
            raise ArgumentError(
                f"out is None, but the products differ in {axis}, and only the device knows their"
                " segments; give out or c"
            )
        else:
            given = ends.library.download(ends.owner)
            check_index("segments", given, Limit("", members))
            for i in np.flatnonzero(np.diff(given, prepend=0) == 0)[:1]:
                raise ArgumentError(
                    f"out is None, but segment {i} is empty, so it has no shape; give out or c"
                )
            sums[axis] = each[axis][given - 1]
    return list(zip(sums["m"].tolist(), sums["n"].tolist(), strict=True))
