"""The tiny cpu family's grid and preconditions. Its tile is a whole problem, or a strip of one."""

from gemmgen.model import facts, fields
from gemmgen.model.config import TinyCpuConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divides, equal
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.geometry import claiming_grid, even_grid, threads_for, unpacked_cycles
from gemmgen.targets.parts.geometry import own_size

LARGEST_SIDE = 64
SHARES_A_PAGE = 1024  # The hardware prefetches problems whose operands have fewer bytes.


def exact_axes(config: TinyCpuConfig, spec: Spec) -> str:
    return spec.across + "k" if config.in_strips else "mnk"


def grid(call: Facts, spec: Spec, config: TinyCpuConfig, chip: CpuChip) -> dict[str, Size]:
    cycles, count = unpacked_cycles(call, spec, chip), call[fields.COUNT]
    if config.in_strips:
        return claiming_grid(call, threads_for(call, cycles), count)
    return even_grid(call, cycles, count // config.lanes)


def conditions(call: Facts, spec: Spec, config: TinyCpuConfig, chip: CpuChip) -> list[Size]:
    needs = [equal(own_size(call, spec, x), config.tile.size(x)) for x in exact_axes(config, spec)]
    inner = spec["d"].batch_axes[-1:]
    for operand in (spec[name] for name in config.adjacent):
        needs.append(equal(call[facts.stride(operand, inner)], operand.dtype.size))
    if inner not in ("", "p") and config.lanes > 1:
        needs.append(divides(config.lanes, call[facts.size(spec["d"], inner)]))
    return needs
