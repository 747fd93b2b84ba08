"""The small cpu family's one configuration, and an estimate of its cycles."""

from collections.abc import Iterator
from math import ceil

from gemmgen.model.config import SmallCpuConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.terms import known
from gemmgen.targets.cpu import geometry
from gemmgen.targets.cpu.small.geometry import HEIGHTS_APART, TILE, tallest
from gemmgen.targets.heuristics.estimates import CpuCase

# With fewer, a call's own time hides what this saves, and it would only be one more compile.
_LEAST_PROBLEMS = 16
# Every row of register tiles reads the whole across factor, so that should stay in L1, or nearly.
_MOST_BYTES_ACROSS, _MOST_ROWS = 64 * 1024, 1024


def candidates(case: CpuCase) -> Iterator[SmallCpuConfig]:
    problem, spec = case.problem, case.problem.spec
    factor, largest = geometry.across_factor(spec), dict(zip("mn", problem.largest, strict=True))
    is_plain = spec.mode != "ragged" and not (spec.has_picked_rows or spec.has_indices)
    # The epilogue is compiled for each register of each shape.
    is_short = not (spec.epilogue or spec["b"].gate or spec.activation not in (None, "relu"))
    moved = [factor, *(x for x in spec.operands if x.axes.endswith("mn"))]
    if (
        is_plain
        and is_short
        and spec.dtype in (DType.FLOAT32, DType.FLOAT64)
        and all(x.unit_axis == spec.across and x.dtype == spec.dtype for x in moved)
        and spec.dtype.size in case.chip.masked_sizes
        and problem.count >= _LEAST_PROBLEMS
        and largest[spec.down] <= _MOST_ROWS
        and largest[spec.across] * problem.largest_k * spec.dtype.size <= _MOST_BYTES_ACROSS
    ):
        yield SmallCpuConfig(TILE)


def cycles(case: CpuCase, config: SmallCpuConfig) -> float:
    problem, call, chip, costs = case
    spec = problem.spec
    across = ceil(problem.size(spec.across) / geometry.blocking_for(spec, chip).lanes)
    rows = ceil(problem.size(spec.down) / HEIGHTS_APART) * HEIGHTS_APART
    width = max(1, min(across, chip.register_vectors))
    jumps = ceil(rows / tallest(chip, width)) * ceil(across / width)
    each = rows * across * (problem.k / costs.vector_fmas + 1) + (jumps + 1) * costs.register_tile
    threads = known(geometry.threads_for(call, geometry.unpacked_cycles(call, spec, chip)))
    return ceil(problem.count / threads) * each
