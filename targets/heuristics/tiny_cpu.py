"""The tiny cpu family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator
from math import ceil, gcd, prod

from gemmgen.model.config import Tile, TinyCpuConfig
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Operand
from gemmgen.model.terms import known
from gemmgen.targets.cpu.geometry import CACHE_LINE, across_factor, blocking_for, useful_threads
from gemmgen.targets.cpu.tiny.geometry import LARGEST_SIDE, SHARES_A_PAGE
from gemmgen.targets.heuristics.estimates import CpuCase, has_whole_matrices, repaying_axes

_ROWS_IN_A_STRIP = 480
# Each step of a sum waits for the last, and a core sees only so far into the next problem.
_FMA_LATENCY, _OVERLAPPED_CYCLES = 4, 24


def exact_sizes(problem: Problem) -> str:
    """The axes whose very sizes these candidates need, if they are to be a default."""
    long = "".join(x for x in "mnk" if problem.product_size(x) > LARGEST_SIDE)
    axes = repaying_axes(problem, long) if long in ("", problem.spec.down) else ""
    return axes + problem.spec["d"].batch_axes[1:][-1:] * (len(axes) == 3)


def candidates(case: CpuCase) -> Iterator[TinyCpuConfig]:
    problem, spec = case.problem, case.problem.spec
    tile, inner = Tile(problem.m, problem.n, problem.member_k), spec["d"].batch_axes[-1:]
    is_small = max(tile.size(spec.across), tile.k) <= LARGEST_SIDE
    if not has_whole_matrices(spec) or 0 in tile or not is_small:
        return
    if tile.size(spec.down) > LARGEST_SIDE:
        yield TinyCpuConfig(tile._replace(**{spec.down: _ROWS_IN_A_STRIP}), in_strips=True)
        return
    yield TinyCpuConfig(tile)
    reals = [x for x in spec.operands if x.dtype.parts == 1]
    adjacent = tuple(x.name for x in reals if problem.strides(x.name).get(inner) == x.dtype.size)
    lanes = blocking_for(spec, case.chip).lanes
    # A vector of problems stays inside one inner batch.
    lanes = lanes if inner in ("", "p") else gcd(lanes, problem.shape("d")[inner])
    if adjacent and lanes > 1 and not (spec.has_indices or spec.is_joined):
        yield TinyCpuConfig(tile, lanes, adjacent)


def cycles(case: CpuCase, config: TinyCpuConfig) -> float:
    """The time of the arithmetic, and of gathering the elements that no vector load can take."""
    problem, call, chip, costs = case
    spec, (m, n, k) = problem.spec, config.tile
    rows, columns, parts = problem.size(spec.down), problem.size(spec.across), spec.dtype.parts
    elements, inner = {"a": m * k, "b": k * n, "d": m * n}, spec["d"].batch_axes[-1:]
    vectors: float = rows * ceil(columns / blocking_for(spec, chip).lanes)
    if config.in_strips:
        gathered = rows * columns / 2
    elif config.lanes > 1:
        vectors = rows * columns / config.lanes
        gathered = 2 * sum(size for name, size in elements.items() if name not in config.adjacent)
    else:
        dense = [x for x in elements if parts == 1 and spec[x].unit_axis in ("k", spec.across)]
        dense = [x for x in dense if problem.strides(x).get(inner) != spec[x].dtype.size]
        gathered = sum(size for name, size in elements.items() if name not in dense) / 2
    factor, rereading = across_factor(spec), 0.0
    if spec.is_joined:
        # Its sums stay in registers, so each block of them reads, or packs, every member anew.
        blocks = vectors * spec.real_products / (chip.register_rows * chip.register_vectors)
        rereading = elements[factor.name] * factor.dtype.size * (blocks - 1) / costs.streamed_bytes
        is_packed = factor.unit_axis != spec.across or factor.dtype.parts > 1
        gathered += elements[factor.name] * blocks * is_packed
    each = spec.real_products * vectors * (k / costs.vector_fmas + 1) + parts * gathered
    each += max(rereading, 0)
    if config.lanes == 1 and not config.in_strips:
        each += _needless_lines(problem) * costs.prefetched_line
        each = max(each, k * _FMA_LATENCY - _OVERLAPPED_CYCLES)
    return max(problem.products, problem.count) * each / known(useful_threads(call, spec, chip))


def _needless_lines(problem: Problem) -> float:
    """Those that the kernel prefetches where both factors repeat, and so are in the cache. If
    either comes from memory, prefetching gains more than it costs."""
    factors = problem.spec["a"], problem.spec["b"]
    sizes = [x.dtype.size * prod(map(problem.size, x.axes[-2:])) for x in factors]
    is_prefetched = max(sizes) >= SHARES_A_PAGE and not problem.spec.is_joined
    is_needless = is_prefetched and all(_repeats(problem, x) for x in factors)
    return is_needless * sum(sizes) / CACHE_LINE


def _repeats(problem: Problem, factor: Operand) -> bool:
    strides, counts = problem.strides(factor.name), problem.shape("d")
    return any(strides[x] == 0 and counts.get(x, 0) > 1 for x in factor.batch_axes)
