"""Clones the epilogue onto the elements of a tile that one thread holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.values import Int
from gemmgen.passes.tile_program import Access, Elementwise, Expression, Position, Sums, Uniform
from gemmgen.targets.scope import Scope, clone


@dataclass(frozen=True)
class Fragment:
    """Elements of a tile: at each column, for each row, a run of adjacent elements across.

    `sums` has a vector in that order for each product. With `last`, the tile's last row and
    column inside the output, the fragment may overhang, and what it reads there is meaningless.
    """

    rows: Sequence[Int]
    columns: Sequence[Int]
    run: int
    sums: Sequence[ir.Value]
    last: tuple[Int, Int] | None = None

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns) * self.run

    def places(self) -> list[tuple[int, int, int]]:
        """For each lane, its row's and its column's number, and its place in the run."""
        return [
            (row, column, step)
            for column in range(len(self.columns))
            for row in range(len(self.rows))
            for step in range(self.run)
        ]


class Epilogue:
    """The epilogue of one tile. With `reads_runs`, a run of an input is loaded as one vector."""

    def __init__(self, scope: Scope, reads_runs: bool) -> None:
        self._scope = scope
        self._reads_runs = reads_runs
        self._windows = {access: scope.window(access) for access in scope.program.reads}

    def apply(self, fragment: Fragment) -> list[ir.Value]:
        """A vector of results for each of the program's writes."""
        known: dict[Expression, ir.Value] = {}

        def value_of(expression: Expression) -> ir.Value:
            if expression not in known:
                known[expression] = compute(expression)
            return known[expression]

        def compute(expression: Expression) -> ir.Value:
            match expression:
                case Sums(product):
                    return fragment.sums[product]
                case Uniform(value):
                    return vectors.splat(self._scope.scalar(value), fragment.size)
                case Position(axis):
                    return self._positions(axis, fragment)
                case Access():
                    return self._read(expression, fragment)
                case Elementwise(op, inputs):
                    result = types.lanes(fragment.size, types.scalar_of(op.result.type))
                    return clone(op, [value_of(x) for x in inputs], result)

        return [value_of(write.value) for write in self._scope.program.writes]

    def _positions(self, axis: str, fragment: Fragment) -> ir.Value:
        program = self._scope.program
        positions = [
            {program.down: fragment.rows[row], program.across: fragment.columns[column] + step}
            for row, column, step in fragment.places()
        ]
        return vectors.from_lanes([x.get(axis, Int.of(0)).as_index() for x in positions])

    def _read(self, access: Access, fragment: Fragment) -> ir.Value:
        window, program = self._windows[access], self._scope.program
        has_rows, has_columns = program.down in access.axes, program.across in access.axes
        width = fragment.run if self._reads_runs and access.unit_axis == program.across else 1

        def load(row_number: int, column_number: int, step: int) -> ir.Value:
            row, column = fragment.rows[row_number], fragment.columns[column_number] + step
            if fragment.last:
                # Clamping needs no branch. An aligned run that starts inside stays in its page.
                row = row.at_most(fragment.last[0])
                column = column.at_most(fragment.last[1] & -width)
            return window.load(window.at({program.down: row, program.across: column}), width)

        sources = [
            (
                (row * has_rows, column * has_columns, (step - step % width) * has_columns),
                step % width,
            )
            for row, column, step in fragment.places()
        ]
        loaded = {place: load(*place) for place in dict.fromkeys(place for place, _ in sources)}
        return vectors.from_lanes([vectors.lane(loaded[place], lane) for place, lane in sources])
