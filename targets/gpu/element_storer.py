"""The storer that takes any output: each thread writes its own elements, masked."""

from collections.abc import Sequence

from iree.compiler import ir

from gemmgen.dialects import vectors
from gemmgen.dialects.control import when
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.scope import Scope


class ElementStorer:
    def __init__(self, tile: Scope) -> None:
        self._program = tile.program
        self._outputs = [tile.window(write.access) for write in tile.program.writes]

    def store(self, fragment: Fragment, results: Sequence[ir.Value]) -> None:
        assert fragment.last
        last_row, last_column = fragment.last
        down, across = self._program.down, self._program.across
        for lane, (row_number, column_number, step) in enumerate(fragment.places()):
            row, column = fragment.rows[row_number], fragment.columns[column_number] + step
            with when((row <= last_row) & (column <= last_column)):
                for output, values in zip(self._outputs, results, strict=True):
                    output.store(output.at({down: row, across: column}), vectors.lane(values, lane))
