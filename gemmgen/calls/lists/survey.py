"""Reduces the sizes and strides of a call's lists to a signature and a few numbers.

Calls of one signature pass the same checks, and their Problems differ only in those numbers. So the
first of them is made in full, and the others take its Problem with their own numbers put in.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from gemmgen.calls.kinds import kinds_of, may_have_kinds
from gemmgen.calls.lists.columns import ARRAYS, LISTS, Column, Lists, Traits
from gemmgen.calls.lists.members import Member, column_fields, dimensions_of
from gemmgen.calls.overlap import span_of
from gemmgen.model.problem import LARGEST_SIZE, LONGEST_MAPPED_STRIDE, WIDEST_ACCESS, Kind, Problem
from gemmgen.model.quantization import WHOLE
from gemmgen.model.roles import role_of, whole_of

Numbers = tuple[tuple[int, ...], ...]
"""The average m, n and k; the largest; each dimension's one stride in bytes or 0; the Kinds."""

# The traits take as long on arrays as they do on so many entries, of which most are known.
_SHORT = 128
# An entry's traits that no Problem shows. Those that a Problem does come above these.
_IS_EMPTY, _IS_NOT_BY_ROWS, _IS_NOT_BY_COLUMNS, _UNSEEN_BITS = 1, 2, 4, 3
_IS_NEITHER = _IS_NOT_BY_ROWS | _IS_NOT_BY_COLUMNS


class Survey(NamedTuple):
    """What a call's sizes and strides come to.

    `constants` has the one size of each list's each dimension, or else None, and then the one
    stride. `sizes` has m, n and k, with the least, the most and the sum of each.

    For each member, `lows` and `highs` have each entry's first byte and end from its address, which
    are both 0 if it is empty. In a member that `is_plain`, no entry overlaps itself.
    """

    signature: Hashable
    constants: list[int | None]
    sizes: dict[str, tuple[Column, int, int, int]]
    lows: list[Column]
    highs: list[Column]
    is_plain: list[bool]
    has_empty_entries: bool


