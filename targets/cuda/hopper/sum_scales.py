"""Multiplies the sums over a chunk of k by their rows' and columns' scales."""

from collections.abc import Sequence
from functools import cache, reduce

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer
from gemmgen.passes.tile_program import Product
from gemmgen.targets.cuda.hopper.geometry import COLUMNS_AT_ONCE, ROWS_AT_ONCE
from gemmgen.targets.cuda.hopper.layout import HopperLayout
from gemmgen.targets.cuda.hopper.scale_tables import ScaleTable
from gemmgen.targets.cuda.hopper.wgmma import LANES_IN_A_ROW, RUN


class SumScales:
    """The scales of one thread's Accumulator of some `products`, whose first row is `row` of the
    stage.

    Where columns share scales, all are read at once, before the stage is freed. Otherwise each is
    read as it is needed, and the stage `is_needed` to the end.
    """

    def __init__(
        self,
        layout: HopperLayout,
        products: Sequence[Product],
        scales: Pointer,
        row: Int,
        lane: Int,
        k: int,
    ) -> None:
        tables = {x.value: x for x in layout.scale_tables}
        self._tables = [[tables[x.value] for x in product.scales] for product in products]
        self._layout, self._row, self._left = layout, row, lane % LANES_IN_A_ROW * RUN

        @cache
        def read(table: ScaleTable, first: Int | None, entry: int) -> Number:
            place = entry if first is None else first + entry
            return Number(vectors.lane(table.load(scales, place, k // table.chunk, 1), 0))

        self._read, self._times = read, cache(Number.__mul__)
        columns = (x for each in self._tables for x in each if x.axis == layout.column_axis)
        self.is_needed = any(x.group < COLUMNS_AT_ONCE for x in columns)
        for number in range(0 if self.is_needed else len(products) * layout.product_columns // 2):
            self._scale(number)

    def add(self, number: int, total: ir.Value, step: ir.Value) -> ir.Value:
        own, scale = Number(step).to(total.type), self._scale(number)
        return own.times_plus(1 if scale is None else scale, Number(total)).value

    def _scale(self, register: int) -> Number | None:
        product, own = divmod(register, self._layout.product_columns // 2)
        below, column = own // RUN % 2 * ROWS_AT_ONCE, own // 4 * COLUMNS_AT_ONCE + own % RUN

        def of(table: ScaleTable) -> Number:
            if table.axis == self._layout.row_axis:
                return self._read(table, self._row, below)
            if table.group == 1:
                return self._read(table, self._left, column)
            return self._read(table, None, column // table.group)

        tables = self._tables[product]
        return reduce(self._times, map(of, tables)) if tables else None
