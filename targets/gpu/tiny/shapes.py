"""How a tiny block is cut: its problems, each thread's tile, and the runs that it copies."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from math import ceil, gcd

from gemmgen.model.config import Run, Tile, TinyConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.spec import Operand, Spec
from gemmgen.targets.chip import GpuChip

THREADS, MOST_THREADS = 128, 512
STAGES = 3
NARROWEST_COPY = 4
PADDING_ALLOWANCE = 1.5
_MOST_SUMS_BYTES = 256
_LARGEST_INNER_BATCH = 32
# A block waits for all its copies before it multiplies, so a multiprocessor needs several blocks.
_BYTES_FOR_A_THREAD = (128, 256, 320, 512)
_LARGEST_STAGE = 32 * 1024
_LARGEST_STRIP = 16 * 1024
# Where the batch is last, a block takes this much of each of many far-apart rows.
_BYTES_ALONG_THE_BATCH = (128, 64)
# What a multiprocessor does in a cycle.
_LANES, _SHARED_BYTES = 128, 256


def batch_first(problem: Problem) -> Iterator[TinyConfig]:
    """Whole matrices. A short second batch axis is taken whole too, in case it is innermost."""
    dtype, tile = problem.spec["a"].dtype, Tile(problem.m, problem.n, problem.k)
    inner = problem.shape("d")["q"] if problem.spec["d"].batch_axes == "pq" else 1
    inner = inner if inner <= _LARGEST_INNER_BATCH else 1
    # A multiple of this many keeps every block's first matrices aligned.
    matrices = (x * y * inner * dtype.size for x, y in combinations(tile, 2))
    aligned = WIDEST_ACCESS // gcd(WIDEST_ACCESS, *matrices)
    for budget in _BYTES_FOR_A_THREAD:
        least = ceil(factor_bytes(problem, tile) / budget)
        thread_tile = _thread_tile(problem, tile, least, MOST_THREADS // inner)
        count = max(1, THREADS // threads_each(tile, thread_tile) // inner)
        count -= count % min(aligned, _power_of_two(count))
        # Matrices in a table are each copied by whole warps, or by equal parts of one.
        count = _power_of_two(count) if problem.spec.mode == "array" else count
        yield _config(problem, tile, "mnk", count * inner, inner, thread_tile)


def batch_last(problem: Problem, chip: GpuChip) -> Iterator[TinyConfig]:
    """Enough problems for full-width accesses. If their factors are large, k comes in steps."""
    dtype, tile = problem.spec["a"].dtype, Tile(problem.m, problem.n, problem.k)
    thread_tile = _thread_tile(problem, tile, 1, MOST_THREADS)
    stage = min(_LARGEST_STAGE, int(chip.shared_bytes / STAGES / PADDING_ALLOWANCE))
    for run_bytes in _BYTES_ALONG_THE_BATCH:
        count = max(run_bytes // dtype.size, THREADS // threads_each(tile, thread_tile) & -8)
        depth = stage // (count * factor_bytes(problem, tile._replace(k=1)))
        if depth >= tile.k:
            yield _config(problem, tile, "mnk", count, 1, thread_tile)
        else:
            depth = _power_of_two(min(depth, tile.k // STAGES))
            yield _config(problem, tile._replace(k=depth), "mn", count, 1, thread_tile)


def strips(problem: Problem, long: str) -> Iterator[TinyConfig]:
    """A small matrix applied to many vectors: a block takes a strip of them."""
    dtype, short = problem.spec["a"].dtype, "n" if long == "m" else "m"
    width = problem.size(short)
    length = _power_of_two(_LARGEST_STRIP // (max(problem.k, width) * dtype.size))
    tile = Tile(k=problem.k, **{long: min(length, MOST_THREADS), short: width})
    thread_tile = _thread_tile(problem, tile, THREADS, MOST_THREADS)
    yield _config(problem, tile, short + "k", 1, 1, thread_tile)


def box(spec: Spec, operand: Operand, tile: Tile, problems: int, inner: int) -> dict[str, int]:
    """What a block takes of an operand, along the axes on which that is a fixed amount."""
    sizes = {"m": tile.m, "n": tile.n * (2 if operand.gate else 1), "k": tile.k}
    if inner > 1 or spec["d"].batch_axes == "p":
        sizes |= {"p": problems // inner, "q": inner}
    return sizes


def moving_axes(operand: Operand, box: Mapping[str, int], exact: str) -> list[str]:
    return [axis for axis in operand.axes if axis not in exact + "q" or box.get(axis) != 1]


def factor_bytes(problem: Problem, tile: Tile) -> int:
    return (tile.m + tile.n * problem.spec.width("n")) * tile.k * problem.spec["a"].dtype.size


def threads_each(tile: Tile, thread_tile: tuple[int, int]) -> int:
    return ceil(tile.m / thread_tile[0]) * ceil(tile.n / thread_tile[1])


def multiplying_cycles(tile: Tile, thread_tile: tuple[int, int], dtype: DType) -> float:
    """One tile's instructions, and its reads of shared memory."""
    rows, columns = thread_tile
    arithmetic = rows * columns * dtype.parts**2 * (2 if dtype.real == DType.FLOAT64 else 1)
    instructions = arithmetic + (rows + columns) * (dtype.size < 4)
    read = (rows + columns) * max(dtype.size, 4)
    return threads_each(tile, thread_tile) * tile.k * (instructions / _LANES + read / _SHARED_BYTES)


