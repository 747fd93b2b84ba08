"""How the scheduler warp tells the other roles which tile is next."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, repeat_while, when
from gemmgen.dialects.values import Int, i32
from gemmgen.model.config import HopperConfig
from gemmgen.targets.cuda.hopper.geometry import has_spans
from gemmgen.targets.cuda.hopper.ring import Cursor, Ring
from gemmgen.targets.cuda.threads import Warp
from gemmgen.targets.parts.scope import Group, Scope, Span
from gemmgen.targets.parts.slices import Slice

QUEUE_SLOTS = 4
_SIZES = {axis: f"{axis} size" for axis in "mnk"}
_WORDS = ("p", "m", "n", "position", "start", *_SIZES.values(), "top", "height", "steps", "place")
# A sliced tile has no span, and so has those words to spare.
_SLICE_WORDS = ("top", "height", "place")
_RECORD_WORDS = 12
RECORD_BYTES = 4 * _RECORD_WORDS
_ALIGNMENT = 16
_NO_PROBLEM = -1


@dataclass(frozen=True)
class Ticket:
    """A tile, and the position in the ring of stages at which its first k step arrives."""

    tile: Scope
    position: Int
    steps: Int
    slice: Slice | None = None


class Sender:
    def __init__(self, ring: Ring, warp: Warp) -> None:
        self._cursor, self._warp = Cursor(ring), warp

    def send(self, ticket: Ticket) -> None:
        tile = ticket.tile
        words = tile.indices | {"position": ticket.position, "steps": ticket.steps}
        if tile.group:
            words |= {_SIZES[axis]: size for axis, size in tile.group.sizes.items()}
            words["start"] = tile.group.start
        if tile.span:
            words |= {"top": tile.span.top, "height": tile.span.height}
        if ticket.slice:
            words |= zip(_SLICE_WORDS, ticket.slice, strict=True)
        self._send(words)

    def close(self, covered: Int) -> None:
        """Tell one team that no tile is left, and where the last ragged group ends."""
        self._send({"p": _NO_PROBLEM, "start": covered})

    def _send(self, words: Mapping[str, Int | int]) -> None:
        record = [words.get(name, 0) for name in _WORDS] + [0] * (_RECORD_WORDS - len(_WORDS))
        self._cursor.wait_until_empty()
        with when(self._warp.is_leader()):
            self._cursor.slot().store(vectors.from_lanes(list(map(i32, record))), _ALIGNMENT)
            self._cursor.full().arrive()
        self._cursor.advance()


class Receiver:
    """A warp that takes every `step`th ticket, from the `first`."""

    def __init__(
        self,
        ring: Ring,
        warp: Warp,
        scope: Scope,
        config: HopperConfig,
        first: Int | int,
        step: int,
    ) -> None:
        self._warp, self._scope, self._step = warp, scope, step
        self._config, self._cursor = config, Cursor(ring, first)
        self._record = Variable(vectors.splat(i32(0), _RECORD_WORDS))

    @contextmanager
    def each_ticket(self) -> Iterator[Ticket]:
        with repeat_while(self._receive):
            word, tile = self._word, self._scope.at({axis: self._word(axis) for axis in "pmn"})
            if tile.program.gather:
                tile = tile.at({}, Group(word("start"), {x: word(_SIZES[x]) for x in "mnk"}))
            if has_spans(self._config):
                tile = replace(tile, span=Span(word("top"), word("height")))
            own = Slice(*map(word, _SLICE_WORDS)) if self._config.sliced else None
            yield Ticket(tile, word("position"), word("steps"), own)
            # Without one place where the lanes meet, ptxas gives up its uniform registers.
            self._warp.sync()

    def covered(self) -> Int:
        """Where the last ragged group ends, once the sender has closed the queue."""
        return self._word("start")

    def _receive(self) -> Int:
        self._cursor.wait_until_full()
        words = types.lanes(_RECORD_WORDS, types.integer(32))
        # The lane that frees the slot is the only one to read it.
        with when(self._warp.lane().equals(0)):
            self._record.set(self._cursor.slot().load(words, _ALIGNMENT))
            self._cursor.empty().arrive()
        self._cursor.advance(self._step)
        return self._word("p") > _NO_PROBLEM

    def _word(self, name: str) -> Int:
        return self._warp.fetch(Int(vectors.lane(self._record.get(), _WORDS.index(name))), 0)
