"""The CPU's configurations, and an estimate of their cycles."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import ceil, gcd, prod

from gemmgen.model import facts
from gemmgen.model.config import CpuConfig, Tile, TinyCpuConfig
from gemmgen.model.problem import Problem
from gemmgen.model.terms import known
from gemmgen.targets import wide_sums
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu import grid
from gemmgen.targets.cpu.blocking import STACK_BUDGET, Blocking
from gemmgen.targets.heuristics.ranking import Candidate, average_tiles, repays_an_exact_shape

# Rows down, columns across, and one part's bytes along k. The widest packed factor, 256 KiB, stays
# in L2. The first tile's buffers fit on the stack, so it needs no workspace.
_TILES = ((48, 64, 512), (132, 128, 1024), (264, 256, 1024), (528, 256, 1024))
_RUNS_IN_A_ROW_TILE, _BYTES_IN_A_RUN = 64, 4096
_LARGEST_TINY_SIDE = 64
_ROWS_IN_A_STRIP = 480


def candidates(problem: Problem, call: Mapping[str, int], chip: CpuChip) -> Iterator[Candidate]:
    threads = known(grid.useful_threads(call, problem.spec, chip))
    yield from _tiny(problem, chip, threads)
    yield from _one_row(problem, call, chip)
    spec, parts = problem.spec, problem.spec["a"].dtype.parts
    wide = wide_sums.are_needed(problem)
    # A complex tile has two packed parts of each factor, and a gated one two halves of B.
    factors = parts * spec.width(spec.down), parts * spec.width(spec.across)
    for number, (down, across, depth_bytes) in enumerate(_TILES):
        down, across = down // factors[0], across // factors[1]
        blocking = grid.blocking_for(spec, chip, depth_bytes * parts // spec["a"].dtype.sums.size)
        blocking = replace(blocking, wide=wide)
        # Halves that are narrower than a register tile are each padded to one.
        while not number and blocking.scratch_bytes(down, across, factors) > STACK_BUDGET:
            blocking = replace(blocking, depth=blocking.depth // 2)
        scratch = blocking.scratch_bytes(down, across, factors)
        is_allowed = scratch * threads <= call[facts.LIMIT]
        tile = Tile(k=blocking.depth, **{spec.down: down, spec.across: across})
        tiles = {x: average_tiles(problem, x, tile.size(x)) for x in (spec.down, spec.across)}
        rows, columns = (problem.size(axis) / count for axis, count in tiles.items())
        cycles = prod(factors) * _tile_cycles(blocking, rows, columns, problem.k)
        if is_allowed or scratch <= STACK_BUDGET:
            # Threads claim tiles as they go, so the last one ends about half a tile late.
            rounds = max(1, problem.count * prod(tiles.values()) / threads + 0.5 * (threads > 1))
            yield Candidate(CpuConfig(tile, wide=wide), rounds * cycles)
        if is_allowed and (slices := known(grid.slices(call, spec, tile, chip))) > 1:
            yield Candidate(
                CpuConfig(tile, sliced=True, wide=wide),
                cycles / slices + grid.CYCLES_TO_WAKE_A_THREAD,
            )


def _one_row(problem: Problem, call: Mapping[str, int], chip: CpuChip) -> Iterator[Candidate]:
    spec = problem.spec
    factor = spec["a" if spec.across == "m" else "b"]
    is_dense = factor.unit_axis and (factor.gate, factor.unit_axis) != ("interleaved", "n")
    if not is_dense or problem.size(spec.down) > chip.register_rows:
        return
    # Long runs along the unit stride, and few enough of them to stay in L2 for another product.
    sizes = dict.fromkeys((spec.across, "k"), _RUNS_IN_A_ROW_TILE)
    sizes[factor.unit_axis] = _BYTES_IN_A_RUN // factor.dtype.sums.size
    tile = Tile(**{spec.down: 1}, **sizes)
    threads = min(known(grid.useful_threads(call, spec, chip, tile)), known(grid.tiles(call, tile)))
    config = CpuConfig(tile, wide=wide_sums.are_needed(problem))
    yield Candidate(config, known(grid.one_row_cycles(call, spec, chip)) / max(threads, 1))


def _tiny(problem: Problem, chip: CpuChip, threads: int) -> Iterator[Candidate]:
    spec, tile = problem.spec, Tile(problem.m, problem.n, problem.k)
    rows, columns = tile.size(spec.down), tile.size(spec.across)
    if (
        spec.mode not in ("strided", "array")
        or 0 in tile
        or max(columns, tile.k) > _LARGEST_TINY_SIDE
    ):
        return
    blocking, parts = grid.blocking_for(spec, chip, tile.k), spec["a"].dtype.parts

    def candidate(config: TinyCpuConfig, vectors: float, gathered: float) -> Candidate:
        cycles = (
            parts**2 * spec.width("n") * vectors * (tile.k / grid.VECTOR_FMAS_PER_CYCLE + 1)
            + parts * gathered
        )
        is_eager = repays_an_exact_shape(problem, spec.down * config.in_strips)
        return Candidate(config, problem.count * cycles / threads, is_eager)

    if rows > _LARGEST_TINY_SIDE:
        strip = TinyCpuConfig(tile._replace(**{spec.down: _ROWS_IN_A_STRIP}), in_strips=True)
        yield candidate(strip, rows * ceil(columns / blocking.lanes), rows * columns / 2)
        return
    elements = {"a": tile.m * tile.k, "b": tile.k * tile.n, "d": tile.m * tile.n}
    inner = spec["d"].batch_axes[-1:]
    adjacent = tuple(
        x.name
        for x in spec.operands
        if x.dtype.parts == 1 and problem.strides(x.name).get(inner) == x.dtype.size
    )
    dense = [
        x
        for x in elements
        if parts == 1 and x not in adjacent and spec[x].unit_axis in ("k", spec.across)
    ]
    apart = sum(size for name, size in elements.items() if name not in dense) / 2
    yield candidate(TinyCpuConfig(tile), rows * ceil(columns / blocking.lanes), apart)
    # A vector of problems stays inside one inner batch.
    lanes = blocking.lanes if inner in ("", "p") else gcd(blocking.lanes, problem.shape("d")[inner])
    if adjacent and lanes > 1:
        apart = sum(size for name, size in elements.items() if name not in adjacent)
        yield candidate(TinyCpuConfig(tile, lanes, adjacent), rows * columns / lanes, apart * 2)


def _tile_cycles(blocking: Blocking, down: float, across: float, k: int) -> float:
    vectors = max(down, blocking.rows) * ceil(across / blocking.lanes)
    arithmetic = vectors * (k / grid.VECTOR_FMAS_PER_CYCLE + 2 * ceil(k / blocking.depth) + 1)
    packing = (down + across) * k * blocking.dtype.size / grid.PACKED_BYTES_PER_CYCLE
    return arithmetic + packing + grid.CYCLES_TO_START_A_TILE
