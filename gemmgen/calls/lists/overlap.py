"""Refuses a warm call whose outputs overlap. Most lists are soon seen to lie far apart."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmgen.arrays.array import Array, alignment_of
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.calls.lists.columns import ARRAYS, LISTS, Column
from gemmgen.calls.lists.members import Member
from gemmgen.calls.lists.survey import Survey
from gemmgen.calls.overlap import check_outputs

_SHORT = 16
_BELOW_ALL_MEMORY = -(2**62)


class Spans(NamedTuple):
    """Each entry's first byte and end, from its address.

    They tell nothing unless the outputs `are_plain`. Where C `is_like_d`, its entries may be the
    output's own.
    """

    lows: Column
    highs: Column
    are_plain: bool
    is_like_d: bool


class Overlaps:
    """Checks the outputs among the `members` that the caller gives and the `tables` of Pointers."""

    def __init__(self, members: Sequence[Member], tables: Mapping[str, Table], call: Call) -> None:
        self._members, self._place = members, (call.device, call.library)
        self._outputs = outputs = call.problem.spec.written
        self._math = LISTS if call.problem.count <= _SHORT else ARRAYS
        self._entries = members[-1].entries.stop
        lists = {x.name: x for x in members if x.is_list}
        self._c, self._d = lists.get("c"), lists.get("d")
        read = [x for x in members if x.name not in outputs]
        self._written = slice(len(read), len(members))

        # A Pointers' entries join in with an address of 0. Its inputs go first, its outputs last.
        seen = {x: _spans_of(y) for x, y in tables.items() if y.host_rows is not None}
        sides = [[y for x, y in seen.items() if (x in outputs) == side] for side in (False, True)]
        self._lows, self._highs = (
            [[self._math.words(x[end].tobytes()) for x in side] for side in sides] for end in (0, 1)
        )
        self._zeros = [[0] * call.problem.count * len(side) for side in sides]
        self._inputs = len(self._zeros[0]) + (read[-1].entries.stop if read else 0)

    def spans(self, survey: Survey, geometry: bytes) -> Spans:
        given, joined, c, d = len(self._members), self._math.joined, self._c, self._d
        return Spans(
            joined(self._lows[0] + survey.lows[:given] + self._lows[1]),
            joined(self._highs[0] + survey.highs[:given] + self._highs[1]),
            all(survey.is_plain[self._written]),
            bool(c and d and c.own(geometry) == d.own(geometry)),
        )

    def check(
        self, spans: Spans, geometry: bytes, addresses: list[int], tables: Mapping[str, Table]
    ) -> None:
        places, c, d = addresses[: self._entries], self._c, self._d
        if spans.is_like_d and c and d and places[c.entries] == places[d.entries]:
            places[c.entries] = [_BELOW_ALL_MEMORY] * len(places[c.entries])
        places = self._zeros[0] + places + self._zeros[1]
        if spans.are_plain and self._math.are_apart(places, spans.lows, spans.highs, self._inputs):
            return
        # Entries whose spans meet may still interleave.
        operands = {x.name: self._operand(x, geometry, addresses[x.entries]) for x in self._members}
        operands |= tables
        outputs = {name: operands.pop(name) for name in self._outputs if name in operands}
        check_outputs(outputs, operands)

    def _operand(self, member: Member, geometry: bytes, addresses: list[int]) -> Array | Table:
        if not member.is_list:
            layout = member.layout(geometry)._replace(alignment=alignment_of(*addresses))
            return Array(layout, addresses[0], *self._place, None)
        shapes, strides = (
            tuple(np.frombuffer(x, np.int64).reshape(len(addresses), len(member.axes)).T)
            for x in member.own(geometry)
        )
        columns = np.array(addresses), 0, shapes, strides
        return Table(member.dtype, len(addresses), *columns, member.unit, *self._place)


def _spans_of(table: Table) -> np.ndarray:
    assert table.host_rows is not None
    rows = table.host_rows.values.reshape(table.problems, -1)
    start, sizes, strides = np.split(rows, [1, 1 + len(table.shape)], axis=1)
    reach = (sizes - 1) * strides
    ends = np.stack([reach.clip(max=0).sum(1), reach.clip(min=0).sum(1) + table.dtype.size])
    return np.asarray(start[:, 0] + ends * sizes.all(axis=1))
