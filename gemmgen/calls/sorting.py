"""Fits the kernel that sorts an expert layer's choices."""

from gemmgen import cache
from gemmgen.arrays.array import Device
from gemmgen.calls.machines import machine_of
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.shapes import check_size
from gemmgen.model import fields, sorting
from gemmgen.model.dtypes import DType
from gemmgen.model.sorting import COUNT_BYTES, Sorting
from gemmgen.targets.chip import GpuChip

# With more, a second launch takes less time than one block does.
_MOST_CHOICES_ALONE = 2 * sorting.THREADS
# Few, since each block reads the counts of all.
_MOST_BLOCKS = 64


def prepared_sort(ids: DType, choices: int, top: int, groups: int, device: Device) -> Prepared:
    """The sort's kernel, with all its arguments but the addresses that `model/sorting.py` names."""
    target, warps = _chip_of(device)
    check_size("the number of choices", choices)
    is_alone = not device.is_card or bool(choices <= _MOST_CHOICES_ALONE)
    blocks = 1 if is_alone else min(-(-choices // sorting.THREADS), _MOST_BLOCKS)
    counters = min(warps, (sorting.SHARED_BYTES // COUNT_BYTES - 1) // max(groups, 1) - 1)
    counts = (not is_alone) * blocks * groups if device.is_card else 2 * groups + 2
    values: dict[str, float] = {sorting.CHOICES: choices, sorting.TOP: top, sorting.GROUPS: groups}
    values |= {fields.WORKERS: blocks, sorting.COUNTERS: counters}
    kernel = cache.kernel_for(Sorting(ids, target, is_alone))
    return Prepared(kernel, values, counts * COUNT_BYTES, 0)


def _chip_of(device: Device) -> tuple[str, int]:
    """The device's target, and the warps in a block of the sort."""
    chip = machine_of(device).chip
    return chip.name, sorting.THREADS // chip.warp_size if isinstance(chip, GpuChip) else 1
