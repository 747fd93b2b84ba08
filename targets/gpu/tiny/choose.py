"""The tiny family's configurations, their grids, and an estimate of their cycles."""

from collections.abc import Iterator, Mapping
from itertools import combinations, product
from math import ceil, gcd

from gemmgen.model import fields
from gemmgen.model.config import Run, Tile, TinyConfig
from gemmgen.model.dtypes import HALVES, DType
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.gpu import estimates
from gemmgen.targets.ranking import Candidate, repays_an_exact_shape

_LARGEST_SIDE = 128
_MOST_SUMS_BYTES = 256
_THREADS, _MOST_THREADS = 128, 512
_LARGEST_INNER_BATCH = 32
# A block waits for all its copies before it multiplies, so a multiprocessor needs several blocks.
_BYTES_FOR_A_THREAD = (128, 256, 512)
_LARGEST_STAGE = 32 * 1024
_LARGEST_STRIP = 16 * 1024
STAGES = 3
PADDING_ALLOWANCE = 1.5
# Where the batch is last, a block takes this much of each of many far-apart rows.
_BYTES_ALONG_THE_BATCH = (128, 64)

_LANES, _SHARED_BYTES = 128, 128
_RESIDENT_THREADS = 1800
# Fitted to timings on an H100.
_CYCLES_FOR_A_WARP_TO_START = 27
_LATENCY_OF_A_BLOCK = 4500
_CYCLES_FOR_A_WARPS_COPY = 0.79
_SHARE_OF_LOADS_WAITED_FOR = 0.44
_BYTES_TO_START_A_ROW = 8.9
_COST_OF_WORK = 0.74


def candidates(problem: Problem, chip: CudaChip, multiprocessors: int) -> Iterator[Candidate]:
    sizes = {axis: problem.size(axis) for axis in "mnk"}
    long = [axis for axis, size in sizes.items() if size > _LARGEST_SIDE]
    if problem.spec.mode not in ("strided", "array") or 0 in sizes.values() or problem.is_empty:
        return
    if not long:
        configs, is_eager = _whole_matrices(problem, chip), repays_an_exact_shape(problem)
    elif long in (["m"], ["n"]):
        configs = _strips(problem, long[0])
        is_eager = repays_an_exact_shape(problem, long[0])
    else:
        return
    for config in dict.fromkeys(configs):
        if threads(config) <= _MOST_THREADS and _shared_bytes(problem, config) <= chip.shared_bytes:
            yield Candidate(config, _cycles(problem, config, chip, multiprocessors), is_eager)


def grid(problem: Problem, config: TinyConfig) -> dict[str, int]:
    tiles = ceil(problem.m / config.tile.m) * ceil(problem.n / config.tile.n)
    return {fields.WORKERS: ceil(problem.count / config.problems) * tiles}


def threads(config: TinyConfig) -> int:
    """Those that multiply."""
    return config.problems * _threads_each(config.tile, config.thread_tile)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def _threads_each(tile: Tile, thread_tile: tuple[int, int]) -> int:
    return ceil(tile.m / thread_tile[0]) * ceil(tile.n / thread_tile[1])


