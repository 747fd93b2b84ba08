"""Moves a tiny block's share of an operand between memory and its image."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.gpu.geometry import NARROWEST_COPY, SECTOR
from gemmgen.targets.gpu.hardware import Hardware
from gemmgen.targets.gpu.tiny.image import Image
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope

# So that even the smallest matrices at scattered addresses move a sector at a time.
_LEAST_THREADS_IN_A_TEAM = 8
_MOST_UNROLLED_PASSES = 40

Move = Callable[[Pointer, Int, Int | None], None]
"""Takes a unit's place in memory and in the image, and its bytes that exist, if not all."""


class Teams(NamedTuple):
    """The teams of `size` threads, one for each problem that has its own address to look up.

    `apart` is the box of such problems, and `number` the running thread's team.
    """

    apart: dict[str, int]
    size: int
    total: int
    number: Int


@dataclass(frozen=True)
class Mover:
    """The copies of a block whose `first` problem is given. `extents` cuts the box along inexact
    axes. `known` has the running thread's matrix, for images that have been looked up."""

    hardware: Hardware
    threads: int
    first: Scope
    extents: Mapping[str, Int]
    inner_batch: int
    known: Mapping[Image, View] = field(default_factory=dict)
    member_of: Callable[[Int], tuple[Scope, Int]] | None = None
    """Where the block adds up segments, the product that a place takes, and whether it has one."""

    def looked_up(self, images: Iterable[Image]) -> "Mover":
        """A Mover that knows these images' addresses, so that the block waits for tables once."""
        known = {}
        for image in (x for x in images if x.access.operand.storage == "table" or x.access.index):
            teams = self._teams(image)
            if prod(teams.apart.values()) <= teams.total:
                known[image] = self._window(
                    image, {"p": teams.number.at_most(self.extents["p"] - 1)}
                )
        return replace(self, known=known)

    def load(self, image: Image, start: Pointer) -> None:
        """Copy an operand into its image, with zeros past the end of k."""
        width, element = image.run.width, types.held(image.dtype)

        def move(place: Pointer, offset: Int, valid: Int | None) -> None:
            if width >= NARROWEST_COPY:
                self.hardware.copy(start + offset, place, width, valid)
                return
            inside, outside = either(Int.of(1, 1) if valid is None else valid > 0)
            with inside:
                (start + offset).store(place.load(element, width), width)
            with outside:
                (start + offset).store(vectors.zeros(1, element), width)

        self._each_unit(image, move)

    def store(self, image: Image, start: Pointer) -> None:
        width, size = image.run.width, image.dtype.size

        def move_bytes(place: Pointer, offset: Int, count: int) -> None:
            word = min(count, 4)
            type_ = types.lanes(count // word, types.integer(8 * word))
            place.store((start + offset).load(type_, count), count)

        def move(place: Pointer, offset: Int, valid: Int | None) -> None:
            if valid is None:
                move_bytes(place, offset, width)
                return
            whole, part = either(valid.equals(width))
            with whole:
                move_bytes(place, offset, width)
            with part, loop(0, valid if width > size else 0, size) as byte:
                move_bytes(place + byte, offset + byte.to(32), size)

        self._each_unit(image, move)

    def _teams(self, image: Image) -> Teams:
        run, thread, size = image.run, self.hardware.thread(), self.threads
        apart = {x: y for x, y in image.sizes.items() if x in "pq" and x not in run.axes and y > 1}
        places = prod(apart.values())
        if places > 1:
            least = min(_LEAST_THREADS_IN_A_TEAM, _units(image))
            size = 1 << max(size // places, least, 1).bit_length() - 1
        count, number = self.threads // size, thread // size
        if self.threads % size:
            number = (number < count).select(number, places)
        return Teams(apart, size, count, number)

    def _window(self, image: Image, position: Mapping[str, Int]) -> View:
        problem = self.first.indices["p"] + position.get("p", 0) * self.inner_batch
        return self.first.at({"p": problem + position.get("q", 0)}).window(image.access)

    def _each_unit(self, image: Image, move: Move) -> None:
        teams = self._teams(image)
        with loop(teams.number, prod(teams.apart.values()), teams.total) as holder:
            position = _unravel(holder, teams.apart)
            member, exists = None, Int.of(1, 1)
            if self.member_of:
                member, exists = self.member_of(holder)
            elif "p" in position:
                exists = position["p"] < self.extents["p"]
            with when(exists):
                window = member.window(image.access) if member else self.known.get(image)
                window = window or self._window(image, position)
                self._each_unit_of(image, window, position, teams.size, move)

    def _each_unit_of(
        self, image: Image, window: View, problem: dict[str, Int], team: int, move: Move
    ) -> None:
        run, units, member = image.run, _units(image), self.hardware.thread() % team
        rows = {x: size for x, size in image.sizes.items() if x in "mnk" and x not in run.axes}
        in_run = units // prod(rows.values())

        def move_unit(unit: Int) -> None:
            row = _unravel(unit // in_run, rows)
            byte = (unit % in_run if rows else unit) * run.width
            offset = image.offset_in_run(byte) + image.offset(problem | row)
            valid = self._valid(image, row, byte)
            if window.exists is not None:
                valid = window.exists.select(Int.of(run.width, 32) if valid is None else valid, 0)
            move(window.at(row) + byte, offset, valid)

        # With each pass on whole sectors, none is read twice or written in parts.
        is_skewed = problem and not rows and units > 2 * team and run.width < SECTOR
        first = member - (window.start.address(32) % SECTOR // run.width if is_skewed else 0)
        stop = units + (SECTOR // run.width - 1 if is_skewed else 0)
        if rows or not problem or stop > _MOST_UNROLLED_PASSES * team:
            with loop(first, units, team) as unit, when(unit >= 0):
                move_unit(unit)
            return
        for start in range(0, stop, team):
            unit, is_edge = first.to(64) + start, start < stop - units or start + team > units
            with when((unit >= 0) & (unit < units)) if is_edge else nullcontext():
                move_unit(unit)

    def _valid(self, image: Image, row: Mapping[str, Int], byte: Int) -> Int | None:
        run, valid = image.run, None
        if run.axes[-1:] in self.extents:
            step = prod(image.sizes[x] for x in run.axes[:-1]) * image.dtype.size
            valid = (self.extents[run.axes[-1]] * step - byte).at_least(0).at_most(run.width)
        for axis in (x for x in row if x in self.extents):
            whole = Int.of(run.width, 32) if valid is None else valid
            valid = (row[axis] < self.extents[axis]).select(whole, 0)
        return valid


def _units(image: Image) -> int:
    """How many copies move one problem, or all of them where they adjoin."""
    sizes = (size for x, size in image.sizes.items() if x in "mnk" or x in image.run.axes)
    return prod(sizes) * image.dtype.size // image.run.width


def _unravel(number: Int, sizes: Mapping[str, int]) -> dict[str, Int]:
    """The position that has this number, where the first axis is the fastest."""
    position = {}
    for count, (axis, size) in enumerate(sizes.items(), 1):
        position[axis] = number % size if count < len(sizes) else number
        number //= size
    return position