class Surveyor:
    """Makes the Surveys of calls that have these members.

    Sizes along the `fixed` axes are part of the signature, as the arrays' layouts are.
    """

    def __init__(self, members: Sequence[Member], count: int, is_gated: bool, fixed: set[str]):
        self._count, self._math = count, LISTS if count <= _SHORT else ARRAYS
        self._dimensions = rows = dimensions_of(members)
        self._arrays = [x for x in members if not x.is_list]
        columns = list(column_fields(members))
        self.constant_fields = [names.constant for names, _, _ in columns]
        self._places = [slice(at, at + count * len(x.axes), len(x.axes)) for _, x, at in columns]
        self._units = [x.unit for x, _ in rows]

        # A vector or a number counts as a matrix, by two more columns: of ones and of zeros.
        self._padding = [self._math.words(np.full(count, x, np.int64).tobytes()) for x in (1, 0)]
        self._traits: list[tuple[Traits, list[int], bool]] = []
        for member in (x for x in members if x.is_list):
            own = [at for at, (x, _) in enumerate(rows) if x is member]
            places = [*own, -2, -2][:2] + [*(len(rows) + x for x in own), -1, -1][:2]
            is_halved = is_gated and role_of(member.name).is_before_the_gate
            halved = member.axes.index("n") if is_halved and "n" in member.axes else None
            traits = _traits_of_all(self._math, member.unit, member.dtype.size, halved)
            # No Problem shows how scales and zero points lie.
            self._traits.append((traits, places, not role_of(member.name).part_of))

        self._packed = [at for at, (x, i) in enumerate(rows) if x.packing(i) > 1]
        where = {(x.name, i): at for at, (x, i) in enumerate(rows)}
        self._blocks = [
            (at, where[whole_of(x.name), i], x.block[i])
            for at, (x, i) in enumerate(rows)
            if role_of(x.name).part_of
        ]

        # The last list with an axis is an output if that has it, so n is the output's.
        axes = ["" if role_of(x.name).part_of else x.axes[i] for x, i in rows]
        self._sources = {axis: at for at, axis in enumerate(axes) if axis}
        self._fixed = [at for axis, at in self._sources.items() if axis in fixed]
        wide = [
            is_gated and x.axes[i] == "n" and role_of(x.name).is_before_the_gate for x, i in rows
        ]
        self._peers = [
            (at, source, wide[at] and not wide[source])
            for at, axis in enumerate(axes)
            if (source := self._sources.get(axis, at)) != at
        ]
        self._free = [axis for axis in self._sources if axis not in fixed]

    def survey(self, geometry: bytes) -> Survey | None:
        """The Survey of a call's geometry, or None if its sizes disagree."""
        math = self._math
        columns = [*map(math.words(geometry).__getitem__, self._places)]
        elements = self._in_elements(columns) if self._blocks else columns
        if elements is None:
            return None
        for own, source, is_doubled in self._peers:
            expected = math.doubled(elements[source]) if is_doubled else elements[source]
            if not math.are_equal(elements[own], expected):
                return None
        constants = [*map(math.constant, columns)]
        signature: list[Hashable] = [x is None for x in constants]
        lows, highs, is_plain, every = [], [], [], 0
        for member in self._arrays:
            low, high = span_of(layout := member.layout(geometry))
            signature.append(layout)
            lows.append([low])
            highs.append([high])
            is_plain.append(True)
        for at in self._fixed:
            signature.append(math.key(columns[at]))
        columns += self._padding
        for traits, (rows, length, pitch, step), is_seen in self._traits:
            bits, low, high = traits(columns[rows], columns[length], columns[pitch], columns[step])
            signature.append(is_seen and bits >> _UNSEEN_BITS)
            lows.append(low)
            highs.append(high)
            is_plain.append(bits & _IS_NEITHER != _IS_NEITHER)
            every |= bits
        sizes = {
            x: (elements[y], *math.bounds_and_sum(elements[y])) for x, y in self._sources.items()
        }
        return Survey(
            tuple(signature), constants, sizes, lows, highs, is_plain, bool(every & _IS_EMPTY)
        )

    def _in_elements(self, columns: list[Column]) -> list[Column] | None:
        """The columns, with both elements of a byte counted. None if some blocks do not fit."""
        math, elements = self._math, columns.copy()
        for at in self._packed:
            if 2 * math.bounds_and_sum(columns[at])[1] > LARGEST_SIZE:
                return None
            elements[at] = math.doubled(columns[at])
        for own, whole, side in self._blocks:
            needed = self._padding[0] if side == WHOLE else math.divided_up(elements[whole], side)
            if not math.are_equal(columns[own], needed):
                return None
        return elements

    def numbers(self, survey: Survey, like: Problem, known: Mapping[str, np.ndarray]) -> Numbers:
        """A Survey's Numbers. `like` is a Problem of its signature, whose sizes are `known`."""
        average = {"m": like.m, "n": like.n, "k": like.k}
        most = {"m": like.largest[0], "n": like.largest[1], "k": like.largest_k}
        least = {axis: survey.sizes[axis][1] if axis in survey.sizes else 0 for axis in "mnk"}
        for axis in self._free:
            _, _, most[axis], total = survey.sizes[axis]
            average[axis] = -(-total // self._count)
        strides = survey.constants[len(self._units) :]
        steps = [(x or 0) * unit for x, unit in zip(strides, self._units)]  # noqa: B905
        numbers = (*average.values(),), (*most.values(),), (*steps,)
        if not may_have_kinds([*least.values()], numbers[1]):
            return numbers
        return *numbers, *kinds_of({**known, **{x: survey.sizes[x][0] for x in self._free}})

    def problem(self, like: Problem, *numbers: tuple[int, ...]) -> Problem:
        """`like`, with other Numbers."""
        (m, n, k), largest, steps, *kinds = numbers
        strides: dict[str, list[int]] = {}
        for (member, dimension), step in zip(self._dimensions, steps, strict=True):
            strides.setdefault(member.name, []).extend([step] * bool(member.axes[dimension]))
        placements = []
        for operand, placement in zip(like.spec.operands, like.placements, strict=True):
            given = strides.get(operand.name, placement.strides)
            pairs = zip(placement.strides, given, strict=True)
            own = tuple(None if old is None else new for old, new in pairs)
            placements.append(placement._replace(strides=own))
        return replace(
            like,
            m=m,
            n=n,
            k=k,
            largest=largest[:2],
            largest_k=largest[2],
            placements=tuple(placements),
            kinds=tuple(Kind(*x) for x in kinds),
        )


@cache
def _traits_of_all(math: Lists, unit: int, element: int, halved: int | None) -> Traits:
    return math.for_all(partial(_traits, unit, element, halved))


def _traits(unit: int, element: int, halved: int | None, *numbers: Any) -> tuple[Any, Any, Any]:
    """An entry's bits, its first byte and its end, from its two sizes and its two strides.

    The union of all entries' bits holds whatever `Columns` and the checks ask of a whole table. It
    has no branch on the numbers, so they may be arrays. A gate parts the `halved` dimension.
    """
    sizes, steps = numbers[:2], [x * unit for x in numbers[2:]]
    is_filled = (sizes[0] > 0) & (sizes[1] > 0)
    bits = low = high = 0
    has_gaps = []
    for size, step in zip(sizes, steps, strict=True):
        is_used = is_filled & (size > 1)
        used, reach = step * is_used, (size - 1) * step * is_filled
        low, high = low + reach * (reach < 0), high + reach * (reach > 0)
        has_gaps.append(is_used & (step != element))
        is_unmapped = (used < 0) | (used > LONGEST_MAPPED_STRIDE)
        for flag in (size != 1, size > LARGEST_SIZE, is_used, has_gaps[-1], is_unmapped):
            bits = 2 * bits + flag
        # A length counts only along a dimension in which no entry has gaps.
        for length in (used, size * element * (is_filled ^ has_gaps[-1])):
            bits = WIDEST_ACCESS * bits + _misalignment(length)
    if halved is not None:
        bits = WIDEST_ACCESS * bits + _misalignment(sizes[halved] // 2 * element)
    meets = [is_filled & (sizes[i] > 1) & (steps[i] < sizes[1 - i] * element) for i in (0, 1)]
    unseen = (
        _IS_EMPTY * (is_filled == 0)
        + _IS_NOT_BY_ROWS * (has_gaps[1] | meets[0])
        + _IS_NOT_BY_COLUMNS * (has_gaps[0] | meets[1])
    )
    return bits << _UNSEEN_BITS | unseen, low, high + element * is_filled


def _misalignment(length: Any) -> Any:
    """A bit for each alignment that a length lacks."""
    return (length | -length) & WIDEST_ACCESS - 1
