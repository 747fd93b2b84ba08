"""Finds the swizzle with which a panel's reads and writes meet in no bank."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.hardware import Read
from gemmgen.targets.gpu.panel import Flip, Panel, Swizzle, swizzled

_BANK_BYTES = 4
_BANKS_FOR_WRITES = 32
_LANES_IN_A_QUAD, _QUADS = 4, 8
_MOST_FLIPS = 3
_FLIPS = [
    Flip((2**bits - 1) * WIDEST_ACCESS << low, 2**shift)
    for bits in range(1, 5)
    for low in range(5 - bits)
    for shift in range(1, 9)
]


def spread_over_banks(
    panel: Panel, reads: Sequence[Read[int]], writes: Sequence[Read[int]], chip: RocmChip
) -> Panel:
    """With each lane's first read and write. The later ones only rename the banks."""
    panel = replace(panel, padding_bytes=0)
    phases = _phases(panel, writes, _BANKS_FOR_WRITES, ())
    phases += _phases(panel, reads, chip.banks, chip.wide_read_phases)

    def cycles(swizzle: Swizzle) -> int:
        return sum(
            max(
                Counter(
                    x % slots for x in {swizzled(x, swizzle) // width for x in offsets}
                ).values()
            )
            for offsets, width, slots in phases
        )

    best: Swizzle = ()
    while cycles(best) > len(phases) and len(best) < _MOST_FLIPS:
        best = min(((*best, x) for x in _FLIPS if x.mask < panel.size), key=cycles)
    return replace(panel, swizzle=best)


def _phases(
    panel: Panel, accesses: Sequence[Read[int]], banks: int, quads: Sequence[int]
) -> list[tuple[list[int], int, int]]:
    """The offsets that are served together, their width, and how many such the banks hold.

    They are those of adjacent lanes, but for the widest reads, which `quads` sorts.
    """
    width = max(accesses[0].width, _BANK_BYTES)
    slots = banks * _BANK_BYTES // width
    phases: dict[Hashable, list[int]] = defaultdict(list)
    for lane, (place, _) in enumerate(accesses):
        half, quad = divmod(lane // _LANES_IN_A_QUAD, _QUADS)
        offset = panel.offset(place)
        assert isinstance(offset, int)
        phases[(half, quads[quad]) if quads and width == WIDEST_ACCESS else lane // slots].append(
            offset
        )
    return [(offsets, width, slots) for offsets in phases.values()]
