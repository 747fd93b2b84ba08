"""The dots family's configurations, and an estimate of their cycles."""

from collections.abc import Iterator
from math import ceil

import msgspec

from gemmgen.model.config import DotsConfig, Tile
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.terms import known
from gemmgen.targets.gpu.dots import geometry
from gemmgen.targets.gpu.dots.geometry import THREADS
from gemmgen.targets.gpu.geometry import LINE, SECTOR, power_of_two, sums_bytes
from gemmgen.targets.heuristics.estimates import GpuCase, memory_cycles, needs_wide_sums, slowest
from gemmgen.targets.parts.geometry import has_uneven_sizes, tile_count

_MOST_RESULTS, _MOST_VECTORS, _LEAST_TERMS = 256, 2, 16
_LONGEST_SIDES = (8, 4)
_MOST_SUMS_BYTES = 256
_MOST_MULTIPLY_ADDS = 512  # In a round, which is compiled twice.
_WORDS_IN_FLIGHT = 32  # In a thread. With a thousand threads, that hides memory's latency.
_WORDS_BESIDE_A_VECTOR = 128  # Unless k is sliced, such a product may have few threads.
_SCHEDULERS = 4
_INSTRUCTIONS_FOR_A_LOAD = 3


def candidates(case: GpuCase) -> Iterator[DotsConfig]:
    problem, call, chip, _ = case
    spec = problem.spec
    is_plain = not (has_uneven_sizes(spec) or spec.has_picked_rows or spec.has_indices)
    if not is_plain or problem.is_empty or not _suits(problem):
        return
    configs = (_config(problem, x, sliced) for x in _LONGEST_SIDES for sliced in (False, True))
    for config in dict.fromkeys(configs):
        if all(geometry.conditions(call, spec, config, chip)):
            yield config


def _suits(problem: Problem) -> bool:
    """Whether there are few results, or a vector or two meet a matrix. Tensor cores stream such a
    matrix faster, if it has narrow elements in aligned rows."""
    m, n, k = map(problem.size, "mnk")
    is_aligned = problem.alignment("a" if m > n else "b").start >= WIDEST_ACCESS
    is_thin = min(m, n) <= _MOST_VECTORS and (problem.spec.dtype.size >= 4 or not is_aligned)
    return (m * n <= _MOST_RESULTS or is_thin) and k >= max(_LEAST_TERMS, 2 * min(m, n))


def _config(problem: Problem, longest: int, sliced: bool) -> DotsConfig:
    spec, dtype, wide = problem.spec, problem.spec.dtype, needs_wide_sums(problem)
    sides = {x: min(1 << (problem.size(x) - 1).bit_length(), longest) for x in "mn"}
    products = spec.real_products
    # A wide sum takes two registers, and its round's a third.
    while (
        sides["m"] * sides["n"] * products * (12 if wide else dtype.sums.real.size)
        > _MOST_SUMS_BYTES
    ):
        sides[max(sides, key=sides.__getitem__)] //= 2
    most_terms = _MOST_MULTIPLY_ADDS // (sides["m"] * sides["n"] * products)
    each = {x: max(1, problem.alignment(x).start // spec[x].dtype.size) for x in "ab"}
    # Beside a factor that does not run along k, runs of terms would scatter its loads.
    run = min(most_terms, *(each[x] if spec[x].unit_axis == "k" else 1 for x in "ab"))
    a, b = (
        spec[name].dtype.size
        * {"k": run, axis: min(each[name], sides[axis]), "": 1}[spec[name].unit_axis]
        for name, axis in zip("ab", "mn", strict=True)
    )
    config = DotsConfig(Tile(k=run, **sides), (a, b), sliced=sliced, wide=wide)
    fewer, more = sorted(map(problem.size, "mn"))
    # With elements of other sizes, deeper rounds were as often slower as faster.
    is_deep = not sliced and fewer <= _MOST_VECTORS < more and dtype.size in (4, 8)
    words = _WORDS_BESIDE_A_VECTOR if is_deep else _WORDS_IN_FLIGHT
    runs = min(words // geometry.loaded_words(spec, config), most_terms // run)
    depth = run << max(runs, 1).bit_length() - 1
    return msgspec.structs.replace(config, tile=config.tile._replace(k=depth))


def cycles(case: GpuCase, config: DotsConfig) -> float:
    """The time of whichever is the limit: instructions, L1, a block's latency, L2 or memory."""
    problem, call, chip, _ = case
    spec, tile, costs, dtype = problem.spec, config.tile, case.costs.dots, problem.spec.dtype
    sharers = known(power_of_two(geometry.sharers(call, spec, config), geometry.THREADS))
    slices = max(1, known(geometry.slices(call, spec, config)))
    waves = ceil(known(geometry.groups(call, config, sharers)) * slices / call[PROCESSORS])
    rounds, warps = ceil(problem.k / (sharers * slices * tile.k)), THREADS // chip.warp_size
    loads, sums = geometry.loads(spec, config), sums_bytes(spec, config) // 4

    multiply_adds = tile.m * tile.n * tile.k * spec.real_products
    rate = chip.multiply_adds["float64" if dtype.real == DType.FLOAT64 else "float32"]
    rate //= 2 if dtype.real in (DType.FLOAT64, DType.INT8) else 1
    elements = (tile.m + tile.n * spec.width("n")) * tile.k
    others = sum(loads.values()) * _INSTRUCTIONS_FOR_A_LOAD + elements * max(0, 4 // dtype.size - 1)
    issued = (multiply_adds * THREADS / rate + others * warps / _SCHEDULERS) * costs.work
    lines = sum(x * _lines(case, config, name, sharers) for name, x in loads.items())
    work = rounds * max(issued, warps * lines * costs.loaded_line)
    work += warps * (costs.warp_start + 2 * sums)

    alone = (rounds + 1) * costs.round_latency + work
    latency = max(1, waves / geometry.residents(spec, config, chip)) * alone
    loaded = known(tile_count(call, tile)) * elements / tile.k * problem.k * dtype.size
    l2 = loaded / call[PROCESSORS] / costs.l2_bytes
    total = slowest(waves * work, latency, l2, memory_cycles(case), norm=costs.norm)
    return costs.start + total + costs.finishing * config.sliced


def _lines(case: GpuCase, config: DotsConfig, name: str, sharers: int) -> float:
    """The lines of L1 that a warp's load of a factor touches, if its rows adjoin."""
    problem, lanes = case.problem, case.chip.warp_size
    factor, axis = problem.spec[name], "m" if name == "a" else "n"
    width, is_apart = (
        config.widths["ab".index(name)],
        geometry.takes_tiles_first(case.call, problem.spec),
    )
    along_k = max(1, lanes * sharers // THREADS) if is_apart else min(sharers, lanes)
    if factor.unit_axis == "k":
        return lanes / along_k * max(1, along_k * width / LINE)
    if is_apart:
        return max(along_k, lanes * config.tile.size(axis) * factor.dtype.size / LINE)
    pitch = problem.size(axis) * factor.dtype.size if factor.unit_axis else SECTOR
    return min(lanes, lanes / along_k * max(1, along_k * pitch / LINE))
