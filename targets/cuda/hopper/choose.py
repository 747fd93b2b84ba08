"""The hopper family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Literal

import msgspec

from gemmgen.model.config import HopperConfig, Tile
from gemmgen.model.dtypes import HALVES, OCP_FP8, DType
from gemmgen.model.facts import LIMIT, PROCESSORS
from gemmgen.model.kernel import TENSOR_MAP_BYTES
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Spec
from gemmgen.model.terms import known
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.cuda.hopper.shapes import (
    BLOCK_ROWS,
    FP8_SHAPES,
    ROW_BYTES,
    SHAPES,
    TMA_ALIGNMENT,
    Shape,
)
from gemmgen.targets.gpu import estimates
from gemmgen.targets.gpu.estimates import tiles
from gemmgen.targets.gpu.repack_sizes import copied_bytes, repackable
from gemmgen.targets.ranking import Candidate

# A tensor map has five axes.
_MOST_BATCH_AXES = 3
_NARROWEST_SWIZZLE = 32
# With more, an epilogue that reads inputs, or the row storer, spills.
_MOST_SUMS_BESIDE_A_LONG_EPILOGUE = 128
_STEP = 64
"""The estimate counts elements of two bytes."""

# One multiprocessor's rates in each cycle, fitted to timings of every tile on an H100 and an H200.
_MULTIPLY_ADDS = 2048
_ELEMENTS_FROM_L2 = 48
_ELEMENTS_ZERO_FILLED = 9
_ELEMENTS_THROUGH_EPILOGUE = 32
_ELEMENTS_OF_MEMORY = 12
_CYCLES_TO_START_A_STEP = 80
_COST_OF_PROMOTING_ALONE = 1.5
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


def candidates(problem: Problem, call: Mapping[str, int], chip: GpuChip) -> Iterator[Candidate]:
    spec, multiprocessors = problem.spec, call[PROCESSORS]
    repacked = repackable(call, spec)
    if chip.name != "sm_90a" or not _is_supported(problem, call, repacked):
        return
    # A TMA store writes whole 16-byte units, so it would overwrite padding after an odd row.
    is_aligned = all(
        x.unit_axis == spec.across and min(problem.alignment(x.name)) >= TMA_ALIGNMENT
        for x in spec.outputs
    )
    runs = [x for x in spec.inputs if x.unit_axis == spec.across and x.gate != "interleaved"]
    pairs = bool(runs) and all(problem.alignment(x.name).start >= 2 * x.dtype.size for x in runs)
    setting_up = _CYCLES_TO_START + estimates.repacking_cycles(call, spec, repacked, chip)
    setting_up += _CYCLES_TO_DESCRIBE_A_TABLE * (spec["a"].storage == "table")
    product = msgspec.structs.replace(problem, n=problem.n * spec.width("n"))
    for shape in FP8_SHAPES if spec["a"].dtype in OCP_FP8 else SHAPES:
        down, across = shape.down // spec.width(spec.down), shape.across // spec.width(spec.across)
        narrowest_row = across * min(x.dtype.size for x in spec.outputs)
        by_tma = is_aligned and narrowest_row >= _NARROWEST_SWIZZLE
        if not _fits(spec, shape, by_tma):
            continue
        tile = Tile(k=ROW_BYTES // spec["a"].dtype.size, **{spec.down: down, spec.across: across})
        storer: Literal["tma", "rows"] = "tma" if by_tma else "rows"
        config = HopperConfig(
            tile, shape.stages, shape.consumers, storer, pairs and by_tma, repacked
        )
        cycles = _SCALE * _cycles(product, shape, by_tma, multiprocessors)
        memory = estimates.memory_cycles(problem, chip, multiprocessors)
        yield Candidate(config, setting_up + estimates.slowest(cycles, memory * _COST_OF_MEMORY))


def _is_supported(problem: Problem, call: Mapping[str, int], repacked: str) -> bool:
    spec, dtype, gate = problem.spec, problem.spec["a"].dtype, problem.spec["b"].gate
    maps = 2 + (gate == "halves") + len(spec.outputs)
    workspace = known(copied_bytes(call, spec, repacked))
    workspace += maps * TENSOR_MAP_BYTES * problem.count * (spec["a"].storage == "table")
    runs_along_k = spec["a"].unit_axis == spec["b"].unit_axis == "k"
    return (
        (dtype in HALVES or (dtype in (*OCP_FP8, DType.INT8) and runs_along_k))
        and all(x in repacked or problem.alignment(x).start >= TMA_ALIGNMENT for x in "ab")
        and (gate != "interleaved" or spec.across == "n")
        and len(spec["d"].batch_axes) <= _MOST_BATCH_AXES
        and workspace <= call[LIMIT]
    )


def _fits(spec: Spec, shape: Shape, by_tma: bool) -> bool:
    groups = 1 if shape.consumers == "pingpong" else 2
    factor = spec["a" if spec.across == "m" else "b"]
    columns = shape.across // (2 if factor.gate == "halves" else 1)
    is_plain = by_tma and not spec.inputs and not spec.epilogue
    return (
        shape.down // spec.width(spec.down) >= groups * BLOCK_ROWS
        # wgmma reads a factor that is not contiguous along k in blocks of 64.
        and (columns % BLOCK_ROWS == 0 or factor.unit_axis == "k")
        and (is_plain or shape.sums_in_a_thread <= _MOST_SUMS_BESIDE_A_LONG_EPILOGUE)
    )


def _cycles(problem: Problem, shape: Shape, by_tma: bool, multiprocessors: int) -> float:
    """An estimate: the busiest multiprocessor's time, or the memory's."""
    down, across = problem.spec.down, problem.spec.across
    tiles_down = tiles(problem, down, shape.down)
    tiles_across = tiles(problem, across, shape.across)
    arithmetic = shape.down * shape.across * _STEP / _MULTIPLY_ADDS
    if problem.spec["a"].dtype in OCP_FP8 and shape.consumers == "pingpong":
        arithmetic *= _COST_OF_PROMOTING_ALONE
    loading = _loading(problem, down, shape.down) + _loading(problem, across, shape.across)
    whole, half = (_overlapped(arithmetic / x, loading + _CYCLES_TO_START_A_STEP) for x in (1, 2))
    # A row block past the output is left out, but a cooperating pair is no faster for it.
    halved = 0.0
    if shape.consumers == "pingpong" and shape.down == 2 * BLOCK_ROWS:
        halved = 2 - tiles(problem, down, BLOCK_ROWS) / tiles_down
    step = halved * half + (1 - halved) * whole
    main_loop = tiles(problem, "k", ROW_BYTES // problem.spec["a"].dtype.size) * step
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
    written *= estimates.bytes_for_a_result(problem.spec) / 2 / problem.spec.width("n")
    read = (problem.m + problem.n) * problem.k * problem.spec["a"].dtype.size / 2
    moved = problem.count * (read + written)
    return _overlapped(busy, moved / _ELEMENTS_OF_MEMORY / multiprocessors)


def _loading(problem: Problem, axis: str, tile: int) -> float:
    """One step of one factor. Past a ragged group's end, a box reads the next group."""
    is_ragged = axis == problem.spec.split
    inside = tile if is_ragged else problem.size(axis) / tiles(problem, axis, tile)
    return _STEP * (inside / _ELEMENTS_FROM_L2 + (tile - inside) / _ELEMENTS_ZERO_FILLED)


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _COST_OF_HIDDEN_WORK * min(first, second)
