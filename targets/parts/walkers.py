"""Walkers number every tile of every problem, and find the tile that has a given number."""

from dataclasses import dataclass, replace
from typing import Protocol

from gemmgen.dialects.control import IntVariable, repeat_while
from gemmgen.dialects.values import Int
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scan import Afresh, Crew, Scan, gathered_sizes, running
from gemmgen.targets.parts.scope import Group, Scope


class Walker(Protocol):
    def seek(self, number: Int) -> Int:
        """Move to a tile, never backwards. The result says whether it exists."""

    def tile(self, number: Int) -> Scope:
        """The tile that `seek` has just found."""

    def covered(self) -> Int:
        """Where the last ragged group ends, once `seek` has run out of tiles."""


def make_walker(
    scope: Scope,
    crew: Crew,
    order: Order,
    team: Int | None = None,
    afresh: Afresh = lambda scope: scope,
) -> Walker:
    """The walker that suits the program. A `team` and `afresh` are as for a `Scan`."""
    gather = scope.program.gather
    if gather is None or gather.uniform:
        return _UniformWalker(scope, order)
    return ScanningWalker(Scan(scope, crew, afresh, team), order)


def with_uniform_sizes(scope: Scope) -> Scope:
    gather = scope.program.gather
    return scope.at({}, Group(Int.of(0), gathered_sizes(scope, gather, None))) if gather else scope


class _UniformWalker:
    """The walker where every problem has as many tiles, so that a division finds the one that holds
    a number."""

    def __init__(self, scope: Scope, order: Order) -> None:
        self._scope = with_uniform_sizes(scope)
        self._order = order
        self._tiles_each = order.count(self._scope)

    def seek(self, number: Int) -> Int:
        return number < self._tiles_each * self._scope.stop("p")

    def tile(self, number: Int) -> Scope:
        each = self._tiles_each
        return self._order.place(self._scope.at({"p": number // each}), number % each)

    def covered(self) -> Int:
        return Int.of(0)


class WaveFiller(_UniformWalker):
    """Cuts the elastic tiles of a last wave in pieces, so that all `wave` workers have one."""

    def __init__(self, scope: Scope, order: Order, wave: Int) -> None:
        super().__init__(scope, order)
        problem, down = self._scope, scope.program.down
        tiles = self._tiles_each * scope.stop("p")
        left = (tiles % wave).to(32)
        rows = order.rows(problem).to(32).at_least(1)
        grains = problem.size(down).to(32).divided_up(order.grain) // rows
        self._pieces = (wave // left.at_least(1)).at_most(grains).at_least(1)
        self._whole, self._stop = tiles - left, tiles - left + left * self._pieces

    def seek(self, number: Int) -> Int:
        return number < self._stop

    def tile(self, number: Int) -> Scope:
        late = (number - self._whole).at_least(0).to(32)
        tile = super().tile(number - late + late // self._pieces)
        assert tile.span
        pieces = (number < self._whole).select(1, self._pieces)
        return replace(tile, span=self._order.share(tile.span, late % pieces, pieces))


@dataclass(frozen=True)
class _Held:
    """What one lane knows of its problem. Its tiles are numbered from `first` up to `stop`."""

    first: IntVariable
    stop: IntVariable
    start: IntVariable
    sizes: dict[str, IntVariable]


class ScanningWalker:
    """Sums tile counts on the way through a table or offsets, a crew's worth at a time.

    So sizes stay on the device, and no launch has to prepare a prefix sum.
    """

    def __init__(self, scan: Scan, order: Order) -> None:
        self._scan, self._order, self._reach = scan, order, scan.crew.variable(0)
        sizes = {axis: IntVariable(0, 32) for axis in "mnk"}
        self._held = _Held(IntVariable(0), IntVariable(0), IntVariable(0, 32), sizes)

    def seek(self, number: Int) -> Int:
        with repeat_while(lambda: (number >= self._reach.get()) & self._scan.has_more()):
            self._advance()
        return number < self._reach.get()

    def tile(self, number: Int) -> Scope:
        return self._order.place(*self._find(number))

    def covered(self) -> Int:
        return self._scan.covered.get()

    def _owner(self, number: Int) -> Int:
        """The lane whose problem has the number."""
        return self._scan.crew.tally(self._held.stop.get() <= number)

    def _find(self, number: Int) -> tuple[Scope, Int]:
        """The problem that has the number, and that counted from its first tile."""
        crew, held, owner = self._scan.crew, self._held, self._owner(number)
        sizes = {axis: crew.broadcast(size.get(), owner) for axis, size in held.sizes.items()}
        group = Group(crew.broadcast(held.start.get(), owner), sizes)
        problem = self._scan.scope.at({"p": self._scan.problem_of(owner)}, group)
        return problem, number - crew.broadcast(held.first.get(), owner)

    def _count(self, problem: Scope, exists: Int) -> Int:
        """How many numbers a lane's problem takes."""
        return exists.select(self._order.count(problem), 0)

    def _advance(self) -> None:
        crew, held, (problem, exists) = self._scan.crew, self._held, self._scan.look()
        assert problem.group
        count = self._count(problem, exists)
        stop = self._reach.get() + running(crew, count)
        held.first.set(stop - count)
        held.stop.set(stop)
        held.start.set(problem.group.start)
        for axis, size in problem.group.sizes.items():
            held.sizes[axis].set(size)
        self._reach.set(crew.broadcast(stop, crew.size - 1))
