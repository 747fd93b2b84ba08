"""How many blocks share each tile's sum along k, and the grids that follow from that."""

from gemmgen.model import facts, fields
from gemmgen.model.config import HopperConfig, StagedConfig, Tile, is_wide
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, least, most
from gemmgen.targets.gpu.repack_sizes import copied_bytes

FINISHING_THREADS = 128
_LEAST_STEPS_IN_A_SLICE = 8


def slices(call: Facts, spec: Spec, config: HopperConfig | StagedConfig, residents: int) -> Size:
    """As many as fill the chip, and as the workspace holds the sums of."""
    tile = config.tile
    if not config.sliced or not spec.has_uniform_tiles:
        return 1
    room = most(call[facts.LIMIT] - copied_bytes(call, spec, config.repacked), 0)
    blocks = least(call[facts.PROCESSORS] * residents, room // sums_bytes(spec, config))
    return least(
        blocks // most(_tiles(call, tile), 1), call["k"] // (tile.k * _LEAST_STEPS_IN_A_SLICE)
    )


def grid(call: Facts, tile: Tile, slices: Size) -> dict[str, Size]:
    return {
        fields.SLICES: slices,
        fields.WORKERS: _tiles(call, tile) * call[fields.SLICES],
        fields.FINISHING_BLOCKS: _tiles(call, tile) * (tile.m * tile.n) // FINISHING_THREADS,
    }


def sums_bytes(spec: Spec, config: HopperConfig | StagedConfig) -> int:
    dtype, tile = spec["a"].dtype, config.tile
    sums = DType.INT64 if is_wide(config) else dtype.sums
    return tile.m * tile.n * spec.width("n") * dtype.parts * sums.size


def _tiles(call: Facts, tile: Tile) -> Size:
    return call[fields.COUNT] * divided_up(call["m"], tile.m) * divided_up(call["n"], tile.n)
