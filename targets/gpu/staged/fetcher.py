"""The loader for chips with no asynchronous copy, for rows too unaligned for one, and for factors
that must be widened: a step waits in registers while the one before it is multiplied."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu import realign
from gemmgen.targets.gpu.staged.banks import first_write
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.gpu.staged.near_units import (
    NearUnits,
    clamped,
    cut,
    last_unit,
    late_thread,
    late_tile,
)
from gemmgen.targets.parts.scope import Scope


class Fetcher(ABC):
    """One factor's loader. A thread has a unit in each of some rows, which is a run of elements
    along the `inner` axis. With no such axis, elements move singly and are not fetched ahead."""

    def __init__(self, layout: StagedLayout, tile: Scope, access: Access, inner: str) -> None:
        (panel, _), threads = layout.panels[access], layout.threads
        self._thread, self._threads = layout.hardware.thread(), threads
        self._panel, self._dtype, self._run = panel, access.dtype, layout.run(access, panel)
        self._access = access
        self._extent = tile.extent(panel.axis).to(32) * access.width(panel.axis)
        self._inner, self._outer = inner, "k" if inner != "k" else panel.axis
        self._own = first_write(panel, access, self._run, self._thread).place
        self._rows = range(0)
        if inner:
            self._rows = range(
                0, panel.sizes[self._outer], threads * self._run // panel.sizes[inner]
            )

    def aim(self, product: Scope) -> None:
        """Take the factor from this product, of those that a segment has."""
        self._window = product.at({"k": Int.of(0)}).window(self._access)

    @abstractmethod
    def fetch(self, k: Int, depth: Int, stage: Pointer) -> None:
        """Start a step's loads, and no more, since any use of the values would wait for them.
        `depth` is what is left of k, and may be nothing."""

    @abstractmethod
    def _arrived(self, k: Int, depth: Int) -> Iterator[ir.Value]:
        """The words of each unit of the step that was fetched."""

    @abstractmethod
    def _element(self, position: dict[str, Int], exists: Int) -> ir.Value:
        """An element that is loaded at once. It is zero where an index picks nothing."""

    def deposit(self, k: Int, depth: Int, stage: Pointer, cuts: bool) -> None:
        """Write a step to its panel. Only one that k's end `cuts` needs zeros: no sum past an edge
        is stored."""
        if not self._inner:
            self._move_elements(k, depth, stage)
            return
        rows, units = self._rows, list(self._finished(k, depth, cuts))
        with when(self._own[self._outer] < rows.stop) if rows.step > rows.stop else nullcontext():
            for row, words in zip(rows, units, strict=True):
                self._store(words, row, stage)

    def _finished(self, k: Int, depth: Int, cuts: bool) -> Iterator[ir.Value]:
        """The words of each unit, with their zeros."""
        step, left = self._window.moved({"k": k}), depth.at_most(self._panel.sizes["k"])
        for row, words in zip(self._rows, self._arrived(k, depth), strict=True):
            unit = self._position(row)
            if cuts:
                words = cut(words, left - unit["k"], self._inner, self._dtype.size)
            yield step.masked(unit, words)

    def _position(self, row: int) -> dict[str, Int]:
        return self._own | {self._outer: self._own[self._outer] + row}

    def _store(self, words: ir.Value, row: int, stage: Pointer) -> None:
        panel, parts = self._panel, self._dtype.parts
        type_ = types.lanes(self._run * parts, types.held(self._dtype))
        elements = self._converted(vector.bitcast(type_, words))
        each = WIDEST_ACCESS // panel.dtype.size if self._inner == panel.inner else 1
        for first in range(0, self._run, each):
            place = panel.place(stage, self._own, {self._outer: row, self._inner: first})
            piece = vectors.lanes_of(elements, range(first * parts, (first + each) * parts))
            place.store(piece, each * panel.dtype.size)

    def _move_elements(self, k: Int, depth: Int, stage: Pointer) -> None:
        panel, along = self._panel, self._panel.sizes[self._panel.inner]
        with loop(self._thread, along * panel.sizes[panel.outer], self._threads) as number:
            own = {panel.inner: number % along, panel.outer: number // along}
            exists = (own[panel.axis] < self._extent) & (own["k"] < depth)
            element = Number(self._element(own | {"k": own["k"] + k}, exists))
            element = element.where(Number(exists.value), 0)
            panel.place(stage, own, {}).store(self._converted(element.value), panel.dtype.size)

    def _converted(self, elements: ir.Value) -> ir.Value:
        """The elements as the panel holds them. bfloat16, the top of a float32, holds any fp8."""
        if self._panel.dtype == self._dtype:
            return elements
        single = Number(vectors.widen(elements, self._dtype, types.element(DType.FLOAT32)))
        return (single.bits() >> 16).to(types.integer(16)).value


class PlainFetcher(Fetcher):
    """A fetcher whose unit is a widest load, or is cut from two."""

    def __init__(self, layout: StagedLayout, tile: Scope, access: Access) -> None:
        self._is_aligned = layout.is_aligned(access)
        # Unless it is aligned, a whole load could pass the end of a run.
        inner = access.unit_axis if self._is_aligned else access.unbroken_axis
        super().__init__(layout, tile, access, inner)
        blank, loads = vectors.zeros(4, types.integer(32)), 1 if self._is_aligned else 2
        self._held = [[Variable(blank) for _ in range(loads)] for _ in self._rows]
        self.aim(tile)

    def aim(self, product: Scope) -> None:
        super().aim(product)
        # An index is followed once for the tile, and not at each step, unless it runs along k.
        self._picked = {
            row: self._window.offset(self._position(row))
            for row in (self._rows if self._panel.axis in self._access.picked else ())
        }

    def fetch(self, k: Int, depth: Int, stage: Pointer) -> None:
        for held, (source, valid) in zip(self._held, self._units(k, depth), strict=True):
            source = source.where(valid > 0, self._window.start)
            loaded = (
                [realign.load_words(source)]
                if self._is_aligned
                else realign.load_around(source, valid)
            )
            for variable, words in zip(held, loaded, strict=True):
                variable.set(words)

    def _arrived(self, k: Int, depth: Int) -> Iterator[ir.Value]:
        for held, (source, _) in zip(self._held, self._units(k, depth), strict=True):
            words, *more = (variable.get() for variable in held)
            yield realign.realigned([words, *more], source, self._dtype.size) if more else words

    def _element(self, position: dict[str, Int], exists: Int) -> ir.Value:
        window = self._window
        source = window.at(position).where(exists, window.start)
        return window.masked(position, window.load(source, 1))

    def _units(self, k: Int, depth: Int) -> Iterator[tuple[Pointer, Int]]:
        """Where each of the thread's units is, and how many of its bytes exist."""
        if not self._inner:
            return
        extents = {self._panel.axis: self._extent, "k": depth.at_most(self._panel.sizes["k"])}
        left = {axis: extents[axis] - self._own[axis] for axis in extents}
        valid = (left[self._inner] * self._dtype.size).at_most(WIDEST_ACCESS)
        step = self._window.moved({"k": k})
        start = step.start
        for row in self._rows:
            if self._picked:
                source = start + self._picked[row]
            elif step.picks:
                source = step.at(self._position(row))
            else:
                source = (
                    start + self._window.offset(self._own) + self._window.strides[self._outer] * row
                )
            yield source, (left[self._outer] > row).select(valid, 0)


