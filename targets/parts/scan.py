"""Reads the sizes of a batch's problems in the kernel, a crew's worth at a time."""

from collections.abc import Callable
from functools import reduce
from typing import Protocol

from gemmgen.dialects import gemm
from gemmgen.dialects.control import IntVariable
from gemmgen.dialects.values import Int
from gemmgen.model import fields
from gemmgen.model.problem import LARGEST_SIZE
from gemmgen.targets.parts.guards import holds
from gemmgen.targets.parts.scope import Group, Scope
from gemmgen.targets.parts.segments import Segment

Afresh = Callable[[Scope], Scope]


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


def running(crew: Crew, value: Int, combine: Callable[[Int, Int], Int] = Int.__add__) -> Int:
    """Combine each lane's value with those of all lanes before it."""
    lane = crew.lane()
    for distance in (1 << bit for bit in range(crew.size.bit_length() - 1)):
        earlier = crew.fetch(value, lane - distance)
        value = (lane >= distance).select(combine(value, earlier), value)
    return value


def gathered_sizes(scope: Scope, gather: gemm.Gather, problem: Int | None) -> dict[str, Int]:
    """A problem's m, n and k before any split: the smallest that an operand gives."""
    operands = [gemm.operand_of(source) for source in gather.sources]
    has_own_members = gather.has_ends and not gather.uniform
    if has_own_members:
        operands = [x for x in operands if not x.is_of_a_factor]
    elif gather.has_ends:
        problem = None  # A factor's table has no entry of that number.
    sizes = {}
    for axis in "mn" if has_own_members else "mnk":
        given = [
            scope.arguments.extent(x, axis, problem)
            for x in operands
            if axis in x.axes and not x.repeats_along(axis)
        ]
        sizes[axis] = reduce(Int.at_most, given).at_least(0).at_most(LARGEST_SIZE).to(32)
    if has_own_members:
        assert problem is not None
        sizes["k"] = Segment(scope.arguments, gather, problem, sizes).total()
    return sizes


class Scan:
    """One pass through a table or offsets. A `team` takes only its own crew's worth of a table.
    Each look passes the scope through `afresh`."""

    def __init__(self, scope: Scope, crew: Crew, afresh: Afresh, team: Int | None = None) -> None:
        assert scope.program.gather
        self.scope, self.crew = scope, crew
        self._gather, self._afresh = scope.program.gather, afresh
        first, stop = Int.of(0), scope.stop("p")
        if team is not None:
            first = team.to(64) * crew.size
            stop = stop.at_most(first + crew.size)
        self._scanned, self._stop = crew.variable(first), crew.variable(stop)
        self.covered = crew.variable(0, 32)
        """Where the ragged groups so far end."""

    def has_more(self) -> Int:
        return self._scanned.get() < self._stop.get()

    def look(self) -> tuple[Scope, Int]:
        """Each lane's next problem, and whether it is one to compute."""
        scope, count = self._afresh(self.scope), self._stop.get()
        wanted = self._scanned.get() + self.crew.lane()
        problem = wanted.at_most(count - 1)
        group = Group(Int.of(0), gathered_sizes(scope, self._gather, problem))
        if self._gather.split:
            group = self._cut(scope, group, problem)
        exists, own = wanted < count, scope.at({"p": problem}, group)
        for axis in "mn" if scope.program.reductions and not self._gather.split else "":
            # Past its promised size, a problem would leave its room in the workspace.
            exists &= group.sizes[axis] <= scope.arguments.integer(fields.reducible(axis))
        for guard in scope.program.guards:
            exists &= holds(guard, own)
        self._scanned.set(self._scanned.get() + self.crew.size)
        return own, exists

    def problem_of(self, lane: Int) -> Int:
        """The problem that a lane last looked at."""
        return self._scanned.get() - self.crew.size + lane

    def _cut(self, scope: Scope, whole: Group, problem: Int) -> Group:
        crew, split, covered = self.crew, self._gather.split, self.covered.get()
        offsets = scope.arguments.array(gemm.operand_of(self._gather.offsets))
        given = Int(offsets.load(offsets.at({"p": problem})))
        if self._gather.counted:
            count = given.at_most(whole.sizes[split]).at_least(0).to(32)
            return Group(Int.of(0, 32), whole.sizes | {split: count})
        inside = given.at_most(whole.sizes[split]).at_least(covered).to(32)
        end = running(crew, inside, Int.at_least)
        start = crew.lane().equals(0).select(covered, crew.fetch(end, crew.lane() - 1))
        self.covered.set(crew.broadcast(end, crew.size - 1))
        return Group(start, whole.sizes | {split: end - start})
