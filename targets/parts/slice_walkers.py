"""Walkers over the slices of tiles, for split-K.

Where problems have one size, the host says how many slices every tile has. Elsewhere only the
device may know the sizes, so each worker finds the same depth for a slice from all of them. Only
tiles that are deeper are cut, and those have no more slices than there are workers.
"""

from collections.abc import Callable
from typing import Protocol

from gemmgen.dialects.control import IntVariable, repeat_while, when
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.targets.parts.geometry import LEAST_STEPS_IN_A_SLICE
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scan import Afresh, Crew, Scan, running
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.segments import problem_with
from gemmgen.targets.parts.slices import Slice, own_steps
from gemmgen.targets.parts.walkers import ScanningWalker, Walker, make_walker, with_uniform_sizes

_DEPTHS_TRIED = 4


class SliceWalker(Walker, Protocol):
    def slice(self, number: Int) -> Slice:
        """The slice that `seek` has just found."""


def make_slice_walker(
    scope: Scope,
    crew: Crew,
    order: Order,
    afresh: Afresh = lambda scope: scope,
    to_finish: bool = False,
    places: Int | None = None,
) -> SliceWalker:
    """A walker that numbers every slice of every tile; or, `to_finish`, the first of each tile that
    is cut. The workspace has so many `places` for sums, or else one for each worker."""
    if scope.program.has_one_depth:
        return _EvenSlices(make_walker(scope, crew, order), scope, to_finish)
    places = (scope.arguments.integer(fields.WORKERS) if places is None else places).to(32)
    if scope.program.gather and scope.program.gather.uniform:
        return _SegmentSlices(with_uniform_sizes(scope), order, places, to_finish)
    depth = _slice_depth(lambda: Scan(scope, crew, afresh), crew, order, places)
    return _UnevenSlices(Scan(scope, crew, afresh), order, depth, to_finish)


