"""A tile of one row, or a few. It passes over the across factor once, so that is read in place."""

from collections.abc import Iterator
from functools import reduce
from itertools import product as every

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop, on_stack, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.code_lines import CodeLines, are_code_lines
from gemmgen.targets.cpu.factor import Factor
from gemmgen.targets.cpu.finishing import finish_row
from gemmgen.targets.cpu.geometry import CACHE_LINE
from gemmgen.targets.cpu.lines import LINES_AHEAD, Lines, PlainLines, reorder
from gemmgen.targets.parts.outputs import TileOutputs
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.slices import initial_sums, own_steps
from gemmgen.targets.parts.steps import depth_left, each_step

_SUMS_IN_FLIGHT = 8
"""So many chains of multiply-adds hide one another's latency."""


class _Rows:
    """A buffer with a row for each of the tile's."""

    def __init__(self, dtype: DType, rows: int, length: int) -> None:
        self._size, self._pitch = dtype.size, length + CACHE_LINE // dtype.size
        self._start = on_stack(types.element(dtype), rows * self._pitch, CACHE_LINE)

    def at(self, row: Int | int, position: Int | int = 0) -> Pointer:
        return self._start + (row * self._pitch + position) * self._size


class FewRows:
    def __init__(self, tile: Scope, chip: CpuChip) -> None:
        self._tile, self._program, self._chip = tile, tile.program, chip
        self._scalar = types.element(tile.program.sums_dtype)
        self._lanes = chip.vector_bytes // tile.program.sums_dtype.size
        self._vector = types.lanes(self._lanes, self._scalar)
        self._most = tile.program.tile[tile.program.down]
        self._height = tile.extent(tile.program.down) if self._most > 1 else Int.of(1)

    def emit(self) -> None:
        tile, program, lanes = self._tile, self._program, self._lanes
        down, across = program.down, program.across
        axes = "k", *(across for _ in program.products)
        rows, *sums = (_Rows(program.sums_dtype, self._most, program.tile[x]) for x in axes)
        # Whole pieces are added to the sums, and a piece of codes is several vectors.
        is_widened = any(x.widening for x in program.factors(across))
        piece = 2 * self._chip.vector_bytes if is_widened else max(lanes, PlainLines.streams)
        reach = (tile.extent(across) + (piece - 1) & -piece).at_most(program.tile[across])
        with loop(0, self._most) as row, loop(0, reach, lanes) as column:
            for own, initial in zip(sums, initial_sums(tile, None), strict=True):
                own.at(row, column).store(vectors.splat(initial, lanes))
        orders = {}
        with each_step(tile, *own_steps(tile, None)) as step:
            depth, copied = depth_left(step).at_most(program.tile["k"]), None
            for product, own in zip(program.products, sums, strict=True):
                left, right = (Factor.of(step, product.factor(x), x, depth) for x in (down, across))
                lines = self._lines(step, right)
                order = lines.order if right.unit_axis == "k" else list(range(lanes))
                if copied != (left.access, order):
                    self._copy(left, rows, order)
                copied = left.access, order
                if right.unit_axis == "k":
                    self._add_dots(rows, right, lines, own)
                else:
                    self._add_multiples(rows, right, lines, own)
                    orders[own] = [lines.order.index(x) for x in sorted(lines.order)]
        with loop(0, self._height) as row:
            for own, order in orders.items():
                reorder(own.at(row), tile.extent(across), self._scalar, order)
            finished, corner = [x.at(row) for x in sums], (row, Int.of(0))
            finish_row(TileOutputs(tile), tile, corner, tile.extent(across), lanes, finished)

    def _lines(self, step: Scope, factor: Factor) -> Lines:
        if are_code_lines(step, factor, self._chip):
            return CodeLines(step, factor, self._chip)
        return PlainLines(factor, self._lanes, self._scalar)

    def _copy(self, factor: Factor, rows: _Rows, order: list[int]) -> None:
        """Copy the down factor's rows, in the order of the other factor's lanes, and filled out
        with zeros."""
        depth, lanes = factor.sizes["k"], self._lanes
        with loop(0, self._height) as row:
            if len(order) > lanes:
                rows.at(row, depth - 1 & -len(order)).store(vectors.zeros(len(order), self._scalar))
            for start, is_cut in _pieces(depth, lanes):
                values = factor.run("k", row, start, lanes, self._scalar, is_cut)
                rows.at(row, start).store(values)
            reorder(rows.at(row), depth, self._scalar, order)

    def _heights(self) -> Iterator[range]:
        """Enters a branch for each power of two, and gives the rows that it multiplies."""
        for height in (1 << bit for bit in range(self._most.bit_length())):
            with when((self._height > height // 2) & (self._height <= height)):
                yield range(height)

    def _add_dots(self, rows: _Rows, factor: Factor, lines: Lines, sums: _Rows) -> None:
        lanes, size, streams = self._lanes, self._program.sums_dtype.size, range(lines.streams)
        ahead = factor.view.spacing(factor.axis) * LINES_AHEAD
        with loop(0, factor.sizes[factor.axis], len(streams)) as first:
            pieces = [lines.line(first + x, x) for x in streams]
            for own in self._heights():
                chains = max(1, _SUMS_IN_FLIGHT // len(streams) // max(2, len(own)))
                zeros = vectors.zeros(lanes, self._scalar)
                starts = [rows.at((self._height - 1).at_most(x)) for x in own]
                dots = {x: Variable(zeros) for x in every(own, range(chains), streams)}
                for k, is_cut in _pieces(factor.sizes["k"], len(lines.order)):
                    for stream, piece in enumerate(pieces):
                        (factor.at(first + stream, k) + ahead).prefetch(level=1)
                        for (place, right), row in every(enumerate(piece(k, is_cut)), own):
                            left = (starts[row] + (k + place * lanes) * size).load(self._vector)
                            dot = dots[row, place % chains, stream]
                            dot.set(vectors.multiply_add(left, right, dot.get()))
                for row in own:
                    each = [dots[row, y, x].get() for x in streams for y in range(chains)]
                    _add_to(sums.at(row, first), _totals(each, len(streams)))

    def _add_multiples(self, rows: _Rows, factor: Factor, lines: Lines, sums: _Rows) -> None:
        depth, lanes, streams = factor.sizes["k"], self._lanes, lines.streams
        for first, last, count in ((0, depth & -streams, streams), (depth & -streams, depth, 1)):
            with loop(first, last, count) as k:
                pieces = [lines.line(k + x, x) for x in range(count)]
                with loop(0, self._height) as row:
                    elements = [rows.at(row, k + x).load(self._scalar) for x in range(count)]
                    for column, is_cut in _pieces(factor.sizes[factor.axis], len(lines.order)):
                        totals = [vectors.zeros(lanes, self._scalar)] * (len(lines.order) // lanes)
                        for i, (left, piece) in enumerate(zip(elements, pieces, strict=True)):
                            factor.at(column, k + (i + LINES_AHEAD)).prefetch(level=1)
                            totals = [
                                vectors.multiply_add(vectors.splat(left, lanes), *x)
                                for x in zip(piece(column, is_cut), totals, strict=True)
                            ]
                        for place, total in enumerate(totals):
                            _add_to(sums.at(row, column + place * lanes), total)


def _pieces(size: Int, length: int) -> Iterator[tuple[Int, bool]]:
    """Enters the loop over whole pieces, and then the branch for one that is cut."""
    whole = size & -length
    with loop(0, whole, length) as start:
        yield start, False
    with when(whole < size):
        yield whole, True


def _totals(each: list[ir.Value], count: int) -> ir.Value:
    """The sum of the lanes in each of `count` equal runs of the vectors."""
    share = len(each) // count
    runs = (map(Number, each[x : x + share]) for x in range(0, len(each), share))
    totals = vectors.concatenate([reduce(Number.__add__, x).value for x in runs])
    while totals.type.shape[0] > count:
        even, odd = vectors.separate(totals, 2)
        totals = (Number(even) + Number(odd)).value
    return totals


def _add_to(sums: Pointer, values: ir.Value) -> None:
    sums.store((Number(sums.load(values.type)) + Number(values)).value)
