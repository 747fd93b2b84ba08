"""The staged family's configurations, and an estimate of their cycles."""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from math import ceil, prod

from gemmgen.model.config import StagedConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.spec import Spec
from gemmgen.targets.gpu.geometry import NARROWEST_COPY, with_copies
from gemmgen.targets.gpu.staged import geometry
from gemmgen.targets.heuristics import estimates, slicing
from gemmgen.targets.heuristics.estimates import GpuCase, average_tiles, slowest
from gemmgen.targets.heuristics.invariance import needs_hopper, needs_streamed

_SCHEDULERS = 4
_BUFFERED_STAGES = 2
_CYCLES_FOR_A_STRAY_ELEMENT = 0.5  # With no unit stride, each lane may take a sector of its own.


def candidates(case: GpuCase) -> Iterator[StagedConfig]:
    problem, call, chip, _ = case
    spec, dtype, wide = problem.spec, problem.spec.widened, estimates.needs_wide_sums(problem)
    may_prefetch = spec.mode == "grouped" and chip.copies_ahead
    for repacked in dict.fromkeys(["", estimates.repackable(call, spec, picks=True)]):
        a, b = (
            WIDEST_ACCESS if name in repacked else max(problem.alignment(name).start, dtype.size)
            for name in "ab"
        )
        if not chip.copies_ahead:
            # Its loader has one way with all rows that are not fully aligned.
            a, b = (x if x == WIDEST_ACCESS else dtype.size for x in (a, b))
        can_buffer = chip.copies_ahead and min(a, b) < NARROWEST_COPY and _has_whole_rows(spec)
        feeds = (False, True) if can_buffer else (False,)
        tilings = geometry.tilings(chip, dtype, wide)
        for buffered, tiling, sliced in product(feeds, tilings, (False, True)):
            is_short = 2 * tiling.depth < problem.k <= geometry.PREFETCHED_DEPTH
            prefetches = may_prefetch and is_short and not buffered
            stages = _BUFFERED_STAGES if buffered else tiling.stages
            common = tiling.tile(spec), tiling.warps, stages, (a, b), repacked
            config = StagedConfig(*common, sliced, prefetches, tiling.pipelined, wide, buffered)
            is_wanted = not sliced or slicing.may_repay(problem, config)
            if is_wanted and all(geometry.conditions(call, spec, config, chip)):
                yield config


def is_invariant(case: GpuCase, config: StagedConfig) -> bool:
    """The last step goes first, unless it is buffered, so the depth of a step decides the order.
    A copy that turns a factor may order the terms within one otherwise."""
    spec, thin = case.problem.spec, geometry.THIN_ROWS
    usual = (x for x in geometry.tilings(case.chip, spec.widened, False) if x.down > thin)
    ((commonest, _),) = Counter(x.depth for x in usual).most_common(1)
    return (
        not (needs_hopper(spec, case.chip) or needs_streamed(spec))
        and not (config.sliced or config.buffered or config.repacked)
        and config.tile.k == commonest
        and config.tile.size(spec.down) > thin
    )


def _has_whole_rows(spec: Spec) -> bool:
    return all(spec[x].unit_axis and spec[x].unit_axis not in spec[x].picked for x in "ab")


