"""Walkers number every tile of every problem, and find the tile that has a given number."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Protocol

from gemmgen.dialects import gemm
from gemmgen.dialects.control import IntVariable, repeat_while
from gemmgen.dialects.values import Int
from gemmgen.targets.parts.guards import holds
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scope import Group, Scope

_LARGEST_SIZE = 2**31 - 1


class Crew(Protocol):
    """Threads that walk in step, each looking at one problem: a warp, or one thread alone."""

    size: int

    def lane(self) -> Int: ...

    def fetch(self, value: Int, lane: Int) -> Int:
        """The value as another lane holds it."""

    def broadcast(self, value: Int, lane: Int | int) -> Int:
        """As `fetch`, where all lanes name the same one."""

    def variable(self, initial: Int | int, bits: int = 64) -> IntVariable:
        """A variable that all lanes share, and that is not needed while they work on a tile."""

    def tally(self, condition: Int) -> Int:
        """In how many lanes the condition holds."""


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
    afresh: Callable[[Scope], Scope] = lambda scope: scope,
) -> Walker:
    """The walker that suits the program. A `team` numbers only the tiles of its own crew's worth of
    a table's problems. Each scan passes its scope through `afresh`."""
    gather = scope.program.gather
    if gather is None or gather.uniform:
        return _UniformWalker(scope, order)
    first, stop = Int.of(0), scope.stop("p")
    if team is not None:
        first = team.to(64) * crew.size
        stop = stop.at_most(first + crew.size)
    return _ScanningWalker(scope, gather, crew, order, (first, stop), afresh)


def with_uniform_sizes(scope: Scope) -> Scope:
    gather = scope.program.gather
    return scope.at({}, Group(Int.of(0), gathered_sizes(scope, gather, None))) if gather else scope


def gathered_sizes(scope: Scope, gather: gemm.Gather, problem: Int | None) -> dict[str, Int]:
    """A problem's m, n and k before any split: the smallest that an operand gives."""
    operands = [gemm.operand_of(source) for source in gather.sources]
    sizes = {}
    for axis in "mnk":
        given = [scope.arguments.extent(x, axis, problem) for x in operands if axis in x.axes]
        sizes[axis] = reduce(Int.at_most, given).at_least(0).at_most(_LARGEST_SIZE).to(32)
    return sizes


class _UniformWalker:
    """Every problem has as many tiles, so a division finds the one that holds a number."""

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


class _ScanningWalker:
    """Sums tile counts on the way through a table or offsets, a crew's worth at a time.

    So sizes stay on the device, and no launch has to prepare a prefix sum.
    """

    def __init__(
        self,
        scope: Scope,
        gather: gemm.Gather,
        crew: Crew,
        order: Order,
        problems: tuple[Int, Int],
        afresh: Callable[[Scope], Scope],
    ) -> None:
        self._scope, self._gather, self._crew, self._order = scope, gather, crew, order
        self._scanned, self._stop = map(crew.variable, problems)
        self._reach, self._afresh = crew.variable(0), afresh
        self._covered = crew.variable(0, 32)
        sizes = {axis: IntVariable(0, 32) for axis in "mnk"}
        self._held = _Held(IntVariable(0), IntVariable(0), IntVariable(0, 32), sizes)

    def seek(self, number: Int) -> Int:
        count = self._stop.get()
        with repeat_while(lambda: (number >= self._reach.get()) & (self._scanned.get() < count)):
            self._scan(count)
        return number < self._reach.get()

    def tile(self, number: Int) -> Scope:
        crew, held = self._crew, self._held
        owner = crew.tally(held.stop.get() <= number)
        sizes = {axis: crew.broadcast(size.get(), owner) for axis, size in held.sizes.items()}
        group = Group(crew.broadcast(held.start.get(), owner), sizes)
        problem = self._scope.at({"p": self._scanned.get() - crew.size + owner}, group)
        return self._order.place(problem, number - crew.broadcast(held.first.get(), owner))

    def covered(self) -> Int:
        return self._covered.get()

    def _scan(self, count: Int) -> None:
        crew, held, scope = self._crew, self._held, self._afresh(self._scope)
        wanted = self._scanned.get() + crew.lane()
        problem = wanted.at_most(count - 1)
        group = Group(Int.of(0), gathered_sizes(scope, self._gather, problem))
        if self._gather.split:
            group = self._cut(scope, group, problem)
        exists, own = wanted < count, scope.at({"p": problem}, group)
        for guard in scope.program.guards:
            exists &= holds(guard, own)
        tiles = exists.select(self._order.count(own), 0)
        stop = self._reach.get() + self._running(tiles, Int.__add__)
        held.first.set(stop - tiles)
        held.stop.set(stop)
        held.start.set(group.start)
        for axis, size in group.sizes.items():
            held.sizes[axis].set(size)
        self._reach.set(crew.broadcast(stop, crew.size - 1))
        self._scanned.set(self._scanned.get() + crew.size)

    def _cut(self, scope: Scope, whole: Group, problem: Int) -> Group:
        crew, split, covered = self._crew, self._gather.split, self._covered.get()
        offsets = scope.arguments.array(gemm.operand_of(self._gather.offsets))
        given = Int(offsets.load(offsets.at({"p": problem})))
        end = self._running(
            given.at_most(whole.sizes[split]).at_least(covered).to(32), Int.at_least
        )
        start = crew.lane().equals(0).select(covered, crew.fetch(end, crew.lane() - 1))
        self._covered.set(crew.broadcast(end, crew.size - 1))
        return Group(start, whole.sizes | {split: end - start})

    def _running(self, value: Int, combine: Callable[[Int, Int], Int]) -> Int:
        """Combine each lane's value with those of all lanes before it."""
        lane = self._crew.lane()
        for distance in (1 << bit for bit in range(self._crew.size.bit_length() - 1)):
            earlier = self._crew.fetch(value, lane - distance)
            value = (lane >= distance).select(combine(value, earlier), value)
        return value
