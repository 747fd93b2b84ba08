"""Reduces a warp's results by shuffles, and joins all warps' in a last launch."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.kernel import Launch
from gemmgen.targets.gpu.geometry import JOINING_THREADS
from gemmgen.targets.gpu.hardware import Entry, Hardware, Warp
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.joining import Team, join
from gemmgen.targets.parts.partials import Partials
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.tail import Share

_WIDEST_TOTAL = 8


class Lanes(NamedTuple):
    """The bits of a lane's number that change its rows, and those that change its columns."""

    down: int
    across: int


class SlabReducer:
    """Reduces one slab, which is a slot's rows by a slot's columns, from its `top` row.

    All lanes call it together. Each of a lane's fragments must have the same columns.
    """

    def __init__(
        self, tile: Scope, every: Sequence[Partials], warp: Warp, lanes: Lanes, top: Int, width: int
    ) -> None:
        self._tile, self._every, self._warp, self._lanes, self._top = tile, every, warp, lanes, top
        self._by_column = {
            id(x): Variable(x.nothing(tile, width))
            for x in every
            if x.reduction.kept != tile.program.down
        }

    def add(self, fragment: Fragment, results: Sequence[ir.Value]) -> None:
        """Reduce a fragment. `results` end with a vector for each reduction."""
        places, last_row = fragment.places(), self._tile.last()[0]
        for partials, values in zip(
            self._every, results[len(results) - len(self._every) :], strict=True
        ):
            values = partials.inside(self._tile, fragment, values)
            rows = [
                vectors.lanes_of(values, [i for i, (own, _) in enumerate(places) if own is row])
                for row in fragment.rows
            ]
            if total := self._by_column.get(id(partials)):
                total.set(partials.combined(total.get(), partials.in_pairs(rows)))
                continue
            for row, own in zip(fragment.rows, rows, strict=True):
                joined = partials.in_pairs(_elements(own))
                self._leave(
                    partials, joined, self._lanes.across, row, fragment.left, row <= last_row
                )

    def finish(self, left: Int, columns: Sequence[int]) -> None:
        """Leave what was reduced down the slab. This lane has those `columns` from the `left`."""
        last_row, lanes, top = self._tile.last()[0], self._lanes, self._top
        for partials in (x for x in self._every if id(x) in self._by_column):
            totals = _elements(self._by_column[id(partials)].get())
            is_kept, is_inside = bool(partials.reduction.kept), top <= last_row
            totals = totals if is_kept else [partials.in_pairs(totals)]
            for column, total in zip(columns, totals, strict=False):
                bits = lanes.down if is_kept else lanes.down | lanes.across
                self._leave(partials, total, bits, top, left + column, is_inside)

    def _leave(
        self, partials: Partials, value: ir.Value, bits: int, row: Int, column: Int, is_inside: Int
    ) -> None:
        """Combine the values of the lanes that differ in some `bits`. The first of them writes."""
        lane = self._warp.lane()
        for bit in (1 << x for x in range(bits.bit_length()) if bits >> x & 1):
            value = partials.combined(value, fetched(self._warp, value, lane ^ bit))
        slots, last_column = partials.of(self._tile), self._tile.last()[1]
        is_writer = (lane & bits).equals(0) & is_inside & (column <= last_column)
        slots.store(slots.at(partials.slot(self._tile, row, column)), value, is_writer)


def joining(hardware: Hardware, every: Sequence[Partials]) -> Entry:
    launch = Launch("join", fields.JOINING_BLOCKS, JOINING_THREADS, JOINING_THREADS * _WIDEST_TOTAL)
    return Entry(launch, partial(_join, hardware, every))


def _join(hardware: Hardware, every: Sequence[Partials], scope: Scope, shared: Pointer) -> None:
    warp = hardware.warp()
    warps = JOINING_THREADS // warp.size

    def pooled(value: ir.Value, is_of_lanes: bool) -> list[ir.Value]:
        if is_of_lanes:
            return [fetched(warp, value, Int.of(x, 32)) for x in range(warp.size)]
        hardware.barrier()
        (shared + hardware.thread() * _WIDEST_TOTAL).store(value, _WIDEST_TOTAL)
        hardware.barrier()
        places = (shared + (warp.lane() + x * warp.size) * _WIDEST_TOTAL for x in range(warps))
        return [x.load(value.type, _WIDEST_TOTAL) for x in places]

    pieces = Share(hardware.block(), scope.arguments.integer(fields.JOINING_BLOCKS))
    join(scope, every, Team(warp, warp.number, warps, pieces, pooled))


def _elements(values: ir.Value) -> list[ir.Value]:
    return [vectors.lanes_of(values, [i]) for i in range(values.type.shape[0])]


def fetched(warp: Warp, values: ir.Value, lane: Int) -> ir.Value:
    """Another lane's vector."""
    scalar = values.type.element_type
    words = vectors.reinterpret(values, types.integer(scalar.width))
    each = (Int(vectors.lane(words, i)) for i in range(values.type.shape[0]))
    return vectors.reinterpret(
        vectors.from_lanes([warp.fetch(x, lane).value for x in each]), scalar
    )
