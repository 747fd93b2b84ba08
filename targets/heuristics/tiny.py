"""The tiny family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from math import ceil, gcd, log, prod

import msgspec

from gemmgen.model.config import Run, Tile, TinyConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.terms import known
from gemmgen.targets.gpu.geometry import NARROWEST_COPY
from gemmgen.targets.gpu.tiny import geometry
from gemmgen.targets.gpu.tiny.geometry import PADDING_ALLOWANCE, STAGES, box_of, threads_each
from gemmgen.targets.heuristics import slicing
from gemmgen.targets.heuristics.estimates import (
    GpuCase,
    has_whole_matrices,
    memory_cycles,
    repaying_axes,
    slowest,
)

_THREADS, _MOST_THREADS = 128, 512
_LARGEST_SIDE, _LARGEST_INNER_BATCH = 128, 32
_LARGEST_STAGE, _LARGEST_STRIP = 32 * 1024, 16 * 1024
_MOST_SUMS_BYTES = 256
_ROUNDING_BYTES = 256
# A block waits for all its copies before it multiplies, so a multiprocessor needs several blocks.
_BYTES_FOR_A_THREAD = (128, 256, 320, 512)
# Where the batch is last, a block takes this much of each of many far-apart rows.
_BYTES_ALONG_THE_BATCH = (128, 64)
# What a multiprocessor does in a cycle.
_LANES, _SHARED_BYTES = 128, 256


def exact_sizes(problem: Problem) -> str:
    """The axes whose very sizes these candidates need, if they are to be a default."""
    axes = repaying_axes(problem, _long_axes(problem))
    return axes + "q" * (len(axes) == 3 and bool(_inner_batch(problem) > 1))


def _long_axes(problem: Problem) -> str:
    return "".join(x for x in "mnk" if problem.product_size(x) > _LARGEST_SIDE)


def _lie_apart(problem: Problem) -> bool:
    """Whether each of a block's matrices must be looked up by itself."""
    return problem.spec.has_indices or problem.spec.is_joined


def _inner_batch(problem: Problem) -> int:
    has_two = problem.spec["d"].batch_axes == "pq" and not _lie_apart(problem)
    inner = problem.shape("d")["q"] if has_two else 1
    return inner if inner <= _LARGEST_INNER_BATCH else 1


def candidates(case: GpuCase) -> Iterator[TinyConfig]:
    problem, call, chip, _ = case
    spec, long = problem.spec, _long_axes(problem)
    is_small = long in ("", "m") or (long == "n" and not spec["b"].gate)
    if not has_whole_matrices(spec) or problem.is_empty or not problem.k or not is_small:
        return
    if long and spec.is_joined:
        return
    is_last = any(problem.strides(x).get("p") == spec[x].dtype.size for x in "ab")
    if long:
        configs = _strips(problem, long)
    elif spec["d"].batch_axes == "p" and is_last and not _lie_apart(problem):
        configs = _batch_last(problem, chip.shared_bytes)
    else:
        configs = _batch_first(problem)
    for config in dict.fromkeys(configs):
        padded = _shared_bytes(problem, config) * PADDING_ALLOWANCE + _ROUNDING_BYTES
        fits = geometry.threads(config) <= _MOST_THREADS and padded <= chip.shared_bytes
        if fits and geometry.is_launchable(call, config, chip):
            yield config
            sliced = msgspec.structs.replace(config, sliced=True)
            if spec.has_segments and all(geometry.conditions(call, spec, sliced, chip)):
                yield sliced


