"""A vector holds part of one problem's row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, at_function_entry, loop, on_stack, when
from gemmgen.dialects.values import Int
from gemmgen.passes.tile_program import Access
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.geometry import CACHE_LINE, LISTED_AT_ONCE
from gemmgen.targets.cpu.lookahead import Lookahead
from gemmgen.targets.cpu.tiny.emitter import UNROLL, Emitter, in_blocks
from gemmgen.targets.cpu.tiny.geometry import SHARES_A_PAGE
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import own_steps
from gemmgen.targets.parts.steps import each_step


class AlongRows(Emitter):
    def __init__(self, problem: Scope, chip: CpuChip) -> None:
        program = problem.program
        super().__init__(problem, chip, chip.vector_bytes // program.sums_dtype.size)
        self._outputs = TileOutputs(problem)
        self._has_masks = all(
            x.dtype.size in chip.masked_sizes for x in program.factors(program.across)
        )
        if not program.is_joined:
            self._aim(problem.at({"k": Int.of(0)}))

    def _aim(self, start: Scope) -> None:
        program = self._program
        self._views = {x: _or_zeros(start, x) for x in program.factors(program.down)}
        for access in program.factors(program.across):
            view, is_dense = _or_zeros(start, access), access.unit_axis == program.across
            self._views[access] = view if is_dense else self._packed(view, access, start.stop("k"))

    @contextmanager
    def _each_product(self) -> Iterator[Int]:
        """Enters each product, and gives its k. A block's sums stay in registers through the whole
        segment."""
        if not self._program.is_joined:
            yield self._problem.stop("k")
            return
        with each_step(self._problem, *own_steps(self._problem, None)) as member:
            self._aim(member.at({"k": Int.of(0)}))
            yield Int.of(self._program.tile["k"])

    def look_ahead(self, following: Scope) -> None:
        """Prefetch the next problem. The hardware foresees it only if problems share a page."""
        program = self._program
        sizes = [
            x.dtype.size * prod(program.tile.get(axis, 1) for axis in x.axes)
            for x in Lookahead.accesses(program)
        ]
        is_foreseen = max(sizes, default=0) < SHARES_A_PAGE and not program.gather
        if program.tile["k"] < UNROLL or is_foreseen or program.is_joined:
            return
        lines = sum(size // CACHE_LINE + 2 for size in sizes)
        self._ahead = Lookahead(program, on_stack(types.integer(64), lines + LISTED_AT_ONCE), lines)
        self._ahead.expect(following.at({"k": Int.of(0)}))
        self._ahead.list_lines()

    def _packed(self, view: View, access: Access, depth: Int) -> View:
        """A copy of a factor with dense rows. One that problems share is copied just once."""
        axis, size = self._program.across, view.dtype.size
        columns = self._program.tile[axis]
        start = on_stack(types.integer(8), self._program.tile["k"] * columns * size, CACHE_LINE)
        copy = View(view.dtype, start, {axis: size, "k": columns * size}, view.memory)
        with at_function_entry():
            source = IntVariable(0)
        # In a table, one address may come with several strides.
        is_held = source.get().equals(view.start.address()) & int(access.operand.storage == "array")
        with when(~is_held), loop(0, depth) as k:
            source.set(view.start.address())

            def move(left: Int, count: int) -> None:
                elements = [view.load(view.at({axis: left + i, "k": k})) for i in range(count)]
                copy.store(copy.at({axis: left, "k": k}), vectors.from_lanes(elements))

            in_blocks(columns, self._run, move)
        return copy

    def _lanes(self, columns: int) -> int:
        """The lanes to load. Where masks are cheap, any number of columns is one vector."""
        return 1 << (columns - 1).bit_length() if self._has_masks else columns

    def _down(self, access: Access, row: Int, k: Int, lanes: int) -> ir.Value:
        view = self._views[access]
        element = view.load(view.at({self._program.down: row, "k": k}))
        return vectors.splat(self._widened(element, access), lanes)

    def _across(self, access: Access, column: Int, columns: int, k: Int) -> ir.Value:
        view = self._views[access]
        lanes = self._lanes(columns)
        inside = Int.of(columns) if columns < lanes else None
        elements = view.load(view.at({self._program.across: column, "k": k}), lanes, inside)
        return self._widened(elements, access)

    def _finish(self, row: Int, column: Int, columns: int, sums: Sequence[ir.Value]) -> None:
        sums = [vectors.lanes_of(x, range(columns)) for x in sums]
        self._outputs.write(Fragment([row], column, [0], columns, sums))


def _or_zeros(start: Scope, access: Access) -> View:
    """A factor's window. A matrix that an index does not pick is one row of zeros, so that no load
    needs a mask."""
    view = start.window(access)
    if view.exists is None:
        return view
    count = max(start.program.tile.values())
    zeros = on_stack(view.element, count, CACHE_LINE)
    with when(~view.exists), loop(0, count) as i:
        (zeros + i * view.dtype.size).store(vectors.zeros(1, view.element))
    strides = {
        axis: x if axis == access.unit_axis else view.exists.select(x, 0)
        for axis, x in view.strides.items()
    }
    return replace(view, start=view.start.where(view.exists, zeros), strides=strides, exists=None)
