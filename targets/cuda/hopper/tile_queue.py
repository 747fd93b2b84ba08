"""How the scheduler warp tells the other roles which tile is next."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, Variable, repeat_while, when
from gemmgen.dialects.values import Int, i32
from gemmgen.targets.cuda.hopper.ring import Ring
from gemmgen.targets.cuda.threads import Warp
from gemmgen.targets.scope import Group, Scope

QUEUE_SLOTS = 4
_WORDS = 8
RECORD_BYTES = 4 * _WORDS
_NO_PROBLEM = -1


@dataclass(frozen=True)
class Ticket:
    """A tile, and the position in the ring of stages at which its first k step arrives."""

    tile: Scope
    position: Int


class Sender:
    def __init__(self, ring: Ring, warp: Warp) -> None:
        self._ring, self._warp = ring, warp
        self._position = IntVariable(0, 32)

    def send(self, ticket: Ticket) -> None:
        tile = ticket.tile
        group = [tile.group.start, *(tile.group.sizes[x] for x in "mnk")] if tile.group else [0] * 4
        self._send([*(tile.indices[axis] for axis in "pmn"), ticket.position, *group])

    def close(self, covered: Int) -> None:
        """Tell one team that no tile is left, and where the last ragged group ends."""
        self._send([_NO_PROBLEM, 0, 0, 0, covered, 0, 0, 0])

    def _send(self, words: list[Int | int]) -> None:
        position = self._position.get()
        self._ring.wait_until_empty(position)
        with when(self._warp.is_leader()):
            self._ring.slot(position).store(vectors.from_lanes(list(map(i32, words))), RECORD_BYTES)
            self._ring.full(position).arrive()
        self._position.set(self._ring.advance(position))


class Receiver:
    """A warp that takes every `step`th ticket, from the `first`."""

    def __init__(self, ring: Ring, warp: Warp, scope: Scope, first: Int | int, step: int) -> None:
        self._ring, self._warp, self._scope, self._step = ring, warp, scope, step
        self._position = IntVariable(first, 32)
        self._record = Variable(vectors.splat(i32(0), _WORDS))

    @contextmanager
    def each_ticket(self) -> Iterator[Ticket]:
        with repeat_while(self._receive):
            p, m, n, position, start, *sizes = map(self._word, range(_WORDS))
            has_group = self._scope.program.gather is not None
            group = Group(start, dict(zip("mnk", sizes, strict=True))) if has_group else None
            yield Ticket(self._scope.at({"p": p, "m": m, "n": n}, group), position)

    def covered(self) -> Int:
        """What the sender closed with."""
        return self._word(4)

    def _receive(self) -> Int:
        position = self._position.get()
        self._ring.wait_until_full(position)
        words = types.lanes(_WORDS, types.integer(32))
        # The lane that frees the slot is the only one to read it.
        with when(self._warp.lane().equals(0)):
            self._record.set(self._ring.slot(position).load(words, RECORD_BYTES))
            self._ring.empty(position).arrive()
        self._position.set(self._ring.advance(position, self._step))
        return self._word(0) > _NO_PROBLEM

    def _word(self, number: int) -> Int:
        return self._warp.fetch(Int(vectors.lane(self._record.get(), number)), 0)
