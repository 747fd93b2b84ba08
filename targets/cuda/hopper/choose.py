"""The hopper family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator
from math import ceil
from typing import Literal, NamedTuple

from gemmgen.model.config import HopperConfig, Tile
from gemmgen.model.dtypes import HALVES
from gemmgen.model.kernel import TENSOR_MAP_BYTES
from gemmgen.model.problem import Problem
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.gpu import estimates
from gemmgen.targets.gpu.estimates import tiles
from gemmgen.targets.gpu.repack_sizes import copies, repackable
from gemmgen.targets.ranking import Candidate

TMA_ALIGNMENT = 16
STEP_DEPTH = 64
"""One k step of 16-bit elements fills a row of the 128-byte swizzle."""


class _Shape(NamedTuple):
    """A tile as the kernel sees it: across runs along the output's unit stride."""

    down: int
    across: int
    stages: int
    consumers: Literal["cooperative", "pingpong"]

    @property
    def sums_in_a_thread(self) -> int:
        return self.down * self.across // (128 if self.consumers == "pingpong" else 256)


_SHAPES = (
    _Shape(128, 128, 5, "pingpong"),
    _Shape(128, 192, 4, "pingpong"),
    _Shape(128, 256, 4, "cooperative"),
    _Shape(64, 256, 4, "pingpong"),
    _Shape(64, 128, 8, "pingpong"),
    _Shape(64, 64, 12, "pingpong"),
    _Shape(64, 16, 16, "pingpong"),
)
_WGMMA_ROWS = 64
# A tensor map has five axes.
_MOST_BATCH_AXES = 3
# With more, an epilogue that reads inputs, or the row storer, spills.
_MOST_SUMS_BESIDE_A_LONG_EPILOGUE = 128

# One multiprocessor's rates in each cycle, fitted to timings of every tile on an H100 and an H200.
_MULTIPLY_ADDS = 2048
_ELEMENTS_FROM_L2 = 48
_ELEMENTS_ZERO_FILLED = 9
_ELEMENTS_THROUGH_EPILOGUE = 32
_ELEMENTS_OF_MEMORY = 12
_CYCLES_TO_START_A_STEP = 80
_ELEMENTS_THROUGH_ROW_STORER = 12
# A row of a tile that ends inside a sector costs as much as this many more elements.
_ELEMENTS_FOR_AN_UNALIGNED_ROW = 200
# Memory takes long rows best: starting one costs as much as this many more elements.
_ELEMENTS_TO_START_A_ROW = 16
# Work that is hidden behind other work still costs power, and so clock speed.
_COST_OF_HIDDEN_WORK = 0.2
# These put the estimate on the other families' scale.
_CYCLES_TO_START = 2800
_CYCLES_TO_DESCRIBE_A_TABLE = 2600
_COST_OF_MEMORY = 0.91
_SCALE = 0.69


def candidates(
    problem: Problem, chip: CudaChip, multiprocessors: int, max_workspace: int | None
) -> Iterator[Candidate]:
    spec, repacked = problem.spec, repackable(problem, max_workspace)
    if chip.name != "sm_90a" or not _is_supported(problem, repacked, max_workspace):
        return
    # A TMA store writes whole 16-byte units, so it would overwrite padding after an odd row.
    by_tma = spec["d"].dtype in HALVES and min(problem.alignment("d")) >= TMA_ALIGNMENT
    inputs = [x for x in spec.operands if x.name in ("c", "bias")]
    runs = [x for x in inputs if x.unit_axis == spec.across]
    paired = (
        by_tma
        and bool(runs)
        and all(problem.alignment(x.name).start >= 2 * x.dtype.size for x in runs)
    )
    # wgmma reads a factor that is not contiguous along k in blocks of 64.
    factor = spec["a" if spec.across == "m" else "b"]
    shapes = [x for x in _SHAPES if x.across % 64 == 0 or factor.unit_axis == "k"]
    if inputs or not by_tma:
        shapes = [x for x in shapes if x.sums_in_a_thread <= _MOST_SUMS_BESIDE_A_LONG_EPILOGUE]
    setting_up = _CYCLES_TO_START + estimates.repacking_cycles(
        problem, repacked, chip, multiprocessors
    )
    setting_up += _CYCLES_TO_DESCRIBE_A_TABLE * (spec["a"].storage == "table")
    for shape in shapes:
        tile = Tile(k=STEP_DEPTH, **{spec.down: shape.down, spec.across: shape.across})
        storer: Literal["tma", "rows"] = "tma" if by_tma else "rows"
        config = HopperConfig(tile, shape.stages, shape.consumers, storer, paired, repacked)
        cycles = _SCALE * _cycles(problem, shape, by_tma, multiprocessors)
        memory = estimates.memory_cycles(problem, chip, multiprocessors)
        yield Candidate(config, setting_up + estimates.slowest(cycles, memory * _COST_OF_MEMORY))