def _thread_tile(problem: Problem, tile: Tile, least: int, most: int) -> tuple[int, int]:
    """The one with the least work among those that take between `least` and `most` threads."""
    dtype = problem.spec["a"].dtype
    most_sums = _MOST_SUMS_BYTES // (dtype.parts * dtype.sums.size * problem.spec.width("n"))
    rows, columns = (
        [x for x in range(1, min(size, 16) + 1) if x <= 8 or size % x == 0] for size in tile[:2]
    )

    def rank(thread_tile: tuple[int, int]) -> tuple[bool, int, float]:
        each = threads_each(tile, thread_tile)
        return each > most, max(least - each, 0), multiplying_cycles(tile, thread_tile, dtype)

    return min(((m, n) for m in rows for n in columns if m * n <= most_sums), key=rank)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def _config(
    problem: Problem, tile: Tile, exact: str, count: int, inner: int, thread_tile: tuple[int, int]
) -> TinyConfig:
    spec = problem.spec
    matrices = [x for x in spec.inputs if x.axes.endswith("mn") and not x.gate]
    names = ["a", "b", *(x.name for x in (*matrices, *spec.outputs))]
    runs = tuple(_run(problem, x, box(spec, spec[x], tile, count, inner), exact) for x in names)
    return TinyConfig(tile, exact, count, inner, thread_tile, runs)


def _run(problem: Problem, name: str, box: Mapping[str, int], exact: str) -> Run:
    """Follow the strides outward for as long as they leave no gap in what a block takes."""
    operand, strides = problem.spec[name], problem.strides(name)
    axes, length = "", operand.dtype.size
    moving = {axis: strides[axis] for axis in moving_axes(operand, box, exact)}
    while axis := next((x for x in moving if x in box and moving[x] == length), None):
        del moving[axis]
        axes, length = axes + axis, length * box[axis]
        if axis not in exact + "q":
            break
    pitches = [problem.alignment(name).start if x is None else x for x in moving.values()]
    width = gcd(WIDEST_ACCESS, problem.base(name), length, *pitches)
    width = max(width if width >= NARROWEST_COPY else 1, operand.dtype.size)
    is_common = operand.storage == "array" and not any(strides[x] for x in operand.batch_axes)
    return Run(name, axes, width, is_common)
