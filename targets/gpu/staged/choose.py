"""The staged family's configurations, their grids, and an estimate of their cycles."""

from collections.abc import Iterator
from math import ceil, prod
from typing import NamedTuple

from gemmgen.model import fields
from gemmgen.model.config import StagedConfig, Tile
from gemmgen.model.dtypes import HALVES, DType
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.gpu import estimates, repack_sizes
from gemmgen.targets.ranking import Candidate

FINISHING_THREADS = 128
PREFETCHED_DEPTH = 64
_LARGEST_GRID = 2**31 - 1
_REGISTER_BYTES = 4 * 65536
_REGISTERS_BESIDE_SUMS = 64
_LEAST_STEPS_IN_A_SLICE = 8
# Every block scans ragged offsets from the first. With more groups, blocks stay for many tiles.
_GROUPS_THAT_A_BLOCK_MAY_SCAN = 256
_BLOCKS_IN_A_LONG_LAUNCH = 100


class _Shape(NamedTuple):
    """A tile as the kernel sees it. `efficiency` is its share of the atom's peak rate."""

    down: int
    across: int
    depth: int
    warps: tuple[int, int]
    stages: int
    efficiency: float


_SHAPES = {
    DType.FLOAT16: (
        _Shape(128, 128, 32, (2, 2), 4, 0.9),
        _Shape(128, 128, 64, (2, 4), 3, 0.8),
        _Shape(64, 64, 64, (2, 2), 3, 0.5),
        _Shape(64, 64, 32, (2, 2), 3, 0.5),
        _Shape(32, 32, 32, (1, 1), 2, 0.3),
    ),
    DType.FLOAT32: (
        _Shape(128, 128, 16, (4, 2), 3, 0.8),
        _Shape(64, 128, 16, (2, 2), 3, 0.75),
        _Shape(64, 64, 16, (2, 2), 2, 0.65),
        _Shape(32, 32, 32, (2, 1), 3, 0.4),
        _Shape(32, 32, 16, (1, 1), 2, 0.6),
    ),
    DType.FLOAT64: (
        _Shape(64, 64, 16, (2, 2), 2, 0.8),
        _Shape(32, 64, 16, (1, 2), 2, 0.6),
        _Shape(32, 32, 16, (2, 1), 3, 0.5),
        _Shape(32, 32, 8, (1, 1), 2, 0.7),
    ),
    DType.COMPLEX64: (
        _Shape(64, 64, 16, (2, 2), 3, 0.8),
        _Shape(32, 32, 16, (2, 2), 3, 0.6),
        _Shape(16, 16, 16, (1, 1), 2, 0.5),
    ),
    DType.COMPLEX128: (
        _Shape(64, 32, 8, (2, 2), 3, 0.9),
        _Shape(32, 32, 16, (2, 2), 2, 0.8),
        _Shape(16, 16, 16, (1, 2), 3, 0.5),
    ),
}

_BYTES_FROM_L2 = 32
_CYCLES_FOR_A_WARPS_COPY = 3
_CYCLES_FOR_A_WARP_TO_START = 100
_SUMS_THROUGH_EPILOGUE = 8
_LATENCY_OF_A_TILE = 4000
_LATENCY_OF_A_STEP = 400


