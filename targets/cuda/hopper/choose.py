"""The hopper family's configurations."""

from collections.abc import Iterator, Mapping

from gemmgen.model.config import HopperConfig, Tile
from gemmgen.model.dtypes import HALVES, OCP_FP8, DType
from gemmgen.model.facts import LIMIT
from gemmgen.model.kernel import TENSOR_MAP_BYTES
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Spec
from gemmgen.model.terms import known
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.cuda.hopper import estimate, grid
from gemmgen.targets.cuda.hopper.bulk_sizes import repays_bulk_copies
from gemmgen.targets.cuda.hopper.shapes import (
    BLOCK_ROWS,
    COUNTER_BYTES,
    FP8_SHAPES,
    ROW_BYTES,
    SHAPES,
    TMA_ALIGNMENT,
    Shape,
)
from gemmgen.targets.gpu.repack_sizes import copied_bytes, repackable
from gemmgen.targets.heuristics.ranking import Candidate

# A tensor map has five axes.
_MOST_BATCH_AXES = 3
_NARROWEST_SWIZZLE = 32
# With more, an epilogue that reads inputs, or the row storer, spills.
_MOST_SUMS_BESIDE_A_LONG_EPILOGUE = 128


def candidates(problem: Problem, call: Mapping[str, int], chip: GpuChip) -> Iterator[Candidate]:
    spec, repacked = problem.spec, repackable(call, problem.spec)
    if chip.name != "sm_90a" or not _is_supported(problem, call, repacked):
        return
    can_claim = spec.mode in ("grouped", "ragged") and not repacked and call[LIMIT] >= COUNTER_BYTES
    for shape in FP8_SHAPES if spec["a"].dtype in OCP_FP8 else SHAPES:
        config = _config(problem, shape, repacked)
        is_allowed = (can_claim or not shape.claims) and _fits(spec, shape, config)
        if is_allowed and all(grid.conditions(call, spec, config)):
            yield Candidate(config, estimate.cycles(problem, call, config, chip))


def _config(problem: Problem, shape: Shape, repacked: str) -> HopperConfig:
    spec = problem.spec
    down, across = shape.down // spec.width(spec.down), shape.across // spec.width(spec.across)
    # A TMA store writes whole 16-byte units, so it would overwrite padding after an odd row.
    by_tma = not shape.sliced and all(
        x.unit_axis == spec.across
        and min(problem.alignment(x.name)) >= TMA_ALIGNMENT
        and across * x.dtype.size >= _NARROWEST_SWIZZLE
        for x in spec.outputs
    )
    in_bulk = not shape.sliced and repays_bulk_copies(problem, across)
    runs = [x for x in spec.inputs if x.unit_axis == spec.across and x.gate != "interleaved"]
    pairs = bool(runs) and all(problem.alignment(x.name).start >= 2 * x.dtype.size for x in runs)
    return HopperConfig(
        Tile(k=ROW_BYTES // spec["a"].dtype.size, **{spec.down: down, spec.across: across}),
        shape.stages,
        shape.consumers,
        "tma" if by_tma else "bulk" if in_bulk else "rows",
        paired_reads=pairs and by_tma and not shape.elastic,
        repacked=repacked,
        cluster=shape.cluster,
        elastic=shape.elastic,
        claims=shape.claims,
        sliced=shape.sliced,
    )


def _is_supported(problem: Problem, call: Mapping[str, int], repacked: str) -> bool:
    spec, dtype, gate = problem.spec, problem.spec["a"].dtype, problem.spec["b"].gate
    workspace = known(copied_bytes(call, spec, repacked))
    if spec["a"].storage == "table":
        maps = 2 + (gate == "halves") + len(spec.outputs)
        workspace += COUNTER_BYTES + maps * TENSOR_MAP_BYTES * problem.count
    runs_along_k = spec["a"].unit_axis == spec["b"].unit_axis == "k"
    return (
        (dtype in HALVES or (dtype in (*OCP_FP8, DType.INT8) and runs_along_k))
        and all(x in repacked or problem.alignment(x).start >= TMA_ALIGNMENT for x in "ab")
        and (gate != "interleaved" or spec.across == "n")
        and len(spec["d"].batch_axes) <= _MOST_BATCH_AXES
        and workspace <= call[LIMIT]
    )


def _fits(spec: Spec, shape: Shape, config: HopperConfig) -> bool:
    rows, columns = (spec.across, spec.down) if shape.elastic else (spec.down, spec.across)
    factor, by_tma = spec["a" if columns == "m" else "b"], config.storer == "tma"
    width = config.tile.size(columns) * (2 if factor.gate == "interleaved" else 1)
    is_plain = by_tma and not spec.inputs and not spec.epilogue
    transposes = by_tma and all(x.dtype.size == 2 for x in spec.outputs)
    return (
        config.tile.size(rows) >= shape.groups * BLOCK_ROWS
        # wgmma reads a factor that is not contiguous along k in blocks of 64.
        and (width % BLOCK_ROWS == 0 or factor.unit_axis == "k")
        and (is_plain or shape.sums_in_a_thread <= _MOST_SUMS_BESIDE_A_LONG_EPILOGUE)
        and (
            not shape.elastic
            or (transposes and spec["b"].gate in (None, "halves") and spec.width(spec.down) == 1)
        )
        and not (shape.sliced and spec["a"].storage == "table")
    )
