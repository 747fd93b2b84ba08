"""When a configuration's kernel may run, and its grid, as Terms for the kernel to carry.

So a stored kernel needs nothing from the release that later launches it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gemmgen.model import facts, fields
from gemmgen.model.config import (
    Config,
    CpuConfig,
    HopperConfig,
    StagedConfig,
    TinyConfig,
    TinyCpuConfig,
)
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, equal, facts_in, is_at_most
from gemmgen.targets import wide_sums
from gemmgen.targets.chip import Chip, CpuChip
from gemmgen.targets.cpu import grid as cpu
from gemmgen.targets.cuda.hopper import grid as hopper
from gemmgen.targets.gpu import repack_sizes
from gemmgen.targets.gpu.staged import grid as staged
from gemmgen.targets.gpu.tiny import grid as tiny

_SIZES = {"m", "n", "k", fields.COUNT}


class Sizing(NamedTuple):
    """A field may be computed from those before it."""

    conditions: list[Size]
    fields: dict[str, Size]


def sizing(spec: Spec, config: Config, chip: Chip, depths: Sequence[Size] = ()) -> Sizing:
    """An edit may sum along another axis than k. `depths` are then its sums' lengths."""
    call = facts.Unknown()
    conditions, derived = _of_family(call, spec, config, chip)
    for depth in (x for x in depths if x != call["k"] and facts_in(x) <= _SIZES):
        if wide_sums.are_narrowed(spec, config):
            conditions.append(is_at_most(depth, wide_sums.LONGEST_NARROW_SUM))
        if isinstance(config, TinyCpuConfig):
            conditions.append(equal(depth, config.tile.k))
    return Sizing([*wide_sums.conditions(call, spec, config), *conditions], derived)


def _of_family(call: facts.Facts, spec: Spec, config: Config, chip: Chip) -> Sizing:
    if isinstance(config, CpuConfig | TinyCpuConfig):
        assert isinstance(chip, CpuChip)
        return Sizing(cpu.conditions(call, spec, config, chip), cpu.grid(call, spec, config, chip))
    assert not isinstance(chip, CpuChip)
    match config:
        case TinyConfig():
            return Sizing(tiny.conditions(call, spec, config, chip), tiny.grid(call, config))
        case StagedConfig():
            needs, grid = (
                staged.conditions(call, spec, config, chip),
                staged.grid(call, spec, config, chip),
            )
        case HopperConfig():
            needs, grid = hopper.conditions(call, spec, config), hopper.grid(call, spec, config)
    return Sizing(needs, grid | repack_sizes.copies(call, spec, config.repacked))
