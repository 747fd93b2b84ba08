"""Takes a row of sums in scratch through the epilogue."""

from collections.abc import Sequence

from gemmgen.dialects import types
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.epilogue import Fragment
from gemmgen.targets.outputs import Outputs
from gemmgen.targets.scope import Scope


def finish_row(
    outputs: Outputs,
    tile: Scope,
    corner: tuple[Int, Int],
    columns: Int,
    lanes: int,
    sums: Sequence[Pointer],
) -> None:
    """Masked stores are slow on some chips, so only a vector at the edge has a mask."""
    (row, left), dtype, whole = corner, tile.program.sums_dtype, columns & -lanes

    def write(column: Int, inside: Int | None) -> None:
        loaded = [
            (x + column * dtype.size).load(types.lanes(lanes, types.element(dtype))) for x in sums
        ]
        last = None if inside is None else tile.last()
        outputs.write(Fragment([row], left + column, [0], lanes, loaded, last, inside))

    with loop(0, whole, lanes) as column:
        write(column, None)
    with when(whole < columns):
        write(whole, columns - whole)
