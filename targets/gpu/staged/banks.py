"""Finds the swizzle with which a panel's reads and writes meet in no bank."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu.geometry import BANK_BYTES, BANKS, bank_cycles
from gemmgen.targets.gpu.hardware import Lane, Read
from gemmgen.targets.gpu.panel import Flip, Panel, Swizzle, swizzled

_LANES_IN_A_QUAD, _QUADS = 4, 8
_MOST_FLIPS = 3
_FLIPS = [
    Flip((2**bits - 1) * WIDEST_ACCESS << low, 2**shift)
    for bits in range(1, 5)
    for low in range(5 - bits)
    for shift in range(1, 9)
]


def first_write(panel: Panel, access: Access, run: int, thread: Lane) -> Read[Lane]:
    """A thread's first write to a panel. Threads lie along memory's rows, a `run` apart."""
    inner = access.unit_axis or panel.inner
    along = panel.sizes[inner] // run
    place = {inner: thread % along * run, "k" if inner != "k" else panel.axis: thread // along}
    is_dense = access.unit_axis == panel.inner
    return Read(place, WIDEST_ACCESS if is_dense else panel.dtype.size)


def spread_over_banks(
    panel: Panel, reads: Sequence[Read[int]], writes: Sequence[Read[int]], chip: GpuChip
) -> Panel:
    """The panel, swizzled for each lane's first read and write. Later ones only rename banks."""
    panel = replace(panel, padding_bytes=0)
    phases = _phases(panel, writes, BANKS, ())
    phases += _phases(panel, reads, chip.banks, chip.wide_read_phases)

    def cycles(swizzle: Swizzle) -> int:
        return sum(
            bank_cycles((swizzled(x, swizzle) for x in offsets), width, banks)
            for offsets, width, banks in phases
        )

    best: Swizzle = ()
    while cycles(best) > len(phases) and len(best) < _MOST_FLIPS:
        best = min(((*best, x) for x in _FLIPS if x.mask < panel.size), key=cycles)
    return replace(panel, swizzle=best)


def _phases(
    panel: Panel, accesses: Sequence[Read[int]], banks: int, quads: Sequence[int]
) -> list[tuple[list[int], int, int]]:
    """The offsets that are served together, their width, and the number of banks.

    They are those of adjacent lanes, but for the widest reads, which `quads` sorts.
    """
    width = max(accesses[0].width, BANK_BYTES)
    slots = banks * BANK_BYTES // width
    phases: dict[Hashable, list[int]] = defaultdict(list)
    for lane, (place, _) in enumerate(accesses):
        half, quad = divmod(lane // _LANES_IN_A_QUAD, _QUADS)
        offset = panel.offset(place)
        assert isinstance(offset, int)
        phase = (half, quads[quad]) if quads and width == WIDEST_ACCESS else lane // slots
        phases[phase].append(offset)
    return [(offsets, width, banks) for offsets in phases.values()]