def _is_supported(problem: Problem, repacked: str, max_workspace: int | None) -> bool:
    spec = problem.spec
    workspace = copies(problem, repacked).size
    workspace += 3 * TENSOR_MAP_BYTES * problem.count * (spec["a"].storage == "table")
    return (
        spec["a"].dtype in HALVES
        and all(x in repacked or problem.alignment(x).start >= TMA_ALIGNMENT for x in "ab")
        and len(spec["d"].batch_axes) <= _MOST_BATCH_AXES
        and (max_workspace is None or workspace <= max_workspace)
    )


def _cycles(problem: Problem, shape: _Shape, by_tma: bool, multiprocessors: int) -> float:
    """An estimate: the busiest multiprocessor's time, or the memory's."""
    down, across = problem.spec.down, problem.spec.across
    tiles_down = tiles(problem, down, shape.down)
    tiles_across = tiles(problem, across, shape.across)
    arithmetic = shape.down * shape.across * STEP_DEPTH / _MULTIPLY_ADDS
    loading = _loading(problem, down, shape.down) + _loading(problem, across, shape.across)
    whole, half = (_overlapped(arithmetic / x, loading + _CYCLES_TO_START_A_STEP) for x in (1, 2))
    # A row block past the output is left out, but a cooperating pair is no faster for it.
    halved = 0.0
    if shape.consumers == "pingpong" and shape.down == 2 * _WGMMA_ROWS:
        halved = 2 - tiles(problem, down, _WGMMA_ROWS) / tiles_down
    step = halved * half + (1 - halved) * whole
    main_loop = tiles(problem, "k", STEP_DEPTH) * step
    epilogue = shape.down * shape.across / _ELEMENTS_THROUGH_EPILOGUE
    if not by_tma:
        row = problem.size(across) / tiles_across
        row += _ELEMENTS_FOR_AN_UNALIGNED_ROW * (min(problem.alignment("d")) < TMA_ALIGNMENT)
        epilogue += problem.size(down) / tiles_down * row / _ELEMENTS_THROUGH_ROW_STORER
    waves = ceil(problem.count * tiles_down * tiles_across / multiprocessors)
    busy = waves * (main_loop + epilogue)
    if shape.consumers == "pingpong":
        busy = waves * max(main_loop, epilogue) + min(main_loop, epilogue)
    written = problem.size(down) * (problem.size(across) + tiles_across * _ELEMENTS_TO_START_A_ROW)
    moved = problem.count * ((problem.m + problem.n) * problem.k + written)
    return _overlapped(busy, moved / _ELEMENTS_OF_MEMORY / multiprocessors)


def _loading(problem: Problem, axis: str, tile: int) -> float:
    """One step of one factor. Past a ragged group's end, a box reads the next group."""
    is_ragged = axis == problem.spec.split
    inside = tile if is_ragged else problem.size(axis) / tiles(problem, axis, tile)
    return STEP_DEPTH * (inside / _ELEMENTS_FROM_L2 + (tile - inside) / _ELEMENTS_ZERO_FILLED)


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _COST_OF_HIDDEN_WORK * min(first, second)
