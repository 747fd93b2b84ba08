"""The launch that joins the tiles' partial reductions, and writes the reduced outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, Variable, loop, repeat_while, when
from gemmgen.dialects.values import Int
from gemmgen.model.dtypes import DType
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.partials import Partials
from gemmgen.targets.parts.scan import Crew
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.tail import Share
from gemmgen.targets.parts.walkers import make_walker, with_uniform_sizes

_LOADS_IN_FLIGHT = 4


class Team(NamedTuple):
    """So many `crews` that work on one piece together, of which this is the `member`.

    `pooled` gives a lane the values of its like in every crew, or of all lanes in its own.
    """

    crew: Crew
    member: Int
    crews: int
    pieces: Share
    pooled: Callable[[ir.Value, bool], Sequence[ir.Value]]


@dataclass(frozen=True)
class _Pieces(Order):
    """Numbers a problem's pieces, each with a `width` of the `kept` axis. With none it is one
    piece."""

    kept: str = ""
    width: int = 1

    def count(self, problem: Scope) -> Int:
        return problem.size(self.kept).divided_up(self.width) if self.kept else Int.of(1)

    def place(self, problem: Scope, number: Int) -> Scope:
        return problem.at({"piece": number})


def join(scope: Scope, every: Sequence[Partials], team: Team) -> None:
    for partials in every:
        if partials.reduction.kept:
            _join_lines(scope, partials, team)
        else:
            with when(team.pieces.first.equals(0)):
                _join_all(scope, partials, team)


def _join_lines(scope: Scope, partials: Partials, team: Team) -> None:
    """Join a reduction that keeps an axis. Each lane has a row or a column, and the crews share its
    slots."""
    kept, crew, access = partials.reduction.kept, team.crew, partials.reduction.access
    walker, along = make_walker(scope, crew, _Pieces(kept=kept, width=crew.size)), "mn".strip(kept)
    number = IntVariable(team.pieces.first)
    with repeat_while(lambda: walker.seek(number.get())):
        problem = walker.tile(number.get())
        place, size = problem.indices["piece"] * crew.size + crew.lane(), problem.size(kept)
        slots = partials.of(problem).moved({kept: place.at_most(size - 1)})
        total = _Total(scope, partials)
        total.add(slots, along, Share(team.member, team.crews), partials.counts(problem)[along])
        joined = partials.in_pairs(team.pooled(total.value.get(), False))
        with when(team.member.equals(0) & (place < size)):
            _store(problem.whole(access), {kept: place}, joined)
        number.set(number.get() + team.pieces.step)
    if kept == scope.program.packed_axis:
        output = scope.arguments.array(access.operand, access.index).part(access.part)
        threads, stop = team.crews * crew.size, scope.arguments.size(access.operand, kept)
        own = team.pieces.first.to(64) * threads + team.member * crew.size + crew.lane()
        with loop(own + walker.covered(), stop, team.pieces.step * threads) as place:
            _store(output, {kept: place}, partials.nothing(scope))


def _join_all(scope: Scope, partials: Partials, team: Team) -> None:
    program, crew, access = scope.program, team.crew, partials.reduction.access
    total, down, across = _Total(scope, partials), program.down, program.across
    assert program.gather
    if program.gather.uniform:
        # All problems' slots adjoin, and there may be millions of problems.
        first = with_uniform_sizes(scope).at({"p": Int.of(0)})
        counts, own = partials.counts(first), team.member * crew.size + crew.lane()
        count = counts["m"] * counts["n"] * scope.stop("p")
        total.add(partials.of(first), across, Share(own, team.crews * crew.size), count)
    else:
        walker, number = make_walker(scope, crew, _Pieces()), IntVariable(team.member)
        with repeat_while(lambda: walker.seek(number.get())):
            problem = walker.tile(number.get())
            counts = partials.counts(problem)
            with loop(crew.lane(), counts[down], crew.size) as row:
                slots = partials.of(problem).moved({down: row})
                total.add(slots, across, Share(Int.of(0), 1), counts[across])
            number.set(number.get() + team.crews)
    joined = total.value.get()
    for is_of_lanes in (False, True):
        joined = partials.in_pairs(team.pooled(joined, is_of_lanes))
    with when(team.member.equals(0) & crew.lane().equals(0)):
        _store(scope.arguments.array(access.operand).part(access.part), {}, joined)


class _Total:
    """A running total. One of float32 is kept in float64, since it may take very many terms."""

    def __init__(self, scope: Scope, partials: Partials) -> None:
        is_single = partials.reduction.access.dtype == DType.FLOAT32
        self._scalar = types.element(DType.FLOAT64) if is_single else partials.element
        self._partials, self._nothing = partials, partials.nothing(scope)
        self.value = Variable(vectors.convert(self._nothing, self._scalar))

    def add(self, slots: View, axis: str, share: Share, stop: Int) -> None:
        with loop(share.first.to(64), stop, share.step * _LOADS_IN_FLIGHT) as first:
            terms = []
            for place in (first + share.step * i for i in range(_LOADS_IN_FLIGHT)):
                loaded = slots.load(slots.at({axis: place.at_most(stop - 1)}), 1)
                terms.append(arith.select((place < stop).value, loaded, self._nothing))
            term = vectors.convert(self._partials.in_pairs(terms), self._scalar)
            self.value.set(self._partials.combined(self.value.get(), term))


def _store(output: View, position: dict[str, Int], value: ir.Value) -> None:
    rounded = vectors.convert(value, types.element(output.dtype))
    output.store(output.at(position), rounded, output.holds(position))
