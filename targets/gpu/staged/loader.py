"""Copies one k step of a factor into its panel, with zeros where the factor ends."""

from collections.abc import Iterator
from functools import cache

from iree.compiler.dialects import arith

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import either, loop, when
from gemmgen.dialects.values import Int, Pointer, all_of
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.gpu.geometry import LINE, NARROWEST_COPY
from gemmgen.targets.gpu.realign import load_realigned
from gemmgen.targets.gpu.staged.geometry import PREFETCHED_DEPTH
from gemmgen.targets.gpu.staged.layout import StagedLayout
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope

# In a copy that transposes, this many lanes take a sector, and the rest go to other banks.
_LANES_ALONG_A_TRANSPOSED_ROW = 8

_Pick = tuple[Int | int, Int | None]
"""A row's offset, and whether it is there, unless that is sure."""


class Loader:
    """One factor's loader. Lanes lie along its rows, and each takes `width` bytes at a time."""

    def __init__(self, layout: StagedLayout, tile: Scope, access: Access) -> None:
        panel, _ = layout.panels[access]
        self._hardware, self._threads, self._panel = layout.hardware, layout.threads, panel
        self._window = tile.at({"k": Int.of(0)}).window(access)
        self._extent = tile.extent(panel.axis).to(32) * access.width(panel.axis)
        if self._window.exists is not None:
            self._extent = self._window.exists.select(self._extent, 0)
        self._inner = access.unit_axis or panel.inner
        self._outer = panel.axis if self._inner == "k" else "k"
        is_dense = access.unit_axis == panel.inner
        self._width = max(layout.alignment(access) if is_dense else 0, panel.dtype.size)
        self._varies = access.operand.storage == "table"
        # A wider load could pass the end of a run.
        self._realigns = self._width < NARROWEST_COPY and access.unbroken_axis == panel.inner
        # An index is followed once for the tile, and not at each step, unless it runs along k.
        self._picked: dict[int, _Pick] = {}
        if panel.axis in access.picked:
            own, further = self._share(WIDEST_ACCESS if self._realigns else self._width)
            for i in further[panel.axis]:
                self._picked[i] = _pick(self._window, panel.axis, own[panel.axis] + i)

    def copy_if(self, exists: Int, k: Int, stage: Pointer, depth: Int | None = None) -> None:
        """Copy a step if it `exists`, with no branch if copies are asynchronous. With no `depth`,
        k fills it.

        A copy of all or nothing takes the fewest instructions, so only k cuts a unit. One that
        starts inside the factor stays in its page, and the rest of it reaches only sums that are
        never stored.
        """
        panel, width, step = self._panel, self._width, self._panel.sizes["k"]
        may_cut = depth is not None and self._inner == "k"
        depth = Int.of(step, 32) if depth is None else depth.at_most(step)
        if width < NARROWEST_COPY:
            with when(exists):
                self.copy(k, depth, stage)
            return
        extents = {panel.axis: exists.select(self._extent, 0), "k": depth}
        source = self._window.moved({"k": k})
        for origin, place, valid in self._units(source, stage, width, extents, width):
            size = valid if may_cut else (valid > 0).select(Int.of(width, 32), 0)
            self._hardware.copy(place, origin, width, size)

    def copy(self, k: Int, depth: Int, stage: Pointer) -> None:
        """Copy the step at `k`, where `depth` is what is left of k."""
        panel, width = self._panel, self._width
        extents = {panel.axis: self._extent, "k": depth.at_most(panel.sizes["k"])}
        source = self._window.moved({"k": k})
        if width >= NARROWEST_COPY:
            self._start_copies(source, stage, width, extents)
        elif not self._realigns:
            self._move_elements(source, stage, extents)
        elif self._varies:
            aligned, unaligned = either(self._window.is_aligned(self._inner, WIDEST_ACCESS))
            with aligned:
                self._start_copies(source, stage, WIDEST_ACCESS, extents)
            with unaligned:
                self._realign(source, stage, extents)
        else:
            self._realign(source, stage, extents)

    def prefetch(self, depth: Int) -> None:
        """Ask L2 for all of a short k, which ends before a ring can hide memory's latency."""
        panel, thread = self._panel, self._hardware.thread()
        sizes = {panel.axis: panel.sizes[panel.axis], "k": PREFETCHED_DEPTH}
        extents = {panel.axis: self._extent, "k": depth.at_most(PREFETCHED_DEPTH)}
        run = LINE // panel.dtype.size
        along = min(max(1, sizes[self._inner] // run), self._threads)
        column = thread % along * run
        with (
            when(column < extents[self._inner]),
            loop(thread // along, extents[self._outer], self._threads // along) as row,
        ):
            self._hardware.prefetch(self._window.at({self._outer: row, self._inner: column}))

    def _start_copies(
        self, source: View, stage: Pointer, width: int, extents: dict[str, Int]
    ) -> None:
        for origin, place, valid in self._units(source, stage, width, extents, width):
            self._hardware.copy(place, origin, width, valid)

    def _realign(self, source: View, stage: Pointer, extents: dict[str, Int]) -> None:
        for origin, place, valid in self._units(source, stage, WIDEST_ACCESS, extents, 1):
            place.store(
                load_realigned(origin, valid, source.start, self._panel.dtype.size), WIDEST_ACCESS
            )

    def _move_elements(self, source: View, stage: Pointer, extents: dict[str, Int]) -> None:
        dtype = self._panel.dtype
        zero = vectors.zeros(1, types.held(dtype))
        for origin, place, valid in self._units(source, stage, dtype.size, extents, 1):
            element = self._window.load(origin.where(valid > 0, source.start), 1)
            place.store(arith.select((valid > 0).value, element, zero), dtype.size)

    def _share(self, width: int) -> tuple[dict[str, Int], dict[str, range]]:
        """The position of this thread's first unit, and how much further on its units lie."""
        panel, inner, outer, thread = self._panel, self._inner, self._outer, self._hardware.thread()
        run = width // panel.dtype.size
        most = (
            self._hardware.chip.warp_size if inner == panel.inner else _LANES_ALONG_A_TRANSPOSED_ROW
        )
        along = min(panel.sizes[inner] // run, most)
        steps = {outer: self._threads // along, inner: along * run}
        own = {outer: thread // along, inner: thread % along * run}
        return own, {axis: range(0, panel.sizes[axis], step) for axis, step in steps.items()}

    def _units(
        self, source: View, stage: Pointer, width: int, extents: dict[str, Int], alignment: int
    ) -> Iterator[tuple[Pointer, Pointer, Int]]:
        """Each of this thread's units: where it is, where it goes, and how many bytes exist."""
        panel, inner, outer = self._panel, self._inner, self._outer
        (own, further), strides = self._share(width), dict(self._window.strides)
        if self._varies:
            # A lone row's pitch may be anything, and even a copy of no bytes must be aligned.
            strides[outer] = Int.of(strides[outer]) & -alignment

        @cache
        def found(axis: str, steps: int) -> _Pick:
            if axis in strides:
                return strides[axis] * steps, None
            return _pick(source, "k", own["k"] + steps) if axis == "k" else self._picked[steps]

        row, column = own[outer], own[inner]
        first = source.start + sum(own[x].to(64) * strides[x] for x in own if x in strides)
        rows_left, bytes_left = extents[outer] - row, (extents[inner] - column) * panel.dtype.size
        has_idle_threads = further[outer].step > panel.sizes[outer]
        with when(row < panel.sizes[outer] if has_idle_threads else Int.of(1, 1)):
            for i in further[outer]:
                row_start = first + found(outer, i)[0]
                for j in further[inner]:
                    left = bytes_left - j * panel.dtype.size
                    if width == panel.dtype.size:
                        valid = ((rows_left > i) & (left > 0)).select(Int.of(width, 32), 0)
                    else:
                        valid = (rows_left > i).select(left.at_least(0).at_most(width), 0)
                    if (holds := all_of(found(outer, i)[1], found(inner, j)[1])) is not None:
                        valid = holds.select(valid, 0)
                    place = panel.place(stage, own, {outer: i, inner: j})
                    yield row_start + found(inner, j)[0], place, valid


def _pick(view: View, axis: str, position: Int) -> _Pick:
    return view.picks[axis].offset(position), view.picks[axis].holds(position)
