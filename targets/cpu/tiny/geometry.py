"""The tiny cpu family's grid and preconditions. Its tile is a whole problem, or a strip of one."""

from gemmgen.model import facts, fields
from gemmgen.model.config import TinyCpuConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divides, equal
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.geometry import claiming_grid, useful_threads


def exact_axes(config: TinyCpuConfig, spec: Spec) -> str:
    return spec.across + "k" if config.in_strips else "mnk"


def grid(call: Facts, spec: Spec, config: TinyCpuConfig, chip: CpuChip) -> dict[str, Size]:
    return claiming_grid(call, useful_threads(call, spec, chip), call[fields.COUNT] // config.lanes)


def conditions(call: Facts, spec: Spec, config: TinyCpuConfig, chip: CpuChip) -> list[Size]:
    needs = [equal(call[axis], config.tile.size(axis)) for axis in exact_axes(config, spec)]
    inner = spec["d"].batch_axes[-1:]
    for operand in (spec[name] for name in config.adjacent):
        needs.append(equal(call[facts.stride(operand, inner)], operand.dtype.size))
    if inner not in ("", "p") and config.lanes > 1:
        needs.append(divides(config.lanes, call[facts.size(spec["d"], inner)]))
    return needs
