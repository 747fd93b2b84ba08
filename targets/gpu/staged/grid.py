"""How many blocks a staged kernel runs, and how many of them share a multiprocessor."""

from math import prod

from gemmgen.model import facts, fields
from gemmgen.model.config import StagedConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, is_at_most, least, most, select
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu import slice_sizes

_REGISTERS_BESIDE_SUMS = 64
_REGISTERS_TO_PIPELINE = 32
_MOST_SLICED_RESIDENTS = 6
# Every block scans ragged offsets from the first. With more groups, blocks stay for many tiles.
_GROUPS_THAT_A_BLOCK_MAY_SCAN = 256
_WAVES_IN_A_LONG_LAUNCH = 100


def grid(call: Facts, spec: Spec, config: StagedConfig, chip: GpuChip) -> dict[str, Size]:
    tile, count = config.tile, call[fields.COUNT]
    m, n = (divided_up(call[facts.largest(axis)], tile.size(axis)) for axis in "mn")
    if spec.mode == "grouped":
        return _teams(call, config, chip, m, n)
    tiles = count * m * n
    if not spec.has_uniform_tiles:
        # Each group may end in a part of a tile.
        tiles = m * n + count * (n if spec.split == "m" else m)
    if config.sliced:
        return slice_sizes.grid(call, tile, slices(call, spec, config, chip))
    blocks = least(tiles, _largest_grid(config, chip))
    if spec.split:
        lasting = least(blocks, call[facts.PROCESSORS] * residents(spec, config, chip))
        blocks = select(is_at_most(count, _GROUPS_THAT_A_BLOCK_MAY_SCAN), blocks, lasting)
    return {fields.WORKERS: blocks}


def conditions(call: Facts, spec: Spec, config: StagedConfig, chip: GpuChip) -> list[Size]:
    return [is_at_most(2, slices(call, spec, config, chip))] if config.sliced else []


def slices(call: Facts, spec: Spec, config: StagedConfig, chip: GpuChip) -> Size:
    room = min(residents(spec, config, chip), _MOST_SLICED_RESIDENTS)
    return slice_sizes.slices(call, spec, config, room)


def blocks_in_registers(chip: GpuChip, config: StagedConfig, sums_bytes: int) -> int:
    registers = _REGISTERS_BESIDE_SUMS + _REGISTERS_TO_PIPELINE * config.pipelined
    beside_sums = 4 * registers * prod(config.warps) * chip.warp_size
    return max(1, chip.register_bytes // (sums_bytes + beside_sums))


def residents(spec: Spec, config: StagedConfig, chip: GpuChip) -> int:
    tile, dtype = config.tile, spec["a"].dtype
    padded_stage = (tile.m + tile.n * spec.width("n")) * (tile.k + 2) * dtype.size
    in_shared = max(1, chip.shared_bytes // (config.stages * padded_stage))
    return min(blocks_in_registers(chip, config, slice_sizes.sums_bytes(spec, config)), in_shared)


def _largest_grid(config: StagedConfig, chip: GpuChip) -> int:
    return chip.largest_grid(prod(config.warps) * chip.warp_size)


def _teams(
    call: Facts, config: StagedConfig, chip: GpuChip, most_m: Size, most_n: Size
) -> dict[str, Size]:
    """A team of blocks for each warp's worth of problems. Its size affects only the speed."""
    count, processors, (m, n, _) = call[fields.COUNT], call[facts.PROCESSORS], config.tile
    problems, teams = least(count, chip.warp_size), divided_up(count, chip.warp_size)
    # An average problem's last tile is half empty.
    rows = most(m, least(call["m"] + m // 2, most_m * m))
    columns = most(n, least(call["n"] + n // 2, most_n * n))
    likely = divided_up(problems * rows * columns, m * n)
    # A block for each tile ends the launch evenly. In a long launch that matters less than sharing
    # each search of the table among tiles.
    is_short = is_at_most(teams * likely, _WAVES_IN_A_LONG_LAUNCH * processors)
    likely = divided_up(likely * select(is_short, 5, 2), 4)
    # One outsized problem must be able to fill the chip.
    size = most(likely, least(most_m * most_n, 2 * processors), problems)
    size = least(size, problems * most_m * most_n, _largest_grid(config, chip) // most(teams, 1))
    return {fields.TEAM_SIZE: most(size, 1), fields.WORKERS: teams * call[fields.TEAM_SIZE]}