def cycles(case: GpuCase, config: TinyConfig) -> float:
    """The time of whichever is the limit: instructions, a lone block's latency, or memory."""
    problem, call, chip, _ = case
    spec, threads, tile = (
        problem.spec,
        geometry.threads(config),
        config.tile._replace(k=problem.member_k),
    )
    dtype, costs, warps = spec.dtype, case.costs.tiny, ceil(threads / chip.warp_size)
    work = config.problems * _multiplying_cycles(tile, config.thread_tile, dtype)
    work *= spec.real_products / dtype.parts**2 * warps * chip.warp_size / threads
    if dtype.real == DType.FLOAT64:
        work *= max(1, chip.multiply_adds["float32"] / chip.multiply_adds["float64"] / 2)
    work += warps * costs.warp_start
    waits = 1.0
    for run in config.runs[: 2 if spec.is_joined else None]:
        elements = prod(tile.size(x) for x in spec[run.operand].axes if x in "mnk")
        units = config.problems * elements * dtype.size / run.width
        work += units / chip.warp_size * costs.copy
        # A load of one or two bytes cannot be left in flight.
        if run.width <= 2 and not spec[run.operand].is_output:
            waits += units / threads * costs.narrow_load_waits
    alone = costs.block_latency * waits + work * max(1, _THREADS / threads)
    waves: float = ceil(known(geometry.blocks(call, config)) / call[PROCESSORS])
    cutting = 0.0
    if spec.is_joined:
        _, deepest, cutting = slicing.cuts(case, config, geometry.PLACES_FOR_A_PROCESSOR)
        # A block takes as many steps as the longest of its segments has members.
        members = problem.k / problem.member_k
        steps = min(members * (1 + spec.has_segments * log(config.problems) / 2), deepest)
        waves, cutting = waves * max(steps, members, 1), cutting + deepest * alone / STAGES
    in_shared = chip.shared_bytes / _shared_bytes(problem, config)
    latency = max(1, waves / min(in_shared, costs.resident_threads / threads)) * alone
    memory = memory_cycles(case)
    if any(run.axes == "p" for run in config.runs):
        memory *= 1 + costs.row_start / (config.problems * dtype.size)
    for run in (x for x in config.runs[:2] if x.axes in ("m", "n") and x.axes not in config.exact):
        memory *= 1 + costs.strip_start / (tile.size(run.axes) * dtype.size)
    busy = slowest(waves * work * costs.work, latency, memory, norm=costs.norm)
    return costs.start + busy + cutting


def _shared_bytes(problem: Problem, config: TinyConfig) -> int:
    """A block's shared memory before padding. Results take the factors' place, and where the batch
    is last they need none."""
    spec, tile = problem.spec, config.tile
    factors = geometry.stages(config, spec.is_joined) * _factor_bytes(problem, tile)
    if spec.is_joined:
        return config.problems * (factors + geometry.ROSTER_BYTES)
    staged = [run.operand for run in config.runs if not run.axes.startswith("p")]
    inputs, outputs = (
        tile.m * tile.n * sum(x.dtype.size for x in operands if x.name in staged)
        for operands in (spec.inputs, spec.outputs)
    )
    return config.problems * (inputs + max(factors, outputs))


