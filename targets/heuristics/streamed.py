"""The streamed family's configuration, and an estimate of its cycles."""

from collections.abc import Iterator
from math import ceil

from gemmgen.model.config import StreamedConfig, Tile
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.fields import WORKERS
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.terms import known
from gemmgen.targets.gpu.streamed import geometry
from gemmgen.targets.heuristics.estimates import GpuCase, memory_cycles, repaying_axes, slowest
from gemmgen.targets.heuristics.invariance import can_stream, needs_streamed

_LONGEST_SUM, _LONGEST_RUN = 32, 8


def candidates(case: GpuCase) -> Iterator[StreamedConfig]:
    problem, call, chip, _ = case
    spec, size = problem.spec, problem.spec["b"].dtype.size
    is_short = problem.m == 1 and problem.k <= _LONGEST_SUM and problem.n >= 4 * chip.warp_size
    # A shape with a kernel of its own needs no other.
    is_suited = needs_streamed(spec) or (is_short and not repaying_axes(problem, "n"))
    if can_stream(spec) and is_suited and not problem.is_empty:
        is_aligned = problem.alignment("b").start >= WIDEST_ACCESS and spec["b"].unit_axis == "n"
        run = min(WIDEST_ACCESS // size, _LONGEST_RUN) if is_aligned else 1
        config = StreamedConfig(Tile(1, run * chip.warp_size, geometry.ROWS_IN_FLIGHT))
        if all(geometry.conditions(call, spec, config, chip)):
            yield config


def is_invariant(case: GpuCase, config: StreamedConfig) -> bool:
    return needs_streamed(case.problem.spec)


def cycles(case: GpuCase, config: StreamedConfig) -> float:
    """Each step waits for memory, and so does an index. Each row of A reads B again."""
    problem, call, chip, _ = case
    spec, costs = problem.spec, case.costs.staged
    blocks = known(geometry.grid(call, spec, config, chip)[WORKERS])
    waves = ceil(blocks / (call[PROCESSORS] * geometry.RESIDENTS))
    waits = ceil(problem.k / config.tile.k) + bool(spec["b"].taken) + 1
    loaded = problem.count * problem.m * problem.n * problem.k * spec["b"].dtype.size
    l2 = loaded / call[PROCESSORS] / costs.l2_bytes
    latency = waves * waits * costs.copy_latency
    return costs.start + slowest(latency, l2, memory_cycles(case) * costs.memory, norm=costs.norm)
