"""The staged family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator, Mapping
from math import ceil, prod

from gemmgen.model.config import StagedConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.terms import known
from gemmgen.targets import wide_sums
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu import estimates, repack_sizes
from gemmgen.targets.gpu.staged import grid
from gemmgen.targets.gpu.staged.shapes import THIN_ROWS, shapes
from gemmgen.targets.heuristics.ranking import Candidate, average_tiles

PREFETCHED_DEPTH = 64
_SCHEDULERS = 4

# In one multiprocessor's cycles, fitted to timings of every tile on an H200.
_CYCLES_FOR_A_WARPS_COPY = 2.3
_CYCLES_FOR_A_REALIGNED_COPY = 27
_CYCLES_TO_START_A_WARP = 2.5
_BYTES_FROM_L2 = 36
_SUMS_STORED_SINGLY = 3.28
_WORDS_STORED = 7.0
_COST_OF_AN_IDLE_WARP = 0.484
# The deepest tiles of a table run on after the others, for this share of a wave.
_TAIL = 0.83
_COST_OF_RUNNING_ALONE = 0.569
_LATENCY_OF_A_TILE = 4400
_LATENCY_OF_A_COPY = 1400
_LATENCY_OF_A_REALIGNED_BYTE = 0.988
_CYCLES_TO_START = 4600
_COST_OF_MULTIPLYING = 0.978
_COST_OF_MEMORY = 1.16
_NORM_OF_A_STEP = 1.7
_NORM = 2.98


def candidates(problem: Problem, call: Mapping[str, int], chip: GpuChip) -> Iterator[Candidate]:
    spec, dtype, multiprocessors = problem.spec, problem.spec["a"].dtype, call[PROCESSORS]
    wide = wide_sums.are_needed(problem)
    for repacked in dict.fromkeys(["", repack_sizes.repackable(call, spec)]):
        a, b = (
            WIDEST_ACCESS if name in repacked else max(problem.alignment(name).start, dtype.size)
            for name in "ab"
        )
        if not chip.copies_ahead:
            # Its loader has one way with all rows that are not fully aligned.
            a, b = (x if x == WIDEST_ACCESS else dtype.size for x in (a, b))
        repacking = estimates.repacking_cycles(call, spec, repacked, chip)
        for shape in shapes(chip, dtype, wide):
            tile = shape.tile(spec)
            prefetches = spec.mode == "grouped" and 2 * tile.k < problem.k <= PREFETCHED_DEPTH
            prefetches &= chip.copies_ahead
            for sliced in (False, True):
                config = StagedConfig(
                    tile,
                    shape.warps,
                    shape.stages,
                    (a, b),
                    repacked,
                    sliced,
                    prefetches,
                    shape.pipelined,
                    wide,
                )
                slices = known(grid.slices(call, spec, config, chip))
                if slices > 1 or not sliced:
                    cycles = repacking + _cycles(problem, config, chip, multiprocessors, slices)
                    cycles += estimates.finishing_cycles(problem, call, slices) * sliced
                    yield Candidate(config, cycles)


def _cycles(
    problem: Problem, config: StagedConfig, chip: GpuChip, multiprocessors: int, slices: int
) -> float:
    """Whichever is the limit: instructions, the latency of a block on its own, L2 or memory."""
    spec, tile, warps = problem.spec, config.tile, prod(config.warps)
    dtype, (down, across) = spec["a"].dtype, (spec.down, spec.across)
    share = {down: tile.size(down) // config.warps[0], across: tile.size(across) // config.warps[1]}
    tiles = {axis: average_tiles(problem, axis, tile.size(axis)) for axis in "mnk"}
    busy = prod(average_tiles(problem, x, size) / tiles[x] for x, size in share.items())
    busy += _COST_OF_AN_IDLE_WARP * (warps - busy)
    steps = tiles["k"] / slices
    waves = ceil(problem.count * tiles["m"] * tiles["n"] * slices / multiprocessors)
    residents = grid.residents(spec, config, chip)
    # A multiprocessor's first blocks end together, so one takes two of the few that are left.
    waves += spec.has_uniform_tiles and residents > 1 and waves == residents + 1

    multiply_adds = prod(share.values()) * tile.k * dtype.parts**2 * spec.width("n")
    multiplying = multiply_adds / estimates.multiply_adds(spec, chip)
    multiplying *= _COST_OF_MULTIPLYING
    step = busy * multiplying + _copying(problem, config, chip)
    inside = {axis: problem.size(axis) / tiles[axis] for axis in "mn"}
    is_unaligned = min(problem.alignment("d")) < WIDEST_ACCESS
    stored = _SUMS_STORED_SINGLY if is_unaligned else _WORDS_STORED / max(1, dtype.real.size / 4)
    storing = prod(inside.values()) * dtype.parts / stored
    work = steps * step + storing + warps * _CYCLES_TO_START_A_WARP

    wait = _LATENCY_OF_A_COPY / (config.stages - 1) / (1 + config.prefetches)
    realigned = sum(x <= 2 for x in config.alignments) / 2
    wait += (
        _LATENCY_OF_A_REALIGNED_BYTE * realigned * (tile.m + tile.n) * tile.k * dtype.size / warps
    )
    own_step = step * max(1, _SCHEDULERS / warps) * _COST_OF_RUNNING_ALONE
    alone = (
        _LATENCY_OF_A_TILE
        + steps * estimates.slowest(own_step, wait, norm=_NORM_OF_A_STEP)
        + storing * _SCHEDULERS / warps
    )
    loaded = sum(size * spec.width(axis) for axis, size in inside.items())
    cycles = estimates.slowest(
        waves * work,
        max(1, waves / residents) * alone,
        waves * loaded * problem.k / slices * dtype.size / _BYTES_FROM_L2,
        estimates.memory_cycles(problem, chip, multiprocessors) * _COST_OF_MEMORY,
        norm=_NORM,
    )
    if spec.mode == "grouped":
        cycles += _TAIL * work * min(waves, residents)
    return _CYCLES_TO_START + cycles


def _copying(problem: Problem, config: StagedConfig, chip: GpuChip) -> float:
    """One step of both factors. The FMA atom takes one that runs along k by elements."""
    spec, dtype, cycles = problem.spec, problem.spec["a"].dtype, 0.0
    uses_fma = dtype.real == DType.FLOAT32 and spec.compute == "strict"
    uses_fma &= config.tile.size(spec.down) > THIN_ROWS
    for name, axis, width in zip("ab", "mn", config.alignments, strict=True):
        warp_bytes = config.tile.size(axis) * config.tile.k * dtype.size / chip.warp_size
        warp_bytes *= spec.width(axis)
        if width <= 2 or (width < WIDEST_ACCESS and not chip.copies_ahead):
            cycles += warp_bytes / WIDEST_ACCESS * _CYCLES_FOR_A_REALIGNED_COPY
        else:
            is_transposed = uses_fma and chip.copies_ahead and spec[name].unit_axis == "k"
            cycles += (
                warp_bytes / (dtype.size if is_transposed else width) * _CYCLES_FOR_A_WARPS_COPY
            )
    return cycles
