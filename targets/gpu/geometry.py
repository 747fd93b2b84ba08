"""Sizes that the GPU families share: of repacked factors, of slices of k, and of memory's units."""

from collections import Counter
from collections.abc import Iterable

from gemmgen.model import facts, fields
from gemmgen.model.config import Config, Tile
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import Facts
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, equal, is_at_most, least, most, select
from gemmgen.targets.parts.geometry import slices_among, tile_count

SECTOR, LINE = 32, 128  # The bytes in L2's units.
BANKS, BANK_BYTES = 32, 4
NARROWEST_COPY = 4  # The bytes in an asynchronous copy to shared memory.
REPACKING_THREADS, UNITS_IN_A_THREAD = 256, 4
FINISHING_THREADS = 128
_LINES_IN_A_LONG_ROW = 8


def bank_cycles(offsets: Iterable[int], width: int, banks: int = BANKS) -> int:
    """The cycles that shared memory takes over accesses of `width` bytes that it serves together.
    Each bank gives one word a cycle."""
    slots = banks * BANK_BYTES // width
    return max(Counter(x % slots for x in {offset // width for offset in offsets}).values())


def sums_bytes(spec: Spec, config: Config) -> int:
    dtype, tile = spec["a"].dtype, config.tile
    sums = DType.INT64 if config.wide else dtype.sums
    return tile.m * tile.n * spec.width("n") * dtype.parts * sums.size


def filling_slices(call: Facts, spec: Spec, config: Config, residents: int = 1) -> Size:
    """How many slices of k fill the chip, as far as the workspace holds their sums."""
    if not config.sliced or not spec.has_uniform_tiles:
        return 1
    room = most(call[facts.LIMIT] - copied_bytes(call, spec, config.repacked), 0)
    blocks = least(call[facts.PROCESSORS] * residents, room // sums_bytes(spec, config))
    return slices_among(call, config.tile, blocks)


def sliced_grid(call: Facts, tile: Tile, slices: Size) -> dict[str, Size]:
    return {
        fields.SLICES: slices,
        fields.WORKERS: tile_count(call, tile) * call[fields.SLICES],
        fields.FINISHING_BLOCKS: tile_count(call, tile) * (tile.m * tile.n) // FINISHING_THREADS,
    }


def copied_bytes(call: Facts, spec: Spec, names: str) -> Size:
    return copies(call, spec, names).get(fields.REPACKED_BYTES, 0)


def copies(call: Facts, spec: Spec, names: str) -> dict[str, Size]:
    """The fields of the named factors' aligned copies, which lie at the start of the workspace."""
    values: dict[str, Size] = {}
    total: Size = 0
    for name in names:
        operand, copy = spec[name], fields.repacked(name)
        row = call[facts.size(operand, operand.unit_axis)] * operand.dtype.size
        is_long = is_at_most(_LINES_IN_A_LONG_ROW * LINE, row)
        step = pitch = select(is_long, _rounded_up(row, LINE), _rounded_up(row, SECTOR))
        for dimension, axis in reversed(list(enumerate(operand.axes))):
            size = values[fields.size(copy, dimension)] = call[facts.size(operand, axis)]
            values[fields.stride(copy, dimension)] = 0
            if axis != operand.unit_axis:
                repeats = equal(call[facts.stride(operand, axis)], 0)
                values[fields.stride(copy, dimension)] = select(repeats, 0, step)
                step *= select(repeats, 1, size)
        values[fields.offset(copy)] = total
        values[fields.units(copy)] = step // WIDEST_ACCESS
        values[fields.row_units(copy)] = pitch // WIDEST_ACCESS
        total += _rounded_up(step, LINE)
    if names:
        units = most(*(values[fields.units(fields.repacked(name))] for name in names))
        values[fields.SET_UP_BLOCKS] = units // (REPACKING_THREADS * UNITS_IN_A_THREAD) + 1
        values[fields.REPACKED_BYTES] = total
    return values


def _rounded_up(size: Size, unit: int) -> Size:
    return divided_up(size, unit) * unit
