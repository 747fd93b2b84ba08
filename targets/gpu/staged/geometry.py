"""The staged family's tiles, their occupancy, and its grid."""

from math import prod
from typing import NamedTuple

from gemmgen.model import facts, fields
from gemmgen.model.config import StagedConfig, Tile
from gemmgen.model.dtypes import HALVES, OCP_FP8, DType
from gemmgen.model.facts import Facts
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.quantization import OUTPUT_BLOCKS, WHOLE, scales_of
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, is_at_most, least, most, select
from gemmgen.targets.chip import CudaChip, GpuChip, RocmChip
from gemmgen.targets.gpu.geometry import (
    SLAB_PADDING,
    THIN_ROWS,
    can_copy,
    can_slice,
    slicing_grid,
    sums_bytes,
)
from gemmgen.targets.parts.geometry import has_pieces, tile_count

PREFETCHED_DEPTH = 64
_SMALL_SHARE, _FEWEST_ROWS = 32, 16
_WIDEST_BLOCK = max(columns for _, columns in OUTPUT_BLOCKS)
_DEPTH_OF_A_BYTE_MMA = 32
_REGISTERS_BESIDE_SUMS, _REGISTERS_TO_PIPELINE, _REGISTERS_TO_SCALE = 64, 32, 64
_MOST_SLICED_RESIDENTS = 6
# Every block scans ragged offsets from the first. With more groups, blocks stay for many tiles.
_GROUPS_THAT_A_BLOCK_MAY_SCAN = 256
# Too few large tiles run at once to hide a scan of several looks. A few waves still end evenly.
_LARGE_TILE, _WAVES_OF_LARGE_TILES = 128 * 128, 4
_WAVES_IN_A_LONG_LAUNCH, _SPARE_WAVES = 100, 4
_OUTSIZED = 8  # A problem with so many times the tiles of an average one.


