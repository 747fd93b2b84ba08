"""Clones the epilogue onto the elements of a tile that one thread holds."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, all_of, i32
from gemmgen.passes.tile_program import (
    Access,
    Amax,
    Expression,
    Position,
    Sums,
    TileProgram,
    Uniform,
)
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.expressions import evaluator
from gemmgen.targets.parts.scan import Crew
from gemmgen.targets.parts.scope import Scope

Leaf = Sums | Uniform | Position | Access


def evaluate(
    program: TileProgram, lanes: int, value_of: Callable[[Leaf], ir.Value]
) -> list[ir.Value]:
    """A vector for each write, scale and reduction in turn, given one for all that they depend on.

    fp8 comes and goes as bytes.
    """
    compute = evaluator(lanes, lambda x: value_of(x) if isinstance(x, Leaf) else None)
    return _results(program, compute)


def _results(program: TileProgram, compute: Callable[[Expression], ir.Value]) -> list[ir.Value]:
    return [
        vectors.reinterpret(compute(x.value), types.held(x.access.dtype)) for x in program.results
    ]


class Neighbours(NamedTuple):
    """The lanes that share an amax. Each so many adjacent `lanes` of a crew hold the same rows, so
    many columns apart."""

    crew: Crew
    lanes: int
    spacing: int

    def largest(self, own: Number, block: int) -> Number:
        """The largest value among the lanes that share a block of columns."""
        crew, sharers = self.crew, min(self.lanes, block // self.spacing)
        for distance in (1 << bit for bit in range(sharers.bit_length() - 1)):
            other = crew.fetch(Int(own.bits().value), crew.lane() ^ distance)
            own = own.at_least(Number(other.value).reinterpreted(own.scalar))
        return own


@dataclass(frozen=True)
class Fragment:
    """Elements of a tile: at each column, for each row, a run of adjacent elements across.

    Columns count from `left`. `sums` has a vector in that order for each product. With `last`,
    the tile's last row and column inside the output, the fragment may overhang, and what it
    reads there is meaningless. A lone run that may cross a page has only so many elements `inside`.

    Where an output is quantized, fragments hold whole blocks: one alone, or with those of its
    `neighbours`, whose `left`s follow one another. Or else each amax is among what is `known`.
    """

    rows: Sequence[Int]
    left: Int
    columns: Sequence[int]
    run: int
    sums: Sequence[ir.Value]
    last: tuple[Int, Int] | None = None
    inside: Int | None = None
    neighbours: Neighbours | None = None
    known: Mapping[Expression, ir.Value] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns) * self.run

    def places(self) -> list[tuple[Int, int]]:
        """Each lane's row and column."""
        steps = range(self.run)
        return [(row, start + x) for start in self.columns for row in self.rows for x in steps]

    def unwoven(self, program: TileProgram) -> "Fragment":
        """The fragment in the tile's columns, with each half of a woven gate as a product."""
        if not program.woven:
            return self
        assert self.run % 2 == 0, "a gate and its up are in different threads"
        pair, columns = vectors.separate(self.sums[0], 2), [x // 2 for x in self.columns]
        sums = [pair[x] for x in program.woven]
        shared = self.neighbours and self.neighbours._replace(spacing=self.neighbours.spacing // 2)
        run = self.run // 2
        return Fragment(self.rows, self.left // 2, columns, run, sums, self.last, neighbours=shared)

    def amax(self, values: ir.Value, block: int) -> ir.Value:
        """In each lane, the largest magnitude in its block of so many columns."""
        sizes, places, members = abs(Number(values)), self.places(), defaultdict(list)
        if self.last:
            columns = vectors.from_lanes([i32(column) for _, column in places])
            room = vectors.splat(i32(self.last[1] - self.left), self.size)
            sizes = sizes.where(Number(columns) <= Number(room), 0)
        for lane, (row, column) in enumerate(places):
            members[id(row), column // block].append(lane)
        found = {}
        for key, lanes in members.items():
            own = Number(vectors.lanes_of(sizes.value, lanes))
            while own.value.type.shape[0] > 1:
                even, odd = map(Number, vectors.separate(own.value, 2))
                own = even.at_least(odd)
            own = Number(vectors.lane(own.value, 0))
            found[key] = self.neighbours.largest(own, block) if self.neighbours else own
        return vectors.from_lanes([found[id(row), x // block].value for row, x in places])


class Epilogue:
    """The epilogue of one tile. With `reads_runs`, a run of an input is loaded as one vector.

    `staged` holds the inputs that have been copied nearer.
    """

    def __init__(self, scope: Scope, reads_runs: bool, staged: Mapping[Access, View] = {}) -> None:
        self._scope = scope
        self._reads_runs = reads_runs
        self._windows = {
            x: staged[x.stored].part(x.part) if x.stored in staged else scope.window(x)
            for x in scope.program.reads
        }

    def apply(self, fragment: Fragment, given: Mapping[Access, ir.Value] = {}) -> list[ir.Value]:
        """Results as `evaluate` gives them. The `given` inputs have been read."""
        return _results(self._scope.program, self.evaluator(fragment, given))

    def evaluator(
        self, fragment: Fragment, given: Mapping[Access, ir.Value] = {}
    ) -> Callable[[Expression], ir.Value]:
        """A function that computes any part of the epilogue."""

        def known(each: Expression) -> ir.Value | None:
            if each in fragment.known:
                return fragment.known[each]
            match each:
                case Amax(value, columns):
                    return fragment.amax(compute(value), columns)
                case Sums(product):
                    return fragment.sums[product]
                case Uniform(value):
                    return vectors.splat(self._scope.scalar(value), fragment.size)
                case Position(axis):
                    return self._positions(axis, fragment)
                case Access():
                    return given[each] if each in given else self._read(each, fragment)
            return None

        compute = evaluator(fragment.size, known)
        return compute

    def write_scales(self, fragment: Fragment, results: Sequence[ir.Value]) -> None:
        """Write the scale of each block whose first column the fragment has."""
        program = self._scope.program
        for write, values in zip(program.scales, results[len(program.writes) :], strict=False):
            last = self._scope.last()
            window, block = self._scope.window(write.access), write.access.operand.block_along("n")
            for lane, (row, column) in enumerate(fragment.places()):
                if column % block == 0:
                    place = {"m": row, "n": fragment.left + column}
                    is_first = (fragment.left % block).equals(0)
                    wanted = (row <= last[0]) & (place["n"] <= last[1]) & is_first
                    wanted_and_there = all_of(wanted, window.holds(place))
                    window.store(
                        window.at(place), vectors.lanes_of(values, [lane]), wanted_and_there
                    )

    def _positions(self, axis: str, fragment: Fragment) -> ir.Value:
        program = self._scope.program
        positions = [
            {program.down: row, program.across: fragment.left + column}
            for row, column in fragment.places()
        ]
        return vectors.from_lanes([x.get(axis, Int.of(0)).as_index() for x in positions])

    def _read(self, access: Access, fragment: Fragment) -> ir.Value:
        window, program = self._windows[access], self._scope.program
        width = fragment.run if self._reads_runs and access.unit_axis == program.across else 1

        # Clamping needs no branch. An aligned run that starts inside the operand stays in its page.
        @cache
        def down(row: Int) -> dict[str, Int]:
            return {program.down: row.at_most(fragment.last[0]) if fragment.last else row}

        @cache
        def across(column: int) -> dict[str, Int]:
            place = fragment.left + column
            if fragment.last and (fragment.inside is None or width == 1):
                place = place.at_most(fragment.last[1] & -width)
            return {program.across: place}

        row_start = cache(lambda row: window.at(down(row)))
        column_offset = cache(lambda column: window.offset(across(column)))

        @cache
        def load(row: Int, column: int) -> ir.Value:
            inside = fragment.inside if width > 1 else None
            loaded = window.load(row_start(row) + column_offset(column), width, inside)
            return window.masked(down(row) | across(column), loaded)

        def element(row: Int, column: int) -> ir.Value:
            row = row if program.down in access.axes else fragment.rows[0]
            column = column if program.across in access.axes else 0
            return vectors.lane(load(row, column - column % width), column % width)

        return vectors.from_lanes([element(*place) for place in fragment.places()])