class _EvenSlices:
    """The walker where every tile has as many slices."""

    def __init__(self, tiles: Walker, scope: Scope, to_finish: bool) -> None:
        self._tiles, self._to_finish = tiles, to_finish
        self._count = scope.arguments.integer(fields.SLICES).to(32)
        self.covered = tiles.covered

    def seek(self, number: Int) -> Int:
        return self._tiles.seek(self._place(number) // self._count)

    def tile(self, number: Int) -> Scope:
        return self._tiles.tile(self._place(number) // self._count)

    def slice(self, number: Int) -> Slice:
        place = self._place(number)
        return Slice(place % self._count, self._count, place)

    def _place(self, number: Int) -> Int:
        return number.to(32) * (self._count if self._to_finish else 1)


class _SegmentSlices:
    """The walker where only segments' lengths differ. Their ends are already a running sum, so it
    needs no scan.

    Marks lie at even distances along the steps of all members. A segment with two marks or more has
    a slice for each, which a search finds, and the marks' places. The others come after, whole.
    """

    def __init__(self, scope: Scope, order: Order, places: Int, to_finish: bool) -> None:
        assert scope.group
        self._scope, self._order, self._to_finish = scope, order, to_finish
        self._tiles = order.count(scope).to(32).at_least(1)
        self._each = scope.group.sizes["k"].to(64).divided_up(scope.program.tile["k"])
        self._steps = scope.arguments.integer(fields.MEMBERS) * self._each
        marks = places // self._tiles
        self._distance = self._steps.divided_up(marks.at_least(1)).at_least(LEAST_STEPS_IN_A_SLICE)
        self._marks = self._steps.divided_up(self._distance).at_most(marks).to(32)

    def seek(self, number: Int) -> Int:
        wholes = 0 if self._to_finish else self._scope.stop("p")
        return number < (self._marks.to(64) + wholes) * self._order.count(self._scope)

    def tile(self, number: Int) -> Scope:
        return self._order.place(self._problem(number), number % self._tiles)

    def slice(self, number: Int) -> Slice:
        segment, mark = self._problem(number).segment(), (number // self._tiles).to(32)
        first, stop = (
            (x.to(64) * self._each).divided_up(self._distance).at_most(self._marks).to(32)
            for x in (segment.first, segment.stop)
        )
        count, own = stop - first, mark - first
        is_marked = own.equals(0) if self._to_finish else own.is_in_range(count)
        is_a_mark = mark < self._marks
        among = (count > 1).select((is_a_mark & is_marked).select(count, 0), is_a_mark.select(0, 1))
        place = first * self._tiles + (number % self._tiles).to(32) * count + own
        return Slice((among > 1).select(own, 0), among.to(32), (among > 1).select(place, 0))

    def covered(self) -> Int:
        return Int.of(0)

    def _problem(self, number: Int) -> Scope:
        scope, mark = self._scope, number // self._tiles
        assert scope.program.gather
        problem = IntVariable(mark - self._marks, 32)
        with when(mark < self._marks):
            member = mark * self._distance // self._each
            problem.set(problem_with(scope.arguments, scope.program.gather, member))
        return scope.at({"p": problem.get()})


class _UnevenSlices(ScanningWalker):
    """The walker where sizes differ. A second running sum gives each problem that is cut its places
    in the workspace."""

    def __init__(self, scan: Scan, order: Order, depth: Int, to_finish: bool) -> None:
        super().__init__(scan, order)
        self._depth, self._to_finish = scan.crew.variable(depth, 32), to_finish
        self._taken, self._first_place = scan.crew.variable(0, 32), IntVariable(0, 32)

    def tile(self, number: Int) -> Scope:
        problem, inner = self._find(number)
        each = 1 if self._to_finish else self._slices(problem)
        return self._order.place(problem, inner.to(32) // each)

    def slice(self, number: Int) -> Slice:
        problem, inner = self._find(number)
        count = self._slices(problem)
        inner = inner.to(32) * (count if self._to_finish else 1)
        first = self._scan.crew.broadcast(self._first_place.get(), self._owner(number))
        return Slice(inner % count, count, first + inner)

    def _slices(self, problem: Scope) -> Int:
        return _steps(problem).divided_up(self._depth.get()).at_least(1)

    def _count(self, problem: Scope, exists: Int) -> Int:
        crew = self._scan.crew
        tiles, slices = super()._count(problem, exists), self._slices(problem)
        cut = (slices > 1).select(tiles, 0)
        places = cut.to(32) * slices
        stop = self._taken.get() + running(crew, places)
        self._first_place.set(stop - places)
        self._taken.set(crew.broadcast(stop, crew.size - 1))
        return cut if self._to_finish else tiles * slices


def _steps(problem: Scope) -> Int:
    return own_steps(problem, None)[1]


def _slice_depth(scan: Callable[[], Scan], crew: Crew, order: Order, places: Int) -> Int:
    """The most steps in a slice. Tiles that are too short to cut end soon, and do not count.

    With 1/n of all steps in a slice, fewer than n tiles are cut, and each adds at most one slice to
    n. That gives an n that is sure to fit in the `places`. A few larger ones are then tried, since
    the call takes as long as its deepest slice.
    """

    def totals(count: int, of: Callable[[Int], list[Int]]) -> list[Int]:
        problems, sums = scan(), [IntVariable(0) for _ in range(count)]
        with repeat_while(problems.has_more):
            problem, exists = problems.look()
            steps = _steps(problem)
            tiles = (exists & (steps > LEAST_STEPS_IN_A_SLICE)).select(order.count(problem), 0)
            for total, each in zip(sums, of(steps), strict=True):
                total.set(total.get() + tiles * each)
        return [crew.broadcast(running(crew, x.get()), crew.size - 1) for x in sums]

    tiles, work = totals(2, lambda steps: [Int.of(1), steps])

    def depth_for(shares: Int) -> Int:
        # No problem has 2^30 steps, so rounding up by a depth stays within 32 bits.
        return work.divided_up(shares).at_least(LEAST_STEPS_IN_A_SLICE).at_most(2**30).to(32)

    sure = (places - tiles).at_least(places // 2)
    best = IntVariable(depth_for(sure), 32)
    with when((tiles < places) & (best.get() > LEAST_STEPS_IN_A_SLICE)):
        tried = range(1, _DEPTHS_TRIED + 1)
        depths = [depth_for(sure + (places - sure) * i // _DEPTHS_TRIED) for i in tried]
        needed = totals(len(depths), lambda steps: [steps.divided_up(x) for x in depths])
        for depth, slices in zip(depths, needed, strict=True):
            best.set((slices <= places).select(depth, best.get()))
    return best.get()
