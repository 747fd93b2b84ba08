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
        places = fragment.places()
        for row in fragment.rows:
            starts = [output.at({down: row, across: fragment.left}) for output in self._outputs]
            reach = (row <= last_row).select(last_column - fragment.left, -1)
            for lane, column in ((i, x) for i, (own, x) in enumerate(places) if own is row):
                with when(reach >= column):
                    for output, start, values in zip(self._outputs, starts, results, strict=True):
                        place = start + column * output.strides[across]
                        output.store(place, vectors.lane(values, lane))