class NearFetcher(PlainFetcher):
    """The fetcher for aligned rows, and a k that no index picks. A whole step takes no arithmetic
    in a lane."""

    def __init__(self, layout: StagedLayout, tile: Scope, access: Access) -> None:
        super().__init__(layout, tile, access)
        self._hardware, self._warp = layout.hardware, layout.hardware.warp()
        self._late_tile = partial(late_tile, layout.hardware, tile, access)
        self.near = NearUnits(self._hardware, tile, access, list(map(self._position, self._rows)))

    def fetch_whole(self, k: Int, stage: Pointer) -> None:
        for (held,), source in zip(self._held, self.near.at(k), strict=True):
            held.set(self._hardware.load_near(source))

    def fetch(self, k: Int, depth: Int, stage: Pointer) -> None:
        tile = self._late_tile()
        step = tile.window(self._access).moved({"k": (depth > 0).select(k, 0)})
        last = last_unit(tile, self._access, depth.at_most(self._panel.sizes["k"]))
        for (held,), unit in zip(self._held, self._late_units(), strict=True):
            held.set(realign.load_words(step.at(clamped(unit, last))))

    def _finished(self, k: Int, depth: Int, cuts: bool) -> Iterator[ir.Value]:
        arrived = [held.get() for (held,) in self._held]
        if not cuts:
            yield from arrived
            return
        window = self._late_tile().window(self._access)
        depth = depth.at_most(self._panel.sizes["k"])
        for words, unit in zip(arrived, self._late_units(), strict=True):
            yield window.masked(unit, cut(words, depth - unit["k"], self._inner, self._dtype.size))

    def _late_units(self) -> list[dict[str, Int]]:
        own = first_write(self._panel, self._access, self._run, late_thread(self._warp)).place
        return [own | {self._outer: own[self._outer] + row} for row in self._rows]