def cycles(case: GpuCase, config: StagedConfig) -> float:
    """The time of whichever is the limit: instructions, a lone block's latency, L2 or memory."""
    problem, call, chip, _ = case
    spec, tile, warps, costs = problem.spec, config.tile, prod(config.warps), case.costs.staged
    dtype, (down, across) = spec.widened, (spec.down, spec.across)
    share = {down: tile.size(down) // config.warps[0], across: tile.size(across) // config.warps[1]}
    tiles = {axis: average_tiles(problem, axis, tile.size(axis)) for axis in "mnk"}
    busy = prod(average_tiles(problem, x, size) / tiles[x] for x, size in share.items())
    busy += costs.idle_warp * (warps - busy)
    slices, deepest, cutting = slicing.cuts(
        case, config, geometry.sliced_residents(spec, config, chip)
    )
    steps = tiles["k"] / slices
    waves = ceil(problem.count * tiles["m"] * tiles["n"] * slices / call[PROCESSORS])
    residents = geometry.residents(spec, config, chip)
    # A multiprocessor's first blocks end together, so one takes two of the few that are left.
    waves += spec.has_uniform_tiles and residents > 1 and waves == residents + 1

    multiply_adds = prod(share.values()) * tile.k * dtype.parts**2 * spec.width("n")
    step = busy * (multiply_adds / _atom_rate(case) * costs.multiplying) + _copying(case, config)
    inside = {axis: problem.size(axis) / tiles[axis] for axis in "mn"}
    is_aligned = min(problem.alignment("d")) >= WIDEST_ACCESS
    stored = costs.stored_words / max(1, dtype.real.size / 4) if is_aligned else costs.stored_singly
    storing = prod(inside.values()) * dtype.parts / stored
    work = steps * step + storing + warps * costs.warp_start

    wait = costs.copy_latency / (config.stages - 1) / (1 + config.prefetches)
    realigned = sum(x <= 2 for x in config.alignments) / 2
    wait += costs.realigned_latency * realigned * (tile.m + tile.n) * tile.k * dtype.size / warps
    wait = costs.buffered_latency if config.buffered else wait
    own_step = step * max(1, _SCHEDULERS / warps) * costs.running_alone
    own_step = slowest(own_step, wait, norm=costs.step_norm)
    ends = costs.tile_latency + storing * _SCHEDULERS / warps
    alone = max(max(1, waves / residents) * (ends + steps * own_step), ends + deepest * own_step)

    loaded = sum(size * spec.width(axis) for axis, size in inside.items())
    l2 = waves * loaded * problem.k / slices * dtype.size / costs.l2_bytes
    memory = estimates.memory_cycles(case) * costs.memory
    total = slowest(waves * work, alone, l2, memory, norm=costs.norm)
    if spec.mode == "grouped":
        total += costs.tail * work * min(waves, residents) * _unevenness(problem)
    return costs.start + total + cutting + estimates.repacking_cycles(case, config.repacked)


def _unevenness(problem: Problem) -> float:
    """From 0, where a table's problems are all as deep, to 1."""
    if "k" in problem.guessed or not problem.largest_k:
        return 1
    return min(max(problem.largest_k / max(problem.k, 1) - 1, 0), 1)


def _atom_rate(case: GpuCase) -> int:
    """The peak multiply-adds in a cycle, of the atom that the problem gets."""
    spec, dtype, rates = case.problem.spec, case.problem.spec.widened, case.chip.multiply_adds
    if dtype.size > 2:
        return rates["tf32" if spec.compute == "tf32" and "tf32" in rates else dtype.real]
    kind = "half" if dtype.size == 2 else "int8" if dtype == DType.INT8 else "fp8"
    return rates.get(kind, rates["half"])


def _copying(case: GpuCase, config: StagedConfig) -> float:
    """The time to copy a step of both factors. FMA takes one that runs along k by elements."""
    spec = with_copies(case.problem.spec, config.repacked)
    chip, costs, total = case.chip, case.costs.staged, 0.0
    in_registers = config.buffered or not chip.copies_ahead
    dtype, is_thin = spec.widened, config.tile.size(spec.down) <= geometry.THIN_ROWS
    uses_fma = dtype.real == DType.FLOAT32 and spec.compute == "strict" and not is_thin
    for name, axis, width in zip("ab", "mn", config.alignments, strict=True):
        warp_bytes = config.tile.size(axis) * config.tile.k * dtype.size / chip.warp_size
        warp_bytes *= spec.width(axis)
        if not spec[name].unit_axis:
            total += warp_bytes * chip.warp_size / dtype.size * _CYCLES_FOR_A_STRAY_ELEMENT
        if width <= 2 or (width < WIDEST_ACCESS and in_registers):
            total += warp_bytes / WIDEST_ACCESS * costs.realigned_copy
        else:
            is_transposed = uses_fma and chip.copies_ahead and spec[name].unit_axis == "k"
            total += warp_bytes / (dtype.size if is_transposed else width) * costs.copy
    return total
