"""A tile's rows are too short for the hardware's prefetcher to get ahead of them."""

from collections.abc import Iterable

from gemmgen.dialects.values import Int
from gemmgen.targets.arguments import View
from gemmgen.targets.cpu.blocking import CACHE_LINE, Blocking
from gemmgen.targets.cpu.factor import Factor


def next_rows(factor: Factor, blocking: Blocking, top: Int, left: Int) -> None:
    """Each register tile asks for one line of each of the rows below it."""
    k = left // blocking.columns * (CACHE_LINE // blocking.dtype.size)
    for row in range(blocking.rows, 2 * blocking.rows):
        factor.view.at({factor.axis: top + row, "k": k}).prefetch()


def results(outputs: Iterable[View], blocking: Blocking, corner: dict[str, Int], down: str) -> None:
    """The lines that a register tile's rows end in. The tile before brought their first."""
    for output in outputs:
        for row in range(blocking.rows):
            start = output.at(corner | {down: corner[down] + row})
            for byte in range(0, blocking.columns * output.dtype.size, CACHE_LINE):
                (start + (byte + CACHE_LINE - 1)).prefetch()
