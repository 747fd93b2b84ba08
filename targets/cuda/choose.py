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


_SHAPES = (
    _Shape(128, 256, 4, "cooperative"),
    _Shape(256, 128, 4, "cooperative"),
    _Shape(128, 192, 4, "pingpong"),
    _Shape(128, 128, 5, "pingpong"),
    _Shape(64, 256, 4, "pingpong"),
    _Shape(64, 128, 8, "pingpong"),
    _Shape(64, 64, 12, "pingpong"),
    _Shape(64, 16, 16, "pingpong"),
)

# For one multiprocessor, in each cycle.
_MULTIPLY_ADDS = 2048
_ELEMENTS_LOADED = 24
_ELEMENTS_STORED = 24


def candidates(
    problem: Problem, multiprocessors: int, max_workspace: int | None
) -> list[HopperConfig]:
    _check_supported(problem, max_workspace)
    spec = problem.spec
    down, across, factor = ("n", "m", "a") if spec["d"].unit_axis == "m" else ("m", "n", "b")
    # wgmma reads a factor that is not contiguous along k in blocks of 64.
    shapes = [x for x in _SHAPES if x.across % 64 == 0 or spec[factor].unit_axis == "k"]
    shapes.sort(key=lambda shape: _cycles(problem, shape, down, across, multiprocessors))
    # A TMA store writes whole 16-byte units, so it would overwrite padding after an odd row.
    by_tma = spec["d"].dtype in HALVES and min(problem.alignment("d")) >= TMA_ALIGNMENT
    inputs = [x for x in spec.operands if x.name in ("c", "bias") and x.unit_axis == across]
    paired = bool(inputs) and all(
        problem.alignment(x.name).start >= 2 * x.dtype.size for x in inputs
    )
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
    """An estimate of the busiest multiprocessor's time."""
    tiles_down, rows = _cut(problem, down, shape.down)
    tiles_across, columns = _cut(problem, across, shape.across)
    steps, _ = _cut(problem, "k", STEP_DEPTH)
    multiplied_rows: float = shape.down
    if shape.consumers == "cooperative":
        # A warpgroup whose half of the tile lies outside the output does no arithmetic.
        multiplied_rows = shape.down / 2 * _cut(problem, down, shape.down // 2)[0] / tiles_down
    arithmetic = multiplied_rows * shape.across * STEP_DEPTH / _MULTIPLY_ADDS
    loading = (rows + columns) * STEP_DEPTH / _ELEMENTS_LOADED
    main_loop = steps * max(arithmetic, loading)
    epilogue = multiplied_rows * shape.across / _ELEMENTS_STORED
    waves = ceil(problem.count * tiles_down * tiles_across / multiprocessors)
    if shape.consumers == "cooperative":
        return waves * (main_loop + epilogue)
    return waves * max(main_loop, epilogue) + min(main_loop, epilogue)


def _cut(problem: Problem, axis: str, tile: int) -> tuple[float, float]:
    """How many tiles an average problem has along an axis, and how much of each it fills."""
    size = max(problem.size(axis), 1)
    varies = problem.spec.split == axis or problem.spec.mode == "grouped"
    count = max(1, size / tile + 0.5) if varies else ceil(size / tile)
    return count, size / count
