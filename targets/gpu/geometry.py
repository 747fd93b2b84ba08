"""Sizes that the GPU families share: of repacked factors, of slices of k, and of memory's units."""

from collections import Counter
from collections.abc import Iterable
from math import gcd

from msgspec.structs import replace

from gemmgen.model import facts, fields
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import Facts
from gemmgen.model.kernel import REPACKED_ENTRY_BYTES
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.spec import Operand, Spec
from gemmgen.model.terms import Size, divided_up, equal, is_at_most, least, most, select
from gemmgen.targets.parts.geometry import has_uneven_sizes, slices_among, tile_count

SECTOR, LINE = 32, 128  # The bytes in L2's units.
BANKS, BANK_BYTES = 32, 4
NARROWEST_COPY = 4  # The bytes in an asynchronous copy to shared memory.
SLAB_PADDING = 8  # With this, the rows that a warp writes at once lie in different banks.
THIN_ROWS = 4  # Of the tile that has an atom of its own.
REPACKING_THREADS, UNITS_IN_A_THREAD = 256, 4
REPACKED_ROWS = 64  # Of a tile that is repacked by elements. Each is a line.
CHUNK = 4096  # The bytes of a table's copy that a warp writes at a time.
LONG_ROW = 8 * LINE  # A copy's rows start on lines if they are this long, and else on sectors.
FINISHING_THREADS = 128
SLICES_IN_FLIGHT = 8
_MOST_FINISHERS = 16  # That leaves a warp a whole sector of each slice.
_ENOUGH_FINISHERS = 4096  # For a tile.
JOINING_THREADS, JOINING_RESIDENTS = 256, 4
FINISHING_RESIDENTS = 7
# With more, a scan of the sizes leaves too few registers for all those slices' loads. Odd,
# so that the blocks that take the first rows of tiles are not always the same.
UNEVEN_FINISHING_RESIDENTS = 5
_MOST_REPACKING_BLOCKS = 2**20
# Each warp scans the table from its start, so a table's blocks stay for many chunks.
TABLE_REPACKING_RESIDENTS = 2
_CHUNKS_IN_A_BLOCK = 8


