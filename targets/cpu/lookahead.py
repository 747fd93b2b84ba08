"""Asks for the next step's operands while this step is multiplied.

The hardware's prefetcher follows only what is being read, so memory would otherwise wait for the
arithmetic and the arithmetic for memory. Listing the cache lines first leaves the innermost loop
one pointer to keep, whatever the operands' shapes.
"""

from collections.abc import Sequence

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, loop, on_stack
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.cpu.geometry import CACHE_LINE, LISTED_AT_ONCE
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.steps import depth_left

_WORD = 8
_REGION = 4 * _WORD
"""The bytes that describe an operand: a start, a pitch, a number of rows, and the bytes in each."""


class Lookahead:
    """A list, at `lines`, of up to `capacity` lines to prefetch. The hardware gets the rest."""

    def __init__(self, program: TileProgram, lines: Pointer, capacity: int) -> None:
        self._accesses, self.capacity = self.accesses(program), capacity
        self._regions = on_stack(types.integer(8), len(self._accesses) * _REGION, _WORD)
        self._start, self._limit = lines.address(), lines.address() + capacity * _WORD
        self._next, self._end, self._share = (IntVariable(0) for _ in range(3))

    @staticmethod
    def accesses(program: TileProgram) -> list[Access]:
        """The operands that are worth prefetching, the most urgent first."""
        factors = (*program.stored_factors(program.across), *program.stored_factors(program.down))
        return [x for x in (*factors, *program.outputs()) if x.unit_axis and not x.picked]

    def forget(self) -> None:
        for number in range(len(self._accesses)):
            self._describe(number, [0] * 4)

    def expect(self, step: Scope) -> None:
        """Note the operands of a tile's step, and if that is its last, the outputs too."""
        left, depth = depth_left(step).at_least(0), step.program.tile["k"]
        sizes = {"m": step.extent("m"), "n": step.extent("n"), "k": left.at_most(depth)}
        for number, access in enumerate(self._accesses):
            view, inner = step.window(access), access.unit_axis
            (outer,) = set(access.axes) - {inner, "p"}
            rows = sizes[outer] if "k" in access.axes else (left <= depth).select(sizes[outer], 0)
            pitch = Int.of(view.strides[outer])
            size = (sizes[inner] * view.dtype.bits).divided_up(8)
            is_dense = pitch.equals(size)
            rows, size = is_dense.select(rows.at_most(1), rows), is_dense.select(rows * size, size)
            self._describe(number, [view.at({inner: Int.of(0)}).address(), pitch, rows, size])

    def list_lines(self) -> None:
        offsets = vectors.from_lanes([Int.of(x * CACHE_LINE).value for x in range(LISTED_AT_ONCE)])
        self._end.set(self._start)
        with loop(0, len(self._accesses) * _REGION, _REGION) as region:
            start, pitch, rows, size = (
                Int((self._regions + region + x).load(types.integer(64)))
                for x in range(0, _REGION, _WORD)
            )
            with loop(
                0, rows.at_most(self._room() // size.divided_up(CACHE_LINE).at_least(1) + 1)
            ) as row:
                first, end = start + row * pitch, self._end.get()
                count = (
                    ((first & CACHE_LINE - 1) + size).divided_up(CACHE_LINE).at_most(self._room())
                )
                with loop(0, count, LISTED_AT_ONCE) as line:
                    lines = vectors.splat((first + line * CACHE_LINE).value, LISTED_AT_ONCE)
                    Pointer.at(end + line * _WORD).store((Number(lines) + Number(offsets)).value)
                self._end.set(end + count * _WORD)
        # Past the end, requests are for a line that is in the cache.
        Pointer.at(self._end.get()).store(vectors.splat(self._start.value, LISTED_AT_ONCE))
        self._next.set(self._start)

    def request(self, count: int) -> None:
        """Prefetch the next `count` lines into L1, for when they are few and soon needed."""
        for batch in (min(LISTED_AT_ONCE, count - x) for x in range(0, count, LISTED_AT_ONCE)):
            first = self._next.get()
            for offset in range(0, batch * _WORD, _WORD):
                _line_at(first + offset).prefetch(level=1)
            self._next.set((first + batch * _WORD).at_most(self._end.get()))

    def spread(self, turns: Int, most: int) -> None:
        """Share out the lines, at `most` so many to a turn. Requests in a burst would fill the
        core's queue of misses, and stall the loads that the arithmetic waits for."""
        lines = (self._end.get() - self._start) // _WORD
        self._share.set(lines.divided_up(turns.at_least(1)).at_most(most) * _WORD)

    def take_turn(self) -> None:
        first = self._next.get()
        self._next.set((first + self._share.get()).at_most(self._end.get()))
        with loop(first, self._next.get(), _WORD) as entry:
            _line_at(entry).prefetch(level=2)

    def _room(self) -> Int:
        return (self._limit - self._end.get()) // _WORD

    def _describe(self, number: int, words: Sequence[Int | int]) -> None:
        for place, word in enumerate(words):
            (self._regions + (number * _REGION + place * _WORD)).store(Int.of(word).value)


def _line_at(entry: Int) -> Pointer:
    return Pointer(Pointer.at(entry).load(types.pointer()))
