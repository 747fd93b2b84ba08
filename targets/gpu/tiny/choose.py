"""The tiny family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator, Mapping
from math import ceil, prod

from gemmgen.model import fields
from gemmgen.model.config import TinyConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import Problem
from gemmgen.model.terms import known
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu import estimates
from gemmgen.targets.gpu.tiny import grid, shapes
from gemmgen.targets.heuristics.ranking import Candidate, repays_an_exact_shape

_LARGEST_SIDE = 128
_ROUNDING_BYTES = 256

# Fitted to timings on an H100.
_CYCLES_TO_START = 6200
_RESIDENT_THREADS = 1500
_CYCLES_FOR_A_WARP_TO_START = 53
_LATENCY_OF_A_BLOCK = 850
_CYCLES_FOR_A_WARPS_COPY = 8.45
_SHARE_OF_LOADS_WAITED_FOR = 2.36
_BYTES_TO_START_A_ROW = 9.71
_BYTES_TO_START_A_STRIP = 34
_NORM = 25
_COST_OF_WORK = 0.863


def candidates(problem: Problem, call: Mapping[str, int], chip: GpuChip) -> Iterator[Candidate]:
    spec, long = problem.spec, "".join(x for x in "mnk" if problem.size(x) > _LARGEST_SIDE)
    if (
        spec.mode not in ("strided", "array")
        or problem.is_empty
        or not problem.k
        or long not in ("", "m", "n")
        or (long == "n" and spec["b"].gate)
    ):
        return
    if long:
        configs = shapes.strips(problem, long)
    elif spec["d"].batch_axes == "p" and any(
        problem.strides(x)["p"] == spec[x].dtype.size for x in "ab"
    ):
        configs = shapes.batch_last(problem, chip)
    else:
        configs = shapes.batch_first(problem)
    for config in dict.fromkeys(configs):
        padded = _shared_bytes(problem, config) * shapes.PADDING_ALLOWANCE + _ROUNDING_BYTES
        if (
            grid.threads(config) <= shapes.MOST_THREADS
            and padded <= chip.shared_bytes
            and grid.is_launchable(call, config, chip)
        ):
            cycles = _cycles(problem, call, config, chip)
            yield Candidate(config, cycles, repays_an_exact_shape(problem, long))


def _shared_bytes(problem: Problem, config: TinyConfig) -> int:
    """Unpadded. Results take the factors' place, and where the batch is last they need none."""
    spec, tile = problem.spec, config.tile
    stages = 1 if "k" in config.exact else shapes.STAGES
    factors = stages * shapes.factor_bytes(problem, tile)
    staged = [run.operand for run in config.runs if not run.axes.startswith("p")]
    inputs, outputs = (
        tile.m * tile.n * sum(x.dtype.size for x in operands if x.name in staged)
        for operands in (spec.inputs, spec.outputs)
    )
    return config.problems * (inputs + max(factors, outputs))


def _cycles(problem: Problem, call: Mapping[str, int], config: TinyConfig, chip: GpuChip) -> float:
    """Whichever is the limit: instructions, the latency of a block on its own, or memory."""
    spec, threads, tile = problem.spec, grid.threads(config), config.tile._replace(k=problem.k)
    dtype, multiprocessors = spec["a"].dtype, call[PROCESSORS]
    work = config.problems * shapes.multiplying_cycles(tile, config.thread_tile, dtype)
    warps = ceil(threads / chip.warp_size)
    work *= spec.width("n") * warps * chip.warp_size / threads
    if dtype.real == DType.FLOAT64:
        work *= max(1, chip.multiply_adds["float32"] / chip.multiply_adds["float64"] / 2)
    work += warps * _CYCLES_FOR_A_WARP_TO_START
    waits = 1.0
    for run in config.runs:
        elements = config.problems * prod(
            tile.size(x) for x in spec[run.operand].axes if x in "mnk"
        )
        units = elements * dtype.size / run.width
        work += units / chip.warp_size * _CYCLES_FOR_A_WARPS_COPY
        # A load of one or two bytes cannot be left in flight.
        waits += (
            units
            / threads
            * _SHARE_OF_LOADS_WAITED_FOR
            * (run.width <= 2 and not spec[run.operand].is_output)
        )
    alone = _LATENCY_OF_A_BLOCK * waits + work * max(1, shapes.THREADS / threads)
    waves = ceil(known(grid.grid(call, config)[fields.WORKERS]) / multiprocessors)
    residents = min(chip.shared_bytes / _shared_bytes(problem, config), _RESIDENT_THREADS / threads)
    memory = estimates.memory_cycles(problem, chip, multiprocessors)
    if any(run.axes == "p" for run in config.runs):
        memory *= 1 + _BYTES_TO_START_A_ROW / (config.problems * dtype.size)
    for run in (x for x in config.runs[:2] if x.axes in ("m", "n") and x.axes not in config.exact):
        memory *= 1 + _BYTES_TO_START_A_STRIP / (tile.size(run.axes) * dtype.size)
    return _CYCLES_TO_START + estimates.slowest(
        waves * work * _COST_OF_WORK, max(1, waves / residents) * alone, memory, norm=_NORM
    )