def _batch_first(problem: Problem) -> Iterator[TinyConfig]:
    """Blocks of whole matrices, and of all of a short second batch axis, which may be innermost."""
    dtype, tile = problem.spec.dtype, Tile(problem.m, problem.n, problem.member_k)
    inner = _inner_batch(problem)
    # A multiple of this many keeps every block's first matrices aligned.
    matrices = (x * y * inner * dtype.size for x, y in combinations(tile, 2))
    aligned = WIDEST_ACCESS // gcd(WIDEST_ACCESS, *matrices)
    for budget in _BYTES_FOR_A_THREAD:
        least = ceil(
            _factor_bytes(problem, tile) * (STAGES if problem.spec.is_joined else 1) / budget
        )
        thread_tile = _thread_tile(problem, tile, least, _MOST_THREADS // inner)
        count = max(1, _THREADS // threads_each(tile, thread_tile) // inner)
        count -= count % min(aligned, _power_of_two(count))
        # Matrices in a table are each copied by whole warps, or by equal parts of one.
        count = (
            _power_of_two(count) if problem.spec.mode == "array" or _lie_apart(problem) else count
        )
        yield _config(problem, tile, "mnk", count * inner, inner, thread_tile)


def _batch_last(problem: Problem, shared_bytes: int) -> Iterator[TinyConfig]:
    """Blocks of enough problems for full-width accesses. Large factors come in steps along k."""
    dtype, tile = problem.spec.dtype, Tile(problem.m, problem.n, problem.k)
    thread_tile = _thread_tile(problem, tile, 1, _MOST_THREADS)
    stage = min(_LARGEST_STAGE, int(shared_bytes / STAGES / PADDING_ALLOWANCE))
    for run_bytes in _BYTES_ALONG_THE_BATCH:
        count = max(run_bytes // dtype.size, _THREADS // threads_each(tile, thread_tile) & -8)
        depth = stage // (count * _factor_bytes(problem, tile._replace(k=1)))
        if depth >= tile.k:
            yield _config(problem, tile, "mnk", count, 1, thread_tile)
        else:
            depth = _power_of_two(min(depth, tile.k // STAGES))
            yield _config(problem, tile._replace(k=depth), "mn", count, 1, thread_tile)


def _strips(problem: Problem, long: str) -> Iterator[TinyConfig]:
    """Blocks that each take a strip of the many vectors to which a small matrix is applied."""
    dtype, short = problem.spec.dtype, "n" if long == "m" else "m"
    width = problem.size(short)
    length = _power_of_two(_LARGEST_STRIP // (max(problem.k, width) * dtype.size))
    tile = Tile(k=problem.k, **{long: min(length, _MOST_THREADS), short: width})
    thread_tile = _thread_tile(problem, tile, _THREADS, _MOST_THREADS)
    yield _config(problem, tile, short + "k", 1, 1, thread_tile)


def _factor_bytes(problem: Problem, tile: Tile) -> int:
    spec = problem.spec
    return (
        tile.m * spec["a"].dtype.size + tile.n * spec.width("n") * spec["b"].dtype.size
    ) * tile.k


def _multiplying_cycles(tile: Tile, thread_tile: tuple[int, int], dtype: DType) -> float:
    """The time of one tile's instructions, and of its reads of shared memory."""
    rows, columns = thread_tile
    arithmetic = rows * columns * dtype.parts**2 * (2 if dtype.real == DType.FLOAT64 else 1)
    instructions = arithmetic + (rows + columns) * (dtype.size < 4)
    read = (rows + columns) * max(dtype.size, 4)
    return threads_each(tile, thread_tile) * tile.k * (instructions / _LANES + read / _SHARED_BYTES)


def _thread_tile(problem: Problem, tile: Tile, least: int, most: int) -> tuple[int, int]:
    """The thread tile with the least work, of those that take from `least` to `most` threads."""
    dtype = problem.spec.dtype
    most_sums = _MOST_SUMS_BYTES // (dtype.parts * dtype.sums.size * problem.spec.width("n"))
    rows, columns = (
        [x for x in range(1, min(size, 16) + 1) if x <= 8 or size % x == 0] for size in tile[:2]
    )

    def rank(thread_tile: tuple[int, int]) -> tuple[bool, int, float]:
        each = threads_each(tile, thread_tile)
        return each > most, max(least - each, 0), _multiplying_cycles(tile, thread_tile, dtype)

    return min(((m, n) for m in rows for n in columns if m * n <= most_sums), key=rank)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def _config(
    problem: Problem, tile: Tile, exact: str, count: int, inner: int, thread_tile: tuple[int, int]
) -> TinyConfig:
    spec = problem.spec
    matrices = [x for x in spec.inputs if x.axes.endswith("mn") and not x.gate]
    names = ["a", "b", *(x.name for x in (*matrices, *spec.outputs))]
    runs = tuple(_run(problem, x, box_of(spec, spec[x], tile, count, inner), exact) for x in names)
    return TinyConfig(tile, exact, count, inner, thread_tile, runs)


def _run(problem: Problem, name: str, box: Mapping[str, int], exact: str) -> Run:
    """An operand's run: its strides outward, as far as they leave no gap in what a block takes."""
    operand, strides = problem.spec[name], problem.strides(name)
    axes, length = "", operand.dtype.size
    moving = {axis: strides[axis] for axis in geometry.moving_axes(operand, box, exact)}
    while axis := next((x for x in moving if x in box and moving[x] == length), None):
        del moving[axis]
        axes, length = axes + axis, length * box[axis]
        if axis not in exact + "q":
            break
    pitches = [problem.alignment(name).start if x is None else x for x in moving.values()]
    width = gcd(WIDEST_ACCESS, problem.base(name), length, *pitches)
    width = max(width if width >= NARROWEST_COPY else 1, operand.dtype.size)
    is_common = operand.storage == "array" and not any(strides[x] for x in operand.batch_axes)
    return Run(name, axes, width, is_common and not (operand.taken or problem.spec.is_joined))
