"""How many blocks a staged kernel runs, and how many of them share a multiprocessor."""

from math import ceil, prod

from gemmgen.model import fields
from gemmgen.model.config import StagedConfig
from gemmgen.model.problem import Problem
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu import estimates, repack_sizes

FINISHING_THREADS = 128
_REGISTERS_BESIDE_SUMS = 64
_LEAST_STEPS_IN_A_SLICE = 8
_MOST_SLICED_RESIDENTS = 6
# Every block scans ragged offsets from the first. With more groups, blocks stay for many tiles.
_GROUPS_THAT_A_BLOCK_MAY_SCAN = 256
_WAVES_IN_A_LONG_LAUNCH = 100


def grid(
    problem: Problem, config: StagedConfig, chip: GpuChip, multiprocessors: int, limit: int | None
) -> dict[str, int]:
    tile, split = config.tile, problem.spec.split
    m, n = (ceil(size / tile.size(axis)) for size, axis in zip(problem.largest, "mn", strict=True))
    if problem.spec.mode == "grouped":
        return _teams(problem, config, chip, multiprocessors, m * n)
    tiles, most = problem.count * m * n, _largest_grid(config, chip)
    if not problem.knows_its_tiles:
        # Each group may end in a part of a tile.
        tiles = m * n + problem.count * (n if split == "m" else m)
    if split and problem.count > _GROUPS_THAT_A_BLOCK_MAY_SCAN and not config.sliced:
        most = multiprocessors * residents(problem, config, chip)
    each = slices(problem, config, chip, multiprocessors, limit)
    return {
        fields.WORKERS: min(tiles * each, most),
        fields.SLICES: each,
        fields.FINISHING_BLOCKS: tiles * tile.m * tile.n // FINISHING_THREADS,
    }


def slices(
    problem: Problem, config: StagedConfig, chip: GpuChip, multiprocessors: int, limit: int | None
) -> int:
    """As many as fill the chip, and as the workspace holds the sums of."""
    tile = config.tile
    if not config.sliced or not problem.knows_its_tiles:
        return 1
    tiles = max(1, problem.count * ceil(problem.m / tile.m) * ceil(problem.n / tile.n))
    blocks = multiprocessors * min(residents(problem, config, chip), _MOST_SLICED_RESIDENTS)
    if limit is not None:
        room = limit - repack_sizes.copies(problem, config.repacked).size
        blocks = min(blocks, room // _sums_bytes(problem, config))
    return max(1, min(blocks // tiles, problem.k // (tile.k * _LEAST_STEPS_IN_A_SLICE)))


def blocks_in_registers(chip: GpuChip, sums_bytes: int, threads: int) -> int:
    return max(1, chip.register_bytes // (sums_bytes + 4 * _REGISTERS_BESIDE_SUMS * threads))


def residents(problem: Problem, config: StagedConfig, chip: GpuChip) -> int:
    spec, tile, threads = problem.spec, config.tile, prod(config.warps) * chip.warp_size
    padded_stage = (tile.m + tile.n * spec.width("n")) * (tile.k + 2) * spec["a"].dtype.size
    in_shared = max(1, chip.shared_bytes // (config.stages * padded_stage))
    return min(blocks_in_registers(chip, _sums_bytes(problem, config), threads), in_shared)


def _largest_grid(config: StagedConfig, chip: GpuChip) -> int:
    return chip.largest_grid(prod(config.warps) * chip.warp_size)


def _sums_bytes(problem: Problem, config: StagedConfig) -> int:
    dtype, columns = problem.spec["a"].dtype, config.tile.n * problem.spec.width("n")
    return config.tile.m * columns * dtype.parts * dtype.sums.size


def _teams(
    problem: Problem, config: StagedConfig, chip: GpuChip, multiprocessors: int, most_each: int
) -> dict[str, int]:
    """A team of blocks for each warp's worth of problems. Its size affects only the speed."""
    problems, teams = min(problem.count, chip.warp_size), ceil(problem.count / chip.warp_size)
    likely = problems * prod(estimates.tiles(problem, x, config.tile.size(x)) for x in "mn")
    # A block for each tile ends the launch evenly. In a long launch that matters less than sharing
    # each search of the table among tiles.
    likely *= 0.5 if teams * likely > _WAVES_IN_A_LONG_LAUNCH * multiprocessors else 1.25
    # One outsized problem must be able to fill the chip.
    size = max(ceil(likely), min(most_each, 2 * multiprocessors), problems)
    size = max(1, min(size, problems * most_each, _largest_grid(config, chip) // max(teams, 1)))
    return {fields.WORKERS: teams * size, fields.TEAM_SIZE: size}