class Tiling(NamedTuple):
    """A tile as the kernel sees it: across runs along the output's unit stride."""

    down: int
    across: int
    depth: int
    warps: tuple[int, int]
    stages: int = 2
    pipelined: bool = False

    def tile(self, spec: Spec) -> Tile:
        """The tile by m, n and k. A gate doubles the sums, the panels along n and the slabs across.
        So those sides are halved, or else the other, unless a warp's share of them is small, or is
        a block of the output."""
        sizes = {spec.down: self.down, spec.across: self.across}
        if spec["b"].gate and self.across // self.warps[1] < _WIDEST_BLOCK:
            warps = dict(zip(sizes, self.warps, strict=True))
            large = [axis for axis in sizes if sizes[axis] // warps[axis] > _SMALL_SHARE]
            for axis in [x for x in large if x in ("n", spec.across)] or large:
                sizes[axis] //= 2
        for axis in (x for x in sizes if spec.parts(x) < spec.dtype.parts):
            # A real factor beside a complex one leaves room for twice its rows.
            sizes[axis] *= 2 if min(self.down, self.across) >= _SMALL_SHARE else 1
        return Tile(k=self.depth, **sizes)

    def ring_bytes(self, element_bytes: int) -> int:
        return self.stages * (self.down + self.across) * self.depth * element_bytes


_NVIDIA = {
    DType.INT8: (
        Tiling(128, 128, 64, (2, 2), 4),
        Tiling(64, 64, 128, (2, 2), 3),
        Tiling(64, 64, 64, (2, 2), 3),
        Tiling(32, 32, 64, (1, 1), 2),
    ),
    DType.FLOAT16: (
        Tiling(128, 128, 32, (2, 2), 4),
        Tiling(64, 64, 64, (2, 2), 3),
        Tiling(64, 64, 32, (2, 2), 3),
        Tiling(32, 32, 32, (1, 1), 2),
        Tiling(16, 128, 64, (1, 4), 3),
        Tiling(128, 16, 64, (4, 1), 3),
    ),
    # A loop of over 1024 FMA instructions runs slower, so the larger shares take shorter steps.
    DType.FLOAT32: (
        Tiling(128, 256, 8, (2, 4), 4, True),
        Tiling(128, 128, 8, (2, 2), 4, True),
        Tiling(64, 128, 16, (2, 2), 3, True),
        Tiling(64, 64, 16, (2, 1), 3, True),
        Tiling(64, 64, 16, (2, 2), 2),
        Tiling(32, 32, 32, (2, 1), 3),
        Tiling(32, 32, 16, (1, 1), 2),
        Tiling(THIN_ROWS, 32, 64, (1, 1), 3),
    ),
    DType.FLOAT64: (
        Tiling(128, 64, 16, (2, 2), 3, True),
        Tiling(64, 64, 16, (2, 2), 3, True),
        Tiling(32, 64, 16, (1, 2), 2),
        Tiling(32, 32, 16, (2, 1), 3),
        Tiling(32, 32, 8, (1, 1), 2),
        Tiling(THIN_ROWS, 32, 32, (1, 1), 3),
    ),
    DType.COMPLEX64: (
        Tiling(64, 64, 8, (2, 2), 4, True),
        Tiling(32, 64, 16, (2, 2), 3, True),
        Tiling(32, 32, 16, (2, 2), 3, True),
        Tiling(16, 16, 16, (1, 1), 2),
        Tiling(THIN_ROWS, 32, 32, (1, 1), 3),
    ),
    DType.COMPLEX128: (
        Tiling(32, 64, 8, (2, 2), 4, True),
        Tiling(32, 32, 8, (2, 2), 4, True),
        Tiling(32, 32, 16, (2, 2), 2),
        Tiling(16, 16, 16, (1, 2), 3),
        Tiling(THIN_ROWS, 32, 16, (1, 1), 3),
    ),
}
_NVIDIA_SCALED = Tiling(128, 128, 64, (4, 2), 4), Tiling(16, 128, 128, (1, 4), 3)
# AMD's, by the lanes in a wave. Two stages, and the row storer's slabs, must fit in 64 KiB.
_WAVES_OF_64 = {
    DType.INT8: [(128, 128, 64, (2, 2)), (64, 64, 64, (2, 2)), (32, 32, 64, (1, 1))],
    DType.FLOAT16: [(128, 128, 32, (2, 2)), (64, 64, 64, (2, 2)), (32, 32, 32, (1, 1))],
    DType.FLOAT32: [(128, 128, 16, (2, 2)), (64, 64, 16, (2, 2)), (32, 32, 16, (1, 1))],
    DType.FLOAT64: [(128, 64, 16, (2, 2)), (64, 64, 16, (2, 2)), (32, 32, 8, (1, 1))],
    DType.COMPLEX64: [(64, 64, 16, (2, 2)), (16, 16, 8, (1, 1))],
    DType.COMPLEX128: [(32, 32, 16, (2, 2)), (16, 16, 8, (1, 1))],
}
_WAVES_OF_32 = {
    DType.INT8: [(128, 64, 32, (2, 2)), (64, 64, 32, (2, 2)), (32, 32, 32, (1, 1))],
    DType.FLOAT16: [(128, 64, 32, (2, 2)), (64, 64, 32, (2, 2)), (32, 32, 16, (1, 1))],
    DType.FLOAT32: [(128, 128, 16, (4, 2)), (64, 64, 16, (2, 2)), (32, 32, 8, (1, 1))],
    DType.FLOAT64: [(64, 32, 8, (2, 2)), (16, 16, 8, (1, 1))],
    DType.COMPLEX64: [(64, 32, 8, (2, 2)), (16, 16, 8, (1, 1))],
    DType.COMPLEX128: [(32, 32, 8, (2, 2)), (16, 16, 4, (1, 1))],
}
# Larger tiles, for aligned rows on tensor cores. They have no registers to spare for any others.
# Their depths are in bytes.
_LARGE_NVIDIA = (
    Tiling(128, 256, 128, (2, 4), 3, True),
    Tiling(128, 128, 128, (2, 2), 3, True),
    Tiling(128, 128, 64, (2, 2), 4, True),
    Tiling(128, 128, 64, (2, 2), 3, True),
)
_LARGE_WAVES_OF_64 = (
    Tiling(256, 256, 128, (2, 4)),
    Tiling(128, 256, 128, (2, 4)),
    Tiling(256, 256, 64, (2, 4)),
    Tiling(128, 256, 64, (2, 4)),
)
_LARGE_WAVES_OF_32 = (Tiling(128, 128, 64, (2, 4)),)


def multiplied(spec: Spec, scaled: bool) -> DType:
    """The type of the factors in shared memory."""
    return spec["a"].dtype if scaled else spec.widened


def tilings(chip: GpuChip, spec: Spec, wide: bool = False, scaled: bool = False) -> list[Tiling]:
    """The tiles for any alignment. There are none that are `scaled` if every step would cross a
    block along k."""
    dtype, is_cuda = multiplied(spec, scaled), isinstance(chip, CudaChip)
    # AMD holds the fp8 that it cannot multiply as bfloat16, which leaves less room for the rest.
    is_held_wider = isinstance(chip, RocmChip) and dtype not in chip.instructions
    size = max(dtype.size, 2 if is_held_wider and (scaled or spec.output_block) else 1)
    amd = _WAVES_OF_64 if chip.warp_size == 64 else _WAVES_OF_32
    like = {1: DType.INT8, 2: DType.FLOAT16}.get(size, dtype)
    every = list(_NVIDIA[like]) if is_cuda else [Tiling(*x) for x in amd[like]]
    if is_cuda and dtype in OCP_FP8 and "fp8" in chip.multiply_adds:
        # Each instruction's sums wait for an addition, for which four warps lack the registers.
        every[0] = _NVIDIA_SCALED[0]
    shortest = min(x.depth for x in every)
    # A wide sum takes two registers, and the sum of a step that is wide or scaled another.
    if wide or (scaled and chip.warp_size == 32):
        every = [x for x in every if x.down // x.warps[0] <= _SMALL_SHARE]
    every += _NVIDIA_SCALED if scaled and is_cuda else ()
    if block := spec.output_block:
        every = [x for x in every if block == _SMALL_SHARE <= x.across // x.warps[1]]
        every += _spanning(chip, spec, wide, shortest)
    if scaled and (side := spec[scales_of(spec.quantized[0])].block_along("k")) != WHOLE:
        least = _DEPTH_OF_A_BYTE_MMA if is_cuda else shortest
        every = [x._replace(depth=min(x.depth, side)) for x in every if side >= least]
    return list(dict.fromkeys(every))


def takes_large_tiles(chip: GpuChip, spec: Spec) -> bool:
    """Whether matrix instructions take the factors as they are read, from swizzled panels."""
    is_tf32 = isinstance(chip, CudaChip) and spec.compute == "tf32"
    return spec.widened in (*HALVES, DType.INT8, *[DType.FLOAT32] * is_tf32)


def large_tilings(chip: GpuChip, spec: Spec) -> list[Tiling]:
    """The further tiles for a Spec whose factors are in aligned rows."""
    dtype, is_cuda = spec.widened, isinstance(chip, CudaChip)
    has_rows = all(spec[x].unit_axis and "k" not in spec[x].picked for x in "ab")
    if spec.is_joined or spec.output_block or not (has_rows and takes_large_tiles(chip, spec)):
        return []
    amd = _LARGE_WAVES_OF_64 if chip.warp_size == 64 else _LARGE_WAVES_OF_32
    every = (x._replace(depth=x.depth // dtype.size) for x in (_LARGE_NVIDIA if is_cuda else amd))
    # Where atoms take turns at rows, a slab has those of two.
    has_turns = not is_cuda and spec["a" if spec.down == "m" else "b"].unit_axis != "k"
    row_bytes = _FEWEST_ROWS * (1 + has_turns) * spec.width("n") * dtype.sums.size

    def fits(tiling: Tiling) -> bool:
        pitch = tiling.tile(spec).size(spec.across) // tiling.warps[1] + SLAB_PADDING
        slabs = prod(tiling.warps) * pitch * row_bytes
        return max(slabs, tiling.ring_bytes(dtype.size)) <= chip.own_shared_bytes

    fitting = list(filter(fits, every))
    if not is_cuda:
        # Shorter steps have more barriers, and would make no room for a second block.
        return [x for x in fitting if x.depth == fitting[0].depth]
    # Two blocks hide each other's starts and ends, which on an H200 outweighs a wider tile.
    has_room_for_two = 2 * _LARGE_NVIDIA[1].ring_bytes(1) <= chip.own_shared_bytes
    return fitting[has_room_for_two:]


def _spanning(chip: GpuChip, spec: Spec, wide: bool, depth: int) -> list[Tiling]:
    """The tiles in which each warp has a few rows of the widest block that an output can have. With
    few registers and short steps, these also suit a k of 0, where memory is the limit."""
    slab = _FEWEST_ROWS * (_WIDEST_BLOCK + SLAB_PADDING) * spec.width("n") * (8 if wide else 4)
    fitting = [x for x in (4, 2) if x * slab <= chip.shared_bytes] or [1]
    stages = 3 if chip.copies_ahead else 2
    return [Tiling(_FEWEST_ROWS * x, _WIDEST_BLOCK, depth, (x, 1), stages) for x in fitting]


def threads(config: StagedConfig, chip: GpuChip) -> int:
    return prod(config.warps) * chip.warp_size


def is_roomy(tiling: Tiling, chip: GpuChip, dtype: DType) -> bool:
    return tiling.ring_bytes(dtype.size) > chip.shared_bytes


def room(config: StagedConfig, chip: GpuChip) -> int:
    """The shared memory that a block may take."""
    return chip.own_shared_bytes if config.roomy else chip.shared_bytes


def occupancy(config: StagedConfig, chip: GpuChip, sums: int, shared: int) -> int:
    """How many blocks fit on a multiprocessor, given each one's bytes of sums and shared memory."""
    registers = _REGISTERS_BESIDE_SUMS + _REGISTERS_TO_PIPELINE * config.pipelined
    registers += _REGISTERS_TO_SCALE * config.scaled
    # An unaligned step is cut from loads of twice its size.
    loads = (1 if min(config.alignments) == WIDEST_ACCESS else 2) * config.buffered
    held = sums + loads * shared // config.stages
    in_registers = chip.register_bytes // (held + 4 * registers * threads(config, chip))
    return max(1, min(in_registers, chip.own_shared_bytes // shared))


def residents(spec: Spec, config: StagedConfig, chip: GpuChip) -> int:
    """The occupancy to expect before lowering, which alone knows how the atom pads its panels."""
    tile, dtype = config.tile, multiplied(spec, config.scaled)
    padding = 0 if takes_large_tiles(chip, spec) else 2
    padded_stage = (tile.m + tile.n * spec.width("n")) * (tile.k + padding) * dtype.size
    return occupancy(config, chip, sums_bytes(spec, config), config.stages * padded_stage)


def sliced_residents(spec: Spec, config: StagedConfig, chip: GpuChip) -> int:
    fitting = residents(spec, config, chip)
    return fitting if has_pieces(spec) else min(fitting, _MOST_SLICED_RESIDENTS)


def conditions(call: Facts, spec: Spec, config: StagedConfig, chip: GpuChip) -> list[Size]:
    needs = can_copy(call, spec, config.repacked)
    if (taken := room(config, chip)) > chip.shared_bytes:
        needs.append(is_at_most(taken, call[facts.SHARED_BYTES]))
    if config.sliced:
        needs.append(can_slice(call, spec, config, sliced_residents(spec, config, chip)))
    return needs


def grid(call: Facts, spec: Spec, config: StagedConfig, chip: GpuChip) -> dict[str, Size]:
    if config.sliced:
        values = slicing_grid(call, spec, config, sliced_residents(spec, config, chip))
        if has_pieces(spec):
            pieces = call[fields.WORKERS] + tile_count(call, config.tile)
            values[fields.PIECE_BLOCKS] = least(pieces, chip.largest_grid(threads(config, chip)))
        return values
    tile, count = config.tile, call[fields.COUNT]
    m, n = (divided_up(call[facts.largest(axis)], tile.size(axis)) for axis in "mn")
    if spec.mode == "grouped":
        return _teams(call, spec, config, chip, m, n)
    tiles = count * m * n
    if spec.packed_axis in ("m", "n"):
        # Each group may end in a part of a tile.
        tiles = m * n + count * (n if spec.split == "m" else m)
    blocks = least(tiles, chip.largest_grid(threads(config, chip)))
    if spec.split:
        wave = call[facts.PROCESSORS] * residents(spec, config, chip)
        if takes_large_tiles(chip, spec) and tile.m * tile.n * spec.width("n") >= _LARGE_TILE:
            fewer = least(blocks, _WAVES_OF_LARGE_TILES * wave)
            blocks = select(is_at_most(count, chip.warp_size), blocks, fewer)
        lasting = least(blocks, wave)
        blocks = select(is_at_most(count, _GROUPS_THAT_A_BLOCK_MAY_SCAN), blocks, lasting)
    return {fields.WORKERS: blocks}


def _teams(
    call: Facts, spec: Spec, config: StagedConfig, chip: GpuChip, most_m: Size, most_n: Size
) -> dict[str, Size]:
    """A table's grid: a team of blocks for each warp's worth of problems. Any size is correct."""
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
    biggest = most_m * most_n
    size = most(likely, least(biggest, 2 * processors), problems)
    # Beside one, averages say little of the tiles' number: tall problems and wide ones have few.
    # A block that finds no tile still takes its time, so all teams share a few waves of them.
    spare = _SPARE_WAVES * residents(spec, config, chip) // most(teams, 1)
    is_skewed = is_at_most(_OUTSIZED * (rows // m) * (columns // n), biggest)
    size = select(is_skewed, most(least(size, 2 * processors), spare * processors), size)
    # Averages may well miss half of the tiles, and blocks that fit in the first wave delay none.
    size = most(size, processors * residents(spec, config, chip) // most(teams, 1))
    largest = chip.largest_grid(threads(config, chip))
    size = least(size, problems * biggest, largest // most(teams, 1))
    return {fields.TEAM_SIZE: most(size, 1), fields.WORKERS: teams * call[fields.TEAM_SIZE]}
