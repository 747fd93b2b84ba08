"""Moves a tiny block's share of an operand between memory and its image."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.gpu.hardware import Hardware
from gemmgen.targets.gpu.tiny.image import Image
from gemmgen.targets.gpu.tiny.shapes import NARROWEST_COPY
from gemmgen.targets.scope import Scope

_SECTOR = 32
# So that even the smallest matrices at scattered addresses move a sector at a time.
_LEAST_THREADS_IN_A_TEAM = 8


@dataclass(frozen=True)
class Mover:
    """`first` is the block's first problem. `extents` cuts the box along inexact axes."""

    hardware: Hardware
    threads: int
    first: Scope
    extents: Mapping[str, Int]
    inner_batch: int

    def load(self, image: Image, start: Pointer) -> None:
        """What lies past the end of k becomes zeros."""
        width = image.run.width
        with self._each_unit(image) as (place, offset, valid):
            if width >= NARROWEST_COPY:
                self.hardware.copy(start + offset, place, width, valid)
                return
            element = types.held(image.dtype)
            inside, outside = either(Int.of(1, 1) if valid is None else valid > 0)
            with inside:
                (start + offset).store(place.load(element, width), width)
            with outside:
                (start + offset).store(vectors.zeros(1, element), width)

    def store(self, image: Image, start: Pointer) -> None:
        width, size = image.run.width, image.dtype.size

        def move(place: Pointer, offset: Int, count: int) -> None:
            word = min(count, 4)
            type_ = types.lanes(count // word, types.integer(8 * word))
            place.store((start + offset).load(type_, count), count)

        with self._each_unit(image) as (place, offset, valid):
            if valid is None:
                move(place, offset, width)
                return
            whole, part = either(valid.equals(width))
            with whole:
                move(place, offset, width)
            with part, loop(0, valid if width > size else 0, size) as byte:
                move(place + byte, offset + byte.to(32), size)

    @contextmanager
    def _each_unit(self, image: Image) -> Iterator[tuple[Pointer, Int, Int | None]]:
        """A unit's place in memory and in the image, and its bytes that exist, if not all.

        Problems that do not adjoin each have an address to look up, and a team of threads.
        """
        run, sizes, thread = image.run, image.sizes, self.hardware.thread()
        apart = {
            x: size for x, size in sizes.items() if x in "pq" and x not in run.axes and size > 1
        }
        rows = {x: size for x, size in sizes.items() if x in "mnk" and x not in run.axes}
        in_run = prod(sizes[x] for x in run.axes) * image.dtype.size // run.width
        places, units = prod(apart.values()), in_run * prod(rows.values())
        team = self.threads
        if places > 1:
            team = (
                1 << max(team // places, min(_LEAST_THREADS_IN_A_TEAM, units), 1).bit_length() - 1
            )
        teams, number, member = self.threads // team, thread // team, thread % team
        if self.threads % team:
            number = (number < teams).select(number, places)
        with loop(number, places, teams) as holder:
            position = _unravel(holder, apart)
            with when(position["p"] < self.extents["p"] if "p" in apart else Int.of(1, 1)):
                problem = self.first.indices["p"] + position.get("p", 0) * self.inner_batch
                window = self.first.at({"p": problem + position.get("q", 0)}).window(image.access)
                # With each pass on whole sectors, none is read twice or written in parts.
                is_skewed = places > 1 and not rows and units > 2 * team and run.width < _SECTOR
                skew = window.start.address(32) % _SECTOR // run.width if is_skewed else 0
                with loop(member - skew, units, team) as unit, when(unit >= 0):
                    row = _unravel(unit // in_run, rows)
                    byte = (unit % in_run if units > in_run else unit) * run.width
                    offset = image.offset_in_run(byte) + image.offset(position | row)
                    yield window.at(row) + byte, offset, self._valid(image, row, byte)

    def _valid(self, image: Image, row: Mapping[str, Int], byte: Int) -> Int | None:
        run, valid = image.run, None
        if run.axes[-1:] in self.extents:
            step = prod(image.sizes[x] for x in run.axes[:-1]) * image.dtype.size
            valid = (self.extents[run.axes[-1]] * step - byte).at_least(0).at_most(run.width)
        for axis in (x for x in row if x in self.extents):
            whole = Int.of(run.width, 32) if valid is None else valid
            valid = (row[axis] < self.extents[axis]).select(whole, 0)
        return valid


def _unravel(number: Int, sizes: Mapping[str, int]) -> dict[str, Int]:
    """The first axis is the fastest."""
    position = {}
    for count, (axis, size) in enumerate(sizes.items(), 1):
        position[axis] = number % size if count < len(sizes) else number
        number //= size
    return position