def bank_cycles(offsets: Iterable[int], width: int, banks: int = BANKS) -> int:
    """The cycles that shared memory takes over accesses of `width` bytes that it serves together.
    Each bank gives one word a cycle."""
    slots = banks * BANK_BYTES // width
    return max(Counter(x % slots for x in {offset // width for offset in offsets}).values())


def sums_bytes(spec: Spec, config: Config) -> int:
    return config.tile.m * config.tile.n * spec.real_products * _sums_dtype(spec, config).size


def _sums_dtype(spec: Spec, config: Config) -> DType:
    return DType.INT64 if config.wide else spec.widened.sums.real


def slicing_blocks(call: Facts, spec: Spec, config: Config, residents: int = 1) -> Size:
    """How many blocks fill the chip, as far as the workspace holds their sums."""
    room = most(call[facts.LIMIT] - copied_bytes(call, spec, config.repacked), 0)
    return least(call[facts.PROCESSORS] * residents, room // sums_bytes(spec, config))


def filling_slices(call: Facts, spec: Spec, config: Config, residents: int = 1) -> Size:
    """How many slices of k those blocks make of each tile, where problems have one size."""
    if not config.sliced or not spec.has_uniform_tiles:
        return 1
    return slices_among(call, config.tile, slicing_blocks(call, spec, config, residents))


def can_slice(call: Facts, spec: Spec, config: Config, residents: int = 1) -> Size:
    sharers = slicing_blocks if has_uneven_sizes(spec) else filling_slices
    return is_at_most(2, sharers(call, spec, config, residents))


def slicing_grid(call: Facts, spec: Spec, config: Config, residents: int = 1) -> dict[str, Size]:
    tile = config.tile
    run = finished_run(tile.m, tile.n, _sums_dtype(spec, config).size)
    runs = tile.m * tile.n // run
    if has_uneven_sizes(spec):
        return {
            fields.WORKERS: slicing_blocks(call, spec, config, residents),
            # Only the device knows how many slices a tile has. Small tiles tend to have more.
            fields.FINISHERS: power_of_two(_ENOUGH_FINISHERS // runs, run),
            fields.FINISHING_BLOCKS: call[facts.PROCESSORS] * UNEVEN_FINISHING_RESIDENTS,
        }
    tiles, slices = tile_count(call, tile), call[fields.SLICES]
    return {
        fields.SLICES: filling_slices(call, spec, config, residents),
        fields.WORKERS: tiles * slices,
        fields.FINISHERS: power_of_two(divided_up(slices, SLICES_IN_FLIGHT), _MOST_FINISHERS),
        fields.FINISHING_BLOCKS: tiles
        * divided_up(runs * call[fields.FINISHERS], FINISHING_THREADS),
    }


def finished_run(rows: int, columns: int, size: int) -> int:
    """How many adjacent sums of a tile a finishing thread loads at once."""
    return gcd(rows, columns, WIDEST_ACCESS // size)


def power_of_two(size: Size, largest: int) -> Size:
    """The least power of two that reaches a size, or else the `largest`."""
    found: Size = largest
    for power in (largest >> bit for bit in range(1, largest.bit_length())):
        found = select(is_at_most(size, power), power, found)
    return found


def copied_bytes(call: Facts, spec: Spec, names: str) -> Size:
    return copies(call, spec, names).get(fields.REPACKED_BYTES, 0)


def needs_rows_along_k(factor: Operand, is_tf32: bool) -> bool:
    """Tensor cores can transpose only 16-bit elements as they load them."""
    return factor.dtype.size == 1 or (is_tf32 and factor.dtype == DType.FLOAT32)


def copy_of(factor: Operand, split: str, is_tf32: bool) -> Operand:
    """A factor as its copy holds it. That has no unit axis if no rows of it could be aligned.

    Rows that offsets cut start anywhere, and so does the second half of a gate's. A table's rows
    are only moved, never turned.
    """
    name = fields.repacked(factor.name)
    if factor.storage == "table":
        return replace(factor, name=name, unit_axis=factor.unit_axis * (factor.gate != "halves"))
    wanted = "k" * needs_rows_along_k(factor, is_tf32) + factor.unit_axis + "k" + factor.axes[-2:]
    usable = (x for x in wanted if x != split and (x, factor.gate) != ("n", "halves"))
    return replace(factor, name=name, unit_axis=next(usable, ""), picked="", taken="")


def with_copies(spec: Spec, names: str) -> Spec:
    """The Spec that a kernel multiplies, where the named factors are repacked."""
    copied = {x: replace(_copy_in(spec, x), name=x) for x in names}
    return replace(spec, operands=tuple(copied.get(x.name, x) for x in spec.operands))


def keeps_its_rows(factor: Operand, copy: Operand) -> bool:
    """Whether each row of the copy is adjacent elements of the factor."""
    return copy.unit_axis == factor.unit_axis and factor.unit_axis not in factor.picked


def turned_axis(summed_axes: str, factor: Operand) -> str:
    """The batch axis along which a contraction's factor may adjoin, where neither of its own does.
    If so, a tile of its copy takes its rows along that."""
    return "" if factor.unit_axis or factor.picked else summed_axes[-1:]


def copies(call: Facts, spec: Spec, names: str) -> dict[str, Size]:
    """The fields of the named factors' aligned copies, which lie at the start of the workspace."""
    if names and spec["a"].storage == "table":
        return _table_copies(call, spec, names)
    values: dict[str, Size] = {}
    total: Size = 0
    blocks: list[Size] = []
    for name in names:
        operand, copy = spec[name], _copy_in(spec, name)
        row = call[facts.size(operand, copy.unit_axis)] * operand.dtype.size
        step = pitch = _pitch(row)
        tiles, members = divided_up(row, LINE), turned_axis(spec.summed_axes, operand)
        is_turned = (
            equal(call[facts.stride(operand, members)], operand.dtype.size) if members else 0
        )
        for axis in reversed(operand.axes):
            size = values[facts.size(copy, axis)] = call[facts.size(operand, axis)]
            values[facts.stride(copy, axis)] = 0
            if axis != copy.unit_axis:
                stride = call[facts.stride(operand, axis)]
                repeats = 0 if axis in operand.picked else equal(stride, 0)
                values[facts.stride(copy, axis)] = select(repeats, 0, step)
                extent = select(repeats, least(size, 1), size)
                step *= extent
                counts = extent, divided_up(extent, REPACKED_ROWS)
                own = counts[axis not in operand.batch_axes]
                is_either = members and (axis == members or axis not in operand.batch_axes)
                tiles *= select(is_turned, counts[axis == members], own) if is_either else own
        values[fields.offset(copy.name)] = total
        if keeps_its_rows(operand, copy):
            values[fields.units(copy.name)] = step // WIDEST_ACCESS
            values[fields.row_units(copy.name)] = pitch // WIDEST_ACCESS
            blocks.append(step // (WIDEST_ACCESS * REPACKING_THREADS * UNITS_IN_A_THREAD) + 1)
        else:
            values[fields.tiles(copy.name)] = tiles
            blocks.append(least(most(tiles, 1), _MOST_REPACKING_BLOCKS))
        total += _rounded_up(step, LINE)
    if names:
        values[fields.REPACKING_BLOCKS] = most(*blocks)
        values[fields.REPACKED_BYTES] = total
    return values


def can_copy(call: Facts, spec: Spec, names: str, beside: Size = 0) -> list[Size]:
    """The conditions for repacking tables, with so many bytes of workspace `beside` the copies."""
    if not names or spec["a"].storage != "table":
        return []
    room = is_at_most(copied_bytes(call, spec, names) + beside, call[facts.LIMIT])
    return [call[facts.KNOWS_SIZES], room]


def _table_copies(call: Facts, spec: Spec, names: str) -> dict[str, Size]:
    """The fields of tables' copies. Each matrix takes whole chunks, end to end. Only the kernel
    sums them, so the host reserves what they would take if they had the most rows, or else the
    longest."""
    values: dict[str, Size] = {}
    total: Size = 0
    count = call[fields.COUNT]
    first_chunk = _rounded_up(count * REPACKED_ENTRY_BYTES, LINE)
    for name in names:
        factor, copy = spec[name], fields.repacked(name)
        rows, most_rows = _table_sizes(call, spec, factor.axes.replace(factor.unit_axis, ""))
        row, longest = (x * factor.dtype.size for x in _table_sizes(call, spec, factor.unit_axis))
        each = least(rows * _pitch(longest), most_rows * (row + LINE))
        values |= {fields.offset(copy): total, fields.first_chunk(copy): first_chunk}
        total += first_chunk + _rounded_up(count * (each + CHUNK), LINE)
    lasting = call[facts.PROCESSORS] * TABLE_REPACKING_RESIDENTS
    blocks = least(total // (CHUNK * _CHUNKS_IN_A_BLOCK) + 1, lasting)
    return values | {fields.REPACKING_BLOCKS: blocks, fields.REPACKED_BYTES: total}


def _table_sizes(call: Facts, spec: Spec, axis: str) -> tuple[Size, Size]:
    """The factors' average size along an axis, and the largest."""
    largest = most(call[axis], call[facts.largest(axis)]) if spec.mode == "grouped" else call[axis]
    return call[axis] * spec.width(axis), largest * spec.width(axis)


def _pitch(row: Size) -> Size:
    return select(is_at_most(LONG_ROW, row), _rounded_up(row, LINE), _rounded_up(row, SECTOR))


def _copy_in(spec: Spec, name: str) -> Operand:
    return copy_of(spec[name], spec.split, spec.compute == "tf32")


def _rounded_up(size: Size, unit: int) -> Size:
    return divided_up(size, unit) * unit
