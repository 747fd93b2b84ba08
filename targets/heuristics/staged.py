"""The staged family's configurations, and an estimate of their cycles."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from math import ceil, prod

from gemmgen.model.config import StagedConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.quantization import WHOLE, scales_of
from gemmgen.model.spec import Spec
from gemmgen.targets.gpu.geometry import NARROWEST_COPY, THIN_ROWS, with_copies
from gemmgen.targets.gpu.staged import geometry
from gemmgen.targets.heuristics import estimates, slicing
from gemmgen.targets.heuristics.estimates import GpuCase, average_tiles, slowest
from gemmgen.targets.heuristics.invariance import needs_hopper, needs_one_tile, needs_streamed

_SCHEDULERS = 4
_BUFFERED_STAGES = 2
_FMA_DEPTH = 8
_CYCLES_FOR_A_STRAY_ELEMENT = 0.5  # With no unit stride, each lane may take a sector of its own.
_CYCLES_TO_SERVE_A_LINE = 12  # L2's, for each tile. An H100's times suggest 8 to 16.
_INSTRUCTIONS_TO_WIDEN, _INSTRUCTIONS_TO_SCALE = 4, 2  # For each code, and for each sum of a step.


def candidates(case: GpuCase) -> Iterator[StagedConfig]:
    spec, chip = case.problem.spec, case.chip
    tilings = geometry.tilings(chip, spec, estimates.needs_wide_sums(case.problem))
    if scaled := _scaled_tilings(case):
        yield from _configs(case, scaled, scaled=True)
        # One float32 tile remains, for edited IR whose scales cannot leave the sums.
        tilings = [x for x in tilings if x.down > THIN_ROWS][-1:]
    yield from _configs(case, tilings, scaled=False)


def _scaled_tilings(case: GpuCase) -> list[geometry.Tiling]:
    """Those for two 8-bit factors, unless offsets may cut k inside a block."""
    spec = case.problem.spec
    if not spec.quantized or spec.dtype.size > 1 or spec.is_joined:
        return []
    is_cut = spec.split == "k" and spec[scales_of(spec.quantized[0])].block_along("k") != WHOLE
    return [] if is_cut else geometry.tilings(case.chip, spec, scaled=True)


def _configs(case: GpuCase, tilings: list[geometry.Tiling], scaled: bool) -> Iterator[StagedConfig]:
    problem, call, chip, _ = case
    spec, wide = problem.spec, estimates.needs_wide_sums(problem)
    may_prefetch, widened = chip.copies_ahead and not spec.is_joined, _widened(spec, scaled)
    dtype = geometry.multiplied(spec, scaled)
    may_prefetch &= spec.mode == "grouped"
    copied = "".join(x for x in estimates.repackable(call, spec, picks=True) if x not in widened)
    for repacked in dict.fromkeys(["", copied]):
        starts = {x: WIDEST_ACCESS if x in repacked else problem.alignment(x).start for x in "ab"}
        if widened or not chip.copies_ahead:
            # Its loaders have one way with all rows that are not fully aligned.
            starts = {name: x if x == WIDEST_ACCESS else 1 for name, x in starts.items()}
        a, b = (max(x, spec[name].dtype.size) for name, x in starts.items())
        can_buffer = chip.copies_ahead and min(a, b) < NARROWEST_COPY and _has_whole_rows(spec)
        feeds = [chip.copies_ahead] if widened else [False, True] if can_buffer else [False]
        # Beside wide sums, realigning a step that is not buffered spills registers. Invariant
        # reductions have no other way.
        feeds = feeds[-1:] if wide and not needs_one_tile(spec) else feeds
        is_lean = min(a, b) == WIDEST_ACCESS and not (wide or scaled or needs_one_tile(spec))
        large = geometry.large_tilings(chip, with_copies(spec, repacked)) if is_lean else []
        # The shortest steps are for FMA. On tensor cores they are mostly barriers.
        offered = large + [x for x in tilings if x.depth > _FMA_DEPTH] if large else tilings
        for buffered, tiling, sliced in product(feeds, offered, (False, True)):
            is_short = 2 * tiling.depth < problem.k <= geometry.PREFETCHED_DEPTH
            prefetches = may_prefetch and is_short and not buffered
            stages = _BUFFERED_STAGES if buffered else tiling.stages
            common = tiling.tile(spec), tiling.warps, stages, (a, b), repacked, sliced, prefetches
            pipelined = tiling.pipelined and not buffered
            roomy = geometry.is_roomy(tiling._replace(stages=stages), chip, dtype)
            config = StagedConfig(*common, pipelined, wide, buffered, scaled, roomy)
            is_wanted = not sliced or slicing.may_repay(problem, config)
            if is_wanted and all(geometry.conditions(call, spec, config, chip)):
                yield config


def _widened(spec: Spec, scaled: bool) -> str:
    """The factors that are widened on their way to shared memory."""
    return "" if scaled or not spec.quantized else "ab" if spec.dtype.size == 1 else spec.quantized


def is_invariant(case: GpuCase, config: StagedConfig) -> bool:
    """The last step goes first, unless it is buffered, so the depth of a step decides the order.
    A copy that turns a factor may order the terms within one otherwise."""
    spec, thin, scaled = case.problem.spec, THIN_ROWS, _scaled_tilings(case)
    usual = (x for x in scaled or geometry.tilings(case.chip, spec) if x.down > thin)
    ((commonest, _),) = Counter(x.depth for x in usual).most_common(1)
    return (
        not (needs_hopper(spec, case.chip) or needs_streamed(spec))
        and not (config.sliced or config.repacked)
        and (not config.buffered or bool(_widened(spec, config.scaled)))
        and config.scaled == bool(scaled)
        and config.tile.k == commonest
        and config.tile.size(spec.down) > thin
    )


def _has_whole_rows(spec: Spec) -> bool:
    return all(spec[x].unit_axis and spec[x].unit_axis not in spec[x].picked for x in "ab")


def cycles(case: GpuCase, config: StagedConfig) -> float:
    """The time of whichever is the limit: instructions, a lone block's latency, L2 or memory."""
    problem, call, chip, _ = case
    spec, tile, warps, costs = problem.spec, config.tile, prod(config.warps), case.costs.staged
    dtype, (down, across) = geometry.multiplied(spec, config.scaled), (spec.down, spec.across)
    share = {down: tile.size(down) // config.warps[0], across: tile.size(across) // config.warps[1]}
    tiles = {axis: average_tiles(problem, axis, tile.size(axis)) for axis in "mnk"}
    busy = prod(average_tiles(problem, x, size) / tiles[x] for x, size in share.items())
    # In a table, edges are everywhere, so no full tile takes the turns that an idle warp leaves.
    busy += (1 if spec.mode == "grouped" else costs.idle_warp) * (warps - busy)
    slices, deepest, cutting = slicing.cuts(
        case, config, geometry.sliced_residents(spec, config, chip)
    )
    steps = tiles["k"] / slices
    waves = ceil(problem.count * tiles["m"] * tiles["n"] * slices / call[PROCESSORS])
    residents = geometry.residents(spec, config, chip)
    # A multiprocessor's first blocks end together, so one takes two of the few that are left.
    waves += spec.has_uniform_tiles and residents > 1 and waves == residents + 1

    multiply_adds = prod(share.values()) * tile.k * spec.real_products
    multiplying = multiply_adds / _atom_rate(case, dtype)
    if config.scaled:
        scaling = _INSTRUCTIONS_TO_SCALE * multiply_adds / tile.k
        multiplying += scaling / chip.multiply_adds[DType.FLOAT32]
    if tile.size(down) <= THIN_ROWS:
        multiplying *= costs.thin_multiplying
    step = busy * (multiplying * costs.multiplying) + _copying(case, config)
    inside = {axis: problem.size(axis) / tiles[axis] for axis in "mn"}
    is_aligned = min(problem.alignment("d")) >= WIDEST_ACCESS
    words = costs.stored_whole if config.pipelined else costs.stored_words
    stored = words / max(1, dtype.real.size / 4) if is_aligned else costs.stored_singly
    storing = prod(inside.values()) * dtype.parts / stored
    work = steps * step + storing + warps * costs.warp_start

    wait = costs.copy_latency / (config.stages - 1) / (1 + config.prefetches)
    realigned = sum(x <= 2 for x in config.alignments) / 2
    wait += costs.realigned_latency * realigned * (tile.m + tile.n) * tile.k * dtype.size / warps
    wait = costs.buffered_latency if config.buffered else wait
    # An index along k is read anew at each step, before the copies that it places.
    wait += costs.copy_latency * any(
        "k" in with_copies(spec, config.repacked)[x].taken for x in "ab"
    )
    own_step = step * max(1, _SCHEDULERS / warps) * costs.running_alone
    own_step = slowest(own_step, wait, norm=costs.step_norm)
    ends = costs.tile_latency + storing * _SCHEDULERS / warps
    if residents == 1 and geometry.takes_large_tiles(chip, spec):
        # Steps are so quick that the ends count, and no other block works meanwhile.
        work += ends
    alone = max(max(1, waves / residents) * (ends + steps * own_step), ends + deepest * own_step)

    loaded = sum(
        inside[axis] * spec.width(axis) * estimates.element_bytes(spec, name)
        for name, axis in zip("ab", "mn", strict=True)
    )
    l2 = waves * loaded * problem.k / slices / costs.l2_bytes
    memory = estimates.memory_cycles(case) * costs.memory
    total = slowest(waves * work, alone, l2, memory, norm=costs.norm)
    total = max(total, _most_readers(case, config, tiles) * _CYCLES_TO_SERVE_A_LINE)
    if spec.mode == "grouped":
        total += costs.tail * work * min(waves, residents) * _unevenness(problem)
    return costs.start + total + cutting + estimates.repacking_cycles(case, config.repacked)


def _most_readers(case: GpuCase, config: StagedConfig, tiles: Mapping[str, float]) -> float:
    """The tiles that ask L2 for one line, and so take turns. Only the widest copies pass L1 by."""
    problem, most = case.problem, 0.0
    if config.buffered or not case.chip.copies_ahead:
        return most
    for name, other, width in zip("ab", "nm", config.alignments, strict=True):
        if width == WIDEST_ACCESS and not _is_transposed(case, config, name):
            sharers = problem.count if estimates.matrices(problem, name) == 1 else 1
            most = max(most, tiles[other] * sharers)
    return most


def _unevenness(problem: Problem) -> float:
    """From 0, where a table's problems are all as deep, to 1."""
    if "k" in problem.guessed or not problem.largest_k:
        return 1
    return min(max(problem.largest_k / max(problem.k, 1) - 1, 0), 1)


def _atom_rate(case: GpuCase, dtype: DType) -> int:
    """The peak multiply-adds in a cycle, of the atom that the problem gets."""
    spec, rates = case.problem.spec, case.chip.multiply_adds
    if dtype.size > 2:
        return rates["tf32" if spec.compute == "tf32" and "tf32" in rates else dtype.real]
    kind = "half" if dtype.size == 2 else "int8" if dtype == DType.INT8 else "fp8"
    return rates.get(kind, rates["half"])


def _copying(case: GpuCase, config: StagedConfig) -> float:
    """The time to copy a step of both factors."""
    spec = with_copies(case.problem.spec, config.repacked)
    chip, costs, total = case.chip, case.costs.staged, 0.0
    in_registers = config.buffered or not chip.copies_ahead
    dtype = geometry.multiplied(spec, config.scaled)
    for name, axis, width in zip("ab", "mn", config.alignments, strict=True):
        dtype = spec[name].dtype if dtype.real.size >= 4 and not spec.quantized else dtype
        warp_bytes = config.tile.size(axis) * config.tile.k * dtype.size / chip.warp_size
        warp_bytes *= spec.width(axis)
        if not spec[name].unit_axis:
            total += warp_bytes * chip.warp_size / dtype.size * _CYCLES_FOR_A_STRAY_ELEMENT
        if name in _widened(spec, config.scaled):
            widening = warp_bytes * chip.warp_size / dtype.size * _INSTRUCTIONS_TO_WIDEN
            total += widening / chip.multiply_adds[DType.FLOAT32]
            total += warp_bytes / WIDEST_ACCESS * costs.copy
        elif width <= 2 or (width < WIDEST_ACCESS and in_registers):
            total += warp_bytes / WIDEST_ACCESS * costs.realigned_copy
        else:
            is_transposed = _is_transposed(case, config, name)
            total += warp_bytes / (dtype.size if is_transposed else width) * costs.copy
    return total


def _is_transposed(case: GpuCase, config: StagedConfig, name: str) -> bool:
    """FMA takes a factor that runs along k by elements."""
    spec = case.problem.spec
    return (
        geometry.multiplied(spec, config.scaled).real == DType.FLOAT32
        and spec.compute == "strict"
        and config.tile.size(spec.down) > THIN_ROWS
        and case.chip.copies_ahead
        and with_copies(spec, config.repacked)[name].unit_axis == "k"
    )
