"""A tile's steps along k, which run on from each member of a segment into the next."""

from collections.abc import Iterator
from contextlib import contextmanager

from gemmgen.dialects.control import IntVariable, loop, repeat_while
from gemmgen.dialects.values import Int
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.segments import MEMBER


class Steps:
    """A cursor, which starts at the `first` step. Past the last, it stays in the last member."""

    def __init__(self, tile: Scope, first: Int | int = 0) -> None:
        self._tile, self._depth, first = tile, tile.program.tile["k"], Int.of(first, 32)
        self._segment = segment = tile.segment() if tile.program.is_joined else None
        self._member, self._step = IntVariable(0, 32), IntVariable(first, 32)
        if segment and self._is_uniform:
            each = self._steps_of(segment.first).at_least(1)
            self._member.set(segment.first + first // each)
            self._step.set(first % each)
        elif segment:
            self._member.set(segment.first)
            self._pass_ended_members()

    def here(self) -> Scope:
        indices = {"k": self._step.get().to(64) * self._depth}
        if self._segment:
            indices[MEMBER] = self._member.get().at_most(self._segment.stop - 1).at_least(0)
        return self._tile.at(indices)

    def advance(self) -> None:
        self._step.set(self._step.get() + 1)
        if self._segment and self._is_uniform:
            has_ended = self._step.get() >= self._steps_of(self._member.get())
            self._member.set(self._member.get() + has_ended.select(1, 0))
            self._step.set(has_ended.select(0, self._step.get()))
        elif self._segment:
            self._pass_ended_members()

    @property
    def _is_uniform(self) -> bool:
        return bool(self._tile.program.gather and self._tile.program.gather.uniform)

    def _steps_of(self, member: Int) -> Int:
        assert self._segment
        return self._segment.depth(member).to(64).divided_up(self._depth).to(32)

    def _pass_ended_members(self) -> None:
        assert self._segment
        last = self._segment.stop - 1

        def steps() -> Int:
            return self._steps_of(self._member.get().at_most(last).at_least(0))

        with repeat_while(lambda: (self._member.get() < last) & (self._step.get() >= steps())):
            self._step.set(self._step.get() - steps())
            self._member.set(self._member.get() + 1)


def depth_left(step: Scope) -> Int:
    """How much of its product's k lies at or after a step."""
    return step.stop("k") - step.indices["k"]


@contextmanager
def each_step(tile: Scope, first: Int, count: Int) -> Iterator[Scope]:
    steps = Steps(tile, first)
    with loop(0, count):
        yield steps.here()
        steps.advance()