def _whole_matrices(problem: Problem, chip: CudaChip) -> Iterator[TinyConfig]:
    dtype, tile = problem.spec["a"].dtype, Tile(problem.m, problem.n, problem.k)
    batch_axes = problem.spec["d"].batch_axes
    inner = problem.shape("d")["q"] if batch_axes == "pq" else 1
    inner = inner if inner <= _LARGEST_INNER_BATCH else 1
    row_bytes = (tile.m + tile.n) * dtype.size
    if batch_axes == "p" and any(problem.strides(x).get("p") == dtype.size for x in "ab"):
        thread_tile = _thread_tile(tile, dtype, 1, _MOST_THREADS)
        stage = min(_LARGEST_STAGE, int(chip.shared_bytes / STAGES / PADDING_ALLOWANCE))
        for run_bytes in _BYTES_ALONG_THE_BATCH:
            count = max(run_bytes // dtype.size, _THREADS // _threads_each(tile, thread_tile) & -8)
            depth = stage // (count * row_bytes)
            if depth >= tile.k:
                yield _config(problem, tile, "mnk", count, 1, thread_tile)
            else:
                depth = _power_of_two(min(depth, tile.k // STAGES))
                yield _config(problem, tile._replace(k=depth), "mn", count, 1, thread_tile)
        return
    for budget in _BYTES_FOR_A_THREAD:
        thread_tile = _thread_tile(
            tile, dtype, ceil(row_bytes * tile.k / budget), _MOST_THREADS // inner
        )
        each = _threads_each(tile, thread_tile)
        count = max(1, _THREADS // each // inner)
        # A multiple of this many keeps every block's first matrices aligned.
        aligned = WIDEST_ACCESS // gcd(
            WIDEST_ACCESS, *(x * y * inner * dtype.size for x, y in combinations(tile, 2))
        )
        count -= count % min(aligned, _power_of_two(count))
        # Matrices in a table are each copied by whole warps, or by equal parts of one.
        count = _power_of_two(count) if problem.spec.mode == "array" else count
        yield _config(problem, tile, "mnk", count * inner, inner, thread_tile)


def _strips(problem: Problem, long: str) -> Iterator[TinyConfig]:
    """A small matrix applied to many vectors: a block takes a strip of them."""
    dtype, short = problem.spec["a"].dtype, "n" if long == "m" else "m"
    width = problem.size(short)
    length = _power_of_two(_LARGEST_STRIP // (max(problem.k, width) * dtype.size))
    tile = Tile(k=problem.k, **{long: min(length, 4 * _THREADS), short: width})
    yield _config(
        problem, tile, short + "k", 1, 1, _thread_tile(tile, dtype, _THREADS, _MOST_THREADS)
    )


def _thread_tile(
    tile: Tile, dtype: DType, least_threads: int, most_threads: int
) -> tuple[int, int]:
    """The one with the least work among those that keep enough threads busy."""
    most = _MOST_SUMS_BYTES // (dtype.parts * dtype.sums.size)
    sides = [
        [x for x in range(1, min(size, 16) + 1) if x < 9 or size % x == 0] for size in tile[:2]
    ]

    def rank(thread_tile: tuple[int, int]) -> tuple[bool, int, float, int]:
        each = _threads_each(tile, thread_tile)
        return (
            each > most_threads,
            max(least_threads - each, 0),
            _work(tile, thread_tile, dtype),
            thread_tile[0],
        )

    return min((x for x in product(*sides) if x[0] * x[1] <= most), key=rank)  # type: ignore[arg-type,return-value]


def _work(tile: Tile, thread_tile: tuple[int, int], dtype: DType) -> float:
    """The cycles to multiply one tile: its instructions, and its reads of shared memory."""
    rows, columns = thread_tile
    arithmetic = rows * columns * dtype.parts**2 * (2 if dtype.real == DType.FLOAT64 else 1)
    conversions = (rows + columns) * (dtype in HALVES)
    reads = (rows + columns) * max(dtype.size, 4) / _SHARED_BYTES
    return (
        _threads_each(tile, thread_tile)
        * tile.k
        * ((arithmetic + conversions) / _LANES + reads / 2)
    )


def _config(
    problem: Problem, tile: Tile, exact: str, count: int, inner: int, thread_tile: tuple[int, int]
) -> TinyConfig:
    box = {"m": tile.m, "n": tile.n, "k": tile.k}
    if inner > 1 or problem.spec["d"].batch_axes == "p":
        box |= {"p": count // inner, "q": inner}
    names = [x.name for x in problem.spec.operands if x.name in ("a", "b", "c", "d")]
    runs = tuple(_run(problem, name, box, exact + "q") for name in names)
    return TinyConfig(tile, exact, count, inner, thread_tile, runs)


def _run(problem: Problem, name: str, box: Mapping[str, int], exact: str) -> Run:
    """Follow the strides outward for as long as they leave no gap in what a block takes."""
    operand, strides = problem.spec[name], problem.strides(name)
    axes, length = "", operand.dtype.size
    moving = {x: stride for x, stride in strides.items() if x not in exact or box.get(x) != 1}
    while axis := next((x for x in moving if x in box and moving[x] == length), None):
        del moving[axis]
        axes, length = axes + axis, length * box[axis]
        if axis not in exact:
            break
    pitches = [problem.alignment(name).start if x is None else x for x in moving.values()]
    width = max(gcd(WIDEST_ACCESS, problem.base(name), length, *pitches), operand.dtype.size)
    is_common = operand.storage == "array" and not any(strides[x] for x in operand.batch_axes)
    return Run(name, axes, width, is_common)


def _shared_bytes(problem: Problem, config: TinyConfig) -> float:
    """At most. Results take the factors' place, and where the batch is last they need none."""
    spec, tile = problem.spec, config.tile
    stages = 1 if "k" in config.exact else STAGES
    factors = stages * (tile.m + tile.n) * tile.k * spec["a"].dtype.size
    results = {
        x.operand: tile.m * tile.n * spec["d"].dtype.size for x in config.runs if x.axes[:1] != "p"
    }
    return (
        PADDING_ALLOWANCE
        * config.problems
        * (max(factors, results.get("d", 0)) + results.get("c", 0))
        + 256
    )


def _cycles(problem: Problem, config: TinyConfig, chip: CudaChip, multiprocessors: int) -> float:
    tile, dtype = config.tile, problem.spec["a"].dtype
    work = config.problems * _work(tile._replace(k=problem.k), config.thread_tile, dtype)
    if dtype.real == DType.FLOAT64:
        work *= max(1, chip.multiply_adds["float32"] / chip.multiply_adds["float64"] / 2)
    work += ceil(threads(config) / chip.warp_size) * _CYCLES_FOR_A_WARP_TO_START
    moved = {
        "a": tile.m * problem.k,
        "b": problem.k * tile.n,
        "c": tile.m * tile.n,
        "d": tile.m * tile.n,
    }
    units = {x: config.problems * moved[x.operand] * dtype.size / x.width for x in config.runs}
    work += sum(units.values()) / chip.warp_size * _CYCLES_FOR_A_WARPS_COPY
    # A load of two bytes cannot be left in flight.
    waits = (
        1
        + sum(y for x, y in units.items() if x.width == 2 and x.operand != "d")
        / threads(config)
        * _SHARE_OF_LOADS_WAITED_FOR
    )
    waves = ceil(grid(problem, config)[fields.WORKERS] / multiprocessors)
    residents = chip.shared_bytes / _shared_bytes(problem, config) * PADDING_ALLOWANCE
    residents = max(1, min(residents, _RESIDENT_THREADS / threads(config)))
    memory = estimates.memory_cycles(problem, chip, multiprocessors)
    if any(run.axes == "p" for run in config.runs):
        memory *= 1 + _BYTES_TO_START_A_ROW / (config.problems * dtype.size)
    alone = max(1, waves / residents) * (
        _LATENCY_OF_A_BLOCK * waits + work * max(1, _THREADS / threads(config))
    )
    return estimates.slowest(waves * work * _COST_OF_WORK, alone, memory)