def blocks_in_registers(sums_bytes: int, threads: int) -> int:
    return max(1, _REGISTER_BYTES // (sums_bytes + 4 * _REGISTERS_BESIDE_SUMS * threads))


def candidates(
    problem: Problem, chip: CudaChip, multiprocessors: int, limit: int | None
) -> Iterator[Candidate]:
    spec, dtype = problem.spec, problem.spec["a"].dtype
    for repacked in dict.fromkeys(["", repack_sizes.repackable(problem, limit)]):
        a, b = (
            WIDEST_ACCESS if name in repacked else max(problem.alignment(name).start, dtype.size)
            for name in "ab"
        )
        for shape in _SHAPES[DType.FLOAT16 if dtype in HALVES else dtype]:
            tile = Tile(k=shape.depth, **{spec.down: shape.down, spec.across: shape.across})
            prefetches = spec.mode == "grouped" and 2 * tile.k < problem.k <= PREFETCHED_DEPTH
            for sliced in (False, True):
                config = StagedConfig(
                    tile, shape.warps, shape.stages, (a, b), repacked, sliced, prefetches
                )
                slices = _slices(problem, config, chip, multiprocessors, limit)
                if slices > 1 or not sliced:
                    yield Candidate(
                        config, _cycles(problem, config, shape, chip, multiprocessors, slices)
                    )


def grid(
    problem: Problem, config: StagedConfig, chip: CudaChip, multiprocessors: int, limit: int | None
) -> dict[str, int]:
    tile, split = config.tile, problem.spec.split
    m, n = (ceil(size / tile.size(axis)) for size, axis in zip(problem.largest, "mn", strict=True))
    if problem.spec.mode == "grouped":
        problems, teams = min(problem.count, chip.warp_size), ceil(problem.count / chip.warp_size)
        likely = problems * prod(estimates.tiles(problem, x, tile.size(x)) for x in "mn")
        # A block for each tile ends the launch evenly. In a long launch that matters less than
        # sharing each search of the table among tiles.
        likely *= 0.5 if teams * likely > _BLOCKS_IN_A_LONG_LAUNCH * multiprocessors else 1.25
        # One outsized problem must be able to fill the chip.
        size = max(ceil(likely), min(m * n, 2 * multiprocessors), problems)
        size = max(1, min(size, problems * m * n, _LARGEST_GRID // max(teams, 1)))
        return {fields.WORKERS: teams * size, fields.TEAM_SIZE: size}
    # Each ragged group may end in a part of a tile.
    tiles = (
        m * n + problem.count * {"m": n, "n": m}[split]
        if split in ("m", "n")
        else problem.count * m * n
    )
    slices, most = _slices(problem, config, chip, multiprocessors, limit), _LARGEST_GRID
    if split and problem.count > _GROUPS_THAT_A_BLOCK_MAY_SCAN and not config.sliced:
        most = multiprocessors * _residents(problem, config, chip)
    return {
        fields.WORKERS: min(tiles * slices, most),
        fields.SLICES: slices,
        fields.FINISHING_BLOCKS: tiles * tile.m * tile.n // FINISHING_THREADS,
    }


def _sums_bytes(problem: Problem, tile: Tile) -> int:
    dtype = problem.spec["a"].dtype
    return tile.m * tile.n * dtype.parts * dtype.sums.size


def _residents(problem: Problem, config: StagedConfig, chip: CudaChip) -> int:
    tile, threads = config.tile, prod(config.warps) * chip.warp_size
    stage = (tile.m + tile.n) * (tile.k + 2) * problem.spec["a"].dtype.size
    in_shared = max(1, chip.shared_bytes // (config.stages * stage))
    return min(blocks_in_registers(_sums_bytes(problem, tile), threads), in_shared)


def _slices(
    problem: Problem, config: StagedConfig, chip: CudaChip, multiprocessors: int, limit: int | None
) -> int:
    """As many as fill the chip. The workspace needs the host to know the number of tiles."""
    tile = config.tile
    if not config.sliced or not problem.knows_its_tiles:
        return 1
    tiles = max(1, problem.count * ceil(problem.m / tile.m) * ceil(problem.n / tile.n))
    blocks = multiprocessors * min(_residents(problem, config, chip), 6)
    if limit is not None:
        room = limit - repack_sizes.copies(problem, config.repacked).size
        blocks = min(blocks, room // _sums_bytes(problem, tile))
    return max(1, min(blocks // tiles, problem.k // (tile.k * _LEAST_STEPS_IN_A_SLICE)))


def _cycles(
    problem: Problem,
    config: StagedConfig,
    shape: _Shape,
    chip: CudaChip,
    multiprocessors: int,
    slices: int,
) -> float:
    spec, dtype, warps = problem.spec, problem.spec["a"].dtype, prod(shape.warps)
    axes = ((spec.down, shape.down, shape.warps[0]), (spec.across, shape.across, shape.warps[1]))
    tiles = [estimates.tiles(problem, axis, size) for axis, size, _ in axes]
    # A warp whose share lies past the output multiplies nothing.
    busy = [
        estimates.tiles(problem, axis, size // count) * size / count for axis, size, count in axes
    ]
    area = prod(busy) / prod(tiles)
    arithmetic = (
        area * shape.depth * dtype.parts**2 / estimates.multiply_adds(spec, chip) / shape.efficiency
    )
    loaded = sum(problem.size(axis) / count for (axis, *_), count in zip(axes, tiles, strict=True))
    copies = sum(
        config.tile.size(axis) * shape.depth * dtype.size / max(alignment, 4) / chip.warp_size
        for axis, alignment in zip("mn", config.alignments, strict=True)
    )
    step = estimates.overlapped(
        arithmetic,
        max(loaded * shape.depth * dtype.size / _BYTES_FROM_L2, copies * _CYCLES_FOR_A_WARPS_COPY),
    )
    steps = estimates.tiles(problem, "k", shape.depth) / slices
    work = (
        steps * step
        + area * dtype.parts / _SUMS_THROUGH_EPILOGUE
        + warps * _CYCLES_FOR_A_WARP_TO_START
    )
    waves = ceil(problem.count * prod(tiles) * slices / multiprocessors)
    alone = _LATENCY_OF_A_TILE + max(work * max(1, 4 / warps), steps * _LATENCY_OF_A_STEP)
    cycles = max(waves * work, ceil(waves / _residents(problem, config, chip)) * alone)
    cycles = estimates.overlapped(cycles, estimates.memory_cycles(problem, chip, multiprocessors))
    if config.sliced:
        cycles += estimates.CYCLES_TO_LAUNCH + slices * _LATENCY_OF_A_STEP / 4
    return cycles + estimates.repacking_cycles(problem, config.repacked, chip, multiprocessors)
