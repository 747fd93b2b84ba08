"""A stable counting sort with no atomics, for the kernel that `model/sorting.py` describes.

Each crew has a range of the choices, and a count for each group. Once all have counted, a choice's
row follows from the counts of the groups and crews before it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields, sorting
from gemmgen.model.sorting import COUNT_BYTES, Sorting
from gemmgen.targets.parts.arguments import Arguments
from gemmgen.targets.parts.scan import Crew, running

_LOADS_IN_FLIGHT = 16


class Block(NamedTuple):
    """Where a crew is: it is crew `member` of a block's `members`, and that is `number` among
    `blocks`.

    `memory` is the block's own. `sync` orders a crew's accesses to it, and `barrier` the block's.
    """

    crew: Crew
    member: Int
    members: int
    number: Int
    blocks: Int
    memory: Pointer
    sync: Callable[[], None]
    barrier: Callable[[], None]


class _Choice(NamedTuple):
    """One lane's choice. `rank` counts the lanes before this one with the same group, of which it
    may be the last."""

    number: Int
    exists: Int
    group: Int
    is_kept: Int
    rank: Int
    is_last: Int


@dataclass(frozen=True)
class _Counts:
    start: Pointer

    def __getitem__(self, place: Int) -> Int:
        return Int(self._at(place).load(types.integer(32), COUNT_BYTES))

    def __setitem__(self, place: Int, count: Int | int) -> None:
        self._at(place).store(Int.of(count, 32).value, COUNT_BYTES)

    def after(self, place: Int) -> "_Counts":
        return _Counts(self._at(place))

    def _at(self, place: Int) -> Pointer:
        return self.start + place.to(64) * COUNT_BYTES


class Sorter:
    def __init__(self, kind: Sorting, arguments: Arguments, block: Block) -> None:
        self._kind, self._arguments, self._block = kind, arguments, block
        self._lane = block.crew.lane()
        self._groups = arguments.integer(sorting.GROUPS).to(32)
        self._counters = arguments.integer(sorting.COUNTERS).to(32)
        self._starts = _Counts(block.memory)
        """Of each group's rows, and then their end."""
        self._counts = self._starts.after(self._groups + 1)
        self._own = self._counts.after(block.member * self._groups)
        self._thread = block.member * block.crew.size + self._lane
        self._threads = block.members * block.crew.size

    def count(self) -> None:
        """The first launch, which leaves each block's count of each group in the workspace."""
        self._count()
        with loop(self._thread, self._groups, self._threads) as group:
            self._of_blocks()[self._block.number * self._groups + group] = self._rise(group, 0)

    def sort(self) -> None:
        block = self._block
        self._count()
        with loop(self._thread, self._groups, self._threads) as group:
            if self._kind.is_alone:
                self._starts[group] = self._rise(group, 0)
            else:
                before, self._starts[group] = self._in_blocks(group)
                self._rise(group, before)
        block.barrier()
        with when(block.member.equals(0)):
            self._find_starts()
        block.barrier()
        self._place()

    def _count(self) -> None:
        with when(self._block.member < self._counters):
            with loop(self._lane, self._groups, self._block.crew.size) as group:
                self._own[group] = 0
            self._block.sync()
            with self._each_choice() as choice:
                self._advance(choice)
        self._block.barrier()

    def _rise(self, group: Int, first: Int | int) -> Int:
        """Replace the crews' counts by their running sum from `first`, and return its end."""
        total = IntVariable(first, 32)
        with loop(group, self._counters * self._groups, self._groups) as place:
            count, self._counts[place] = self._counts[place], total.get()
            total.set(total.get() + count)
        return total.get()

    def _in_blocks(self, group: Int) -> tuple[Int, Int]:
        """A group's choices in the blocks before this one, and in all."""
        before, total, blocks = IntVariable(0, 32), IntVariable(0, 32), self._block.blocks.to(32)
        with loop(Int.of(0, 32), blocks, _LOADS_IN_FLIGHT) as first:
            for other in (first + i for i in range(_LOADS_IN_FLIGHT)):
                count = self._of_blocks()[other.at_most(blocks - 1) * self._groups + group]
                before.set(before.get() + (other < self._block.number).select(count, 0))
                total.set(total.get() + (other < blocks).select(count, 0))
        return before.get(), total.get()

    def _find_starts(self) -> None:
        """Replace the groups' sizes by their starts, and write their ends out."""
        crew, reach = self._block.crew, IntVariable(0, 32)
        with loop(Int.of(0, 32), self._groups, crew.size) as first:
            group = first + self._lane
            size = IntVariable(0, 32)
            with when(group < self._groups):
                size.set(self._starts[group])
            end = reach.get() + running(crew, size.get())
            with when(group < self._groups):
                self._starts[group] = end - size.get()
                with when(self._block.number.equals(0)):
                    self._output(sorting.ENDS)[group] = end
            reach.set(crew.broadcast(end, crew.size - 1))
        with when(self._lane.equals(0)):
            self._starts[self._groups] = reach.get()

    def _place(self) -> None:
        block, arguments = self._block, self._arguments
        order, owners, places = map(self._output, (sorting.ORDER, sorting.OWNERS, sorting.PLACES))
        with when(block.member < self._counters), self._each_choice() as choice:
            row = self._starts[choice.group] + self._own[choice.group] + choice.rank
            block.sync()
            self._advance(choice)
            with when(choice.exists):
                places[choice.number] = choice.is_kept.select(row, -1)
            with when(choice.is_kept):
                order[row] = choice.number
                owners[row] = choice.number.to(32) // arguments.integer(sorting.TOP).to(32)
        own = block.number.to(64) * self._threads + self._thread + self._starts[self._groups]
        with loop(own, arguments.integer(sorting.CHOICES), block.blocks * self._threads) as row:
            order[row] = owners[row] = -1

    @contextmanager
    def _each_choice(self) -> Iterator[_Choice]:
        block, crew, dtype = self._block, self._block.crew, self._kind.ids
        choices = self._arguments.integer(sorting.CHOICES)
        share = choices.divided_up(block.blocks * self._counters * crew.size) * crew.size
        start = (block.number * self._counters + block.member) * share
        with loop(start, (start + share).at_most(choices), crew.size) as first:
            number = first + self._lane
            entry = self._arguments.pointer(sorting.IDS) + number.at_most(choices - 1) * dtype.size
            given = Int(entry.load(types.element(dtype), dtype.size))
            is_kept = (number < choices) & given.is_in_range(self._groups)
            group = is_kept.select(given, -1).to(32)
            rank = alike = Int.of(0, 32)
            for lane in range(crew.size):
                is_same = crew.broadcast(group, lane).equals(group).select(Int.of(1, 32), 0)
                rank, alike = rank + (self._lane > lane).select(is_same, 0), alike + is_same
            is_last = alike.equals(rank + 1)
            yield _Choice(number, number < choices, group.at_least(0), is_kept, rank, is_last)

    def _advance(self, choice: _Choice) -> None:
        with when(choice.is_kept & choice.is_last):
            self._own[choice.group] += choice.rank + 1
        self._block.sync()

    def _of_blocks(self) -> _Counts:
        return self._output(fields.WORKSPACE)

    def _output(self, name: str) -> _Counts:
        return _Counts(self._arguments.pointer(name))
