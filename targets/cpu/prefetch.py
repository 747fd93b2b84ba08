"""A tile's rows are too short for the hardware's prefetcher to get ahead of them."""

from gemmgen.dialects.control import loop
from gemmgen.dialects.values import Int
from gemmgen.targets.cpu.factor import Factor
from gemmgen.targets.cpu.geometry import CACHE_LINE, Blocking
from gemmgen.targets.parts.arguments import View


def next_rows(factor: Factor, blocking: Blocking, top: Int, left: Int) -> None:
    """Each register tile asks for one line of each of the rows below it."""
    k = left // blocking.columns * (CACHE_LINE // blocking.dtype.size)
    for row in range(blocking.rows, 2 * blocking.rows):
        factor.view.at({factor.axis: top + row, "k": k}).prefetch(level=2)


def results(
    output: View, blocking: Blocking, corner: dict[str, Int], down: str, columns: Int
) -> None:
    """The lines that a register tile's rows end in. The tile before brought their first."""
    start = output.at(corner) + (CACHE_LINE - 1)
    with loop(0, columns * output.dtype.size, CACHE_LINE) as byte:
        for row in range(blocking.rows):
            (start + byte + output.strides[down] * row).prefetch(level=1)
