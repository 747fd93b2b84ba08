"""Says whether the hopper family can run a problem, and ranks its tiles."""

from math import ceil
from typing import Literal, NamedTuple

from gemmgen.model.config import HopperConfig, Tile
from gemmgen.model.dtypes import HALVES
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import TENSOR_MAP_BYTES
from gemmgen.model.problem import Problem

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
# With more, an epilogue that reads inputs spills, and the element storer compiles slowly.
_MOST_SUMS_BESIDE_A_LONG_EPILOGUE = 128

# One multiprocessor's rates in each cycle, fitted to timings of every tile on an H100 and an H200.
_MULTIPLY_ADDS = 2048
_ELEMENTS_FROM_L2 = 48
_ELEMENTS_ZERO_FILLED = 9
_ELEMENTS_THROUGH_EPILOGUE = 32
_ELEMENTS_OF_MEMORY = 12
_CYCLES_TO_START_A_STEP = 80
# Memory takes long rows best: starting one costs as much as this many more elements.
_ELEMENTS_TO_START_A_ROW = 16
# Work that is hidden behind other work still costs power, and so clock speed.
_COST_OF_HIDDEN_WORK = 0.2


def candidates(
    problem: Problem, multiprocessors: int, max_workspace: int | None
) -> list[HopperConfig]:
    _check_supported(problem, max_workspace)
    spec = problem.spec
    down, across, factor = ("n", "m", "a") if spec["d"].unit_axis == "m" else ("m", "n", "b")
    # A TMA store writes whole 16-byte units, so it would overwrite padding after an odd row.
    by_tma = spec["d"].dtype in HALVES and min(problem.alignment("d")) >= TMA_ALIGNMENT
    inputs = [x for x in spec.operands if x.name in ("c", "bias")]
    runs = [x for x in inputs if x.unit_axis == across]
    paired = bool(runs) and all(problem.alignment(x.name).start >= 2 * x.dtype.size for x in runs)
    # wgmma reads a factor that is not contiguous along k in blocks of 64.
    shapes = [x for x in _SHAPES if x.across % 64 == 0 or spec[factor].unit_axis == "k"]
    if inputs or not by_tma:
        shapes = [x for x in shapes if x.sums_in_a_thread <= _MOST_SUMS_BESIDE_A_LONG_EPILOGUE]
    shapes.sort(key=lambda shape: _cycles(problem, shape, down, across, multiprocessors))
    return [
        HopperConfig(
            Tile(k=STEP_DEPTH, **{down: shape.down, across: shape.across}),
            shape.stages,
            shape.consumers,
            "tma" if by_tma else "elements",
            paired,
        )
        for shape in shapes
    ]


def _check_supported(problem: Problem, max_workspace: int | None) -> None:
    spec = problem.spec
    if spec["a"].dtype not in HALVES:
        raise UnsupportedError(f"a has type {spec['a'].dtype}; sm_90a runs {' and '.join(HALVES)}")
    for factor in (spec["a"], spec["b"]):
        start = problem.alignment(factor.name).start
        if start >= TMA_ALIGNMENT:
            continue
        if factor.unit_axis == spec.split != "":
            fault = f"is contiguous along {spec.split}, where groups may start at any element"
        elif start == 1:
            fault = "has a negative stride or no unit stride"
        else:
            fault = f"has rows that are known to start on multiples of only {start} bytes"
        hint = "; Pointers can promise that with alignment=" if factor.storage == "table" else ""
        raise UnsupportedError(
            f"{factor.name} {fault}; sm_90a needs contiguous rows that start on multiples of"
            f" {TMA_ALIGNMENT} bytes{hint}"
        )
    needed = 3 * TENSOR_MAP_BYTES * problem.count * (spec["a"].storage == "table")
    if max_workspace is not None and max_workspace < needed:
        raise UnsupportedError(
            f"max_workspace is {max_workspace}; sm_90a needs {needed} bytes here"
        )


def _cycles(problem: Problem, shape: _Shape, down: str, across: str, multiprocessors: int) -> float:
    """An estimate: the busiest multiprocessor's time, or the memory's."""
    tiles_down = _tiles(problem, down, shape.down)
    tiles_across = _tiles(problem, across, shape.across)
    arithmetic = shape.down * shape.across * STEP_DEPTH / _MULTIPLY_ADDS
    loading = _loading(problem, down, shape.down) + _loading(problem, across, shape.across)
    whole, half = (_overlapped(arithmetic / x, loading + _CYCLES_TO_START_A_STEP) for x in (1, 2))
    # A row block past the output is left out, but a cooperating pair is no faster for it.
    halved = 0.0
    if shape.consumers == "pingpong" and shape.down == 2 * _WGMMA_ROWS:
        halved = 2 - _tiles(problem, down, _WGMMA_ROWS) / tiles_down
    step = halved * half + (1 - halved) * whole
    main_loop = _tiles(problem, "k", STEP_DEPTH) * step
    epilogue = shape.down * shape.across / _ELEMENTS_THROUGH_EPILOGUE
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
    inside = tile if is_ragged else problem.size(axis) / _tiles(problem, axis, tile)
    return STEP_DEPTH * (inside / _ELEMENTS_FROM_L2 + (tile - inside) / _ELEMENTS_ZERO_FILLED)


def _tiles(problem: Problem, axis: str, tile: int) -> float:
    """How many an average problem has along an axis."""
    varies = problem.spec.split == axis or problem.spec.mode == "grouped"
    return max(1, problem.size(axis) / tile + 0.5 if varies else ceil(problem.size(axis) / tile))


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _COST_OF_HIDDEN_WORK * min(first, second)
