"""The small cpu family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator
from math import ceil

from gemmgen.model.config import SmallCpuConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.terms import known
from gemmgen.targets.cpu import geometry
from gemmgen.targets.cpu.small.geometry import HEIGHTS_APART, is_transposed, tallest, tile_for
from gemmgen.targets.heuristics.estimates import CpuCase

# With fewer, a call's own time hides what this saves, and it would only be one more compile.
_LEAST_PROBLEMS = 16
# Every row of register tiles reads the whole across factor, so that should stay in L1, or nearly.
_MOST_BYTES_ACROSS, _MOST_ROWS = 64 * 1024, 1024


def candidates(case: CpuCase) -> Iterator[SmallCpuConfig]:
    problem, spec = case.problem, case.problem.spec
    largest, tile = dict(zip("mn", problem.largest, strict=True)), tile_for(spec)
    is_plain = spec.mode != "ragged" and not (spec.has_picked_rows or spec.has_indices)
    # The epilogue is compiled for each register of each shape.
    is_short = not (spec.epilogue or spec["b"].gate or spec.activation not in (None, "relu"))
    matrices = [x for x in spec.operands if x.axes.endswith("mn")]
    if (
        is_plain
        and is_short
        and spec.dtype in (DType.FLOAT32, DType.FLOAT64)
        and spec.dtype.size in case.chip.masked_sizes
        and all(x.dtype == spec.dtype for x in (spec["a"], spec["b"], *matrices))
        and all(x.unit_axis == spec.across for x in matrices)
        and geometry.across_factor(spec).unit_axis in (spec.across, "k")
        and problem.count >= _LEAST_PROBLEMS
        and largest[spec.down] <= _MOST_ROWS
        and problem.largest_k <= tile.k
        and largest[spec.across] * problem.largest_k * spec.dtype.size <= _MOST_BYTES_ACROSS
    ):
        yield SmallCpuConfig(tile)


def cycles(case: CpuCase, config: SmallCpuConfig) -> float:
    problem, call, chip, costs = case
    spec, k = problem.spec, problem.k
    lanes = geometry.blocking_for(spec, chip).lanes
    across = ceil(problem.size(spec.across) / lanes)
    rows = ceil(problem.size(spec.down) / HEIGHTS_APART) * HEIGHTS_APART
    width = max(1, min(across, chip.register_vectors))
    jumps = ceil(rows / tallest(chip, width)) * ceil(across / width)
    each = rows * across * (k / costs.vector_fmas + 1) + (jumps + 1) * costs.register_tile
    # A square takes a shuffle of each vector for each bit of its side, and a load and a store.
    each += is_transposed(spec) * across * ceil(k / lanes) * lanes * (lanes.bit_length() + 1)
    return ceil(problem.count / known(geometry.useful_threads(call, spec, chip))) * each
