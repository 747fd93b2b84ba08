"""How many threads and blocks share a dots tile's sum, and the family's grid and preconditions."""

from gemmgen.model import facts, fields
from gemmgen.model.config import DotsConfig
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, equal, is_at_most, least, most, select
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu.geometry import LINE, power_of_two, sums_bytes
from gemmgen.targets.parts.geometry import tile_count

THREADS = 128
SHARERS = "sharers"
"""The field for how many of a block's threads share each tile: a power of two."""
TILES_FIRST = "tiles_first"
"""The field for whether adjacent threads take adjacent tiles, and not adjacent terms of one."""
_WANTED = "wanted_sharers"
# With more sharers than usual, a block reads less than a line of each row.
_USUAL_SHARERS_APART, _MOST_SHARERS_APART = 8, 32
MOST_SLICED_TILES = THREADS // _USUAL_SHARERS_APART  # In one block.
_BLOCKS_TO_FILL = 8  # A multiprocessor.
_LEAST_ROUNDS = 2
# Each of a thread's sums passes through shared memory, which takes about as long as so many terms.
_TERMS_FOR_EACH_SUM = 16
_REGISTERS_BESIDE_DATA = 28


def run(spec: Spec, config: DotsConfig) -> int:
    """How many adjacent terms a thread takes."""
    each = zip((spec["a"], spec["b"]), config.widths, strict=True)
    return max((width // x.dtype.size for x, width in each if x.unit_axis == "k"), default=1)


def loads(spec: Spec, config: DotsConfig) -> dict[str, int]:
    """A thread's loads of each factor in one round."""
    tile = config.tile
    return {
        name: tile.size(axis) * spec.width(axis) * tile.k * spec[name].dtype.size // width
        for name, axis, width in zip("ab", "mn", config.widths, strict=True)
    }


def loaded_words(spec: Spec, config: DotsConfig) -> int:
    """The registers that those fill."""
    each = zip(loads(spec, config).values(), config.widths, strict=True)
    return sum(count * max(width // 4, 1) for count, width in each)


def occupancy(chip: GpuChip, sums: int, loaded: int, rows: int) -> int:
    """How many blocks fit on a multiprocessor, given a thread's bytes of sums, its words of loads,
    and the rows that it has a pointer to."""
    words = (sums // 4 + loaded + 2 * rows) * 5 // 4 + _REGISTERS_BESIDE_DATA
    in_registers = chip.register_bytes // (4 * THREADS * words)
    return max(1, min(in_registers, chip.shared_bytes // (sums * (THREADS + 1)), _BLOCKS_TO_FILL))


def residents(spec: Spec, config: DotsConfig, chip: GpuChip) -> int:
    rows = config.tile.m + config.tile.n * spec.width("n")
    return occupancy(chip, sums_bytes(spec, config), loaded_words(spec, config), rows)


def takes_tiles_first(call: Facts, spec: Spec) -> Size:
    """Whether memory runs from tile to tile: along the batch, or along a factor's long side."""
    found: list[Size] = [0]
    for factor, axis in ((spec["a"], "m"), (spec["b"], "n")):
        if factor.unit_axis == axis:
            found.append(is_at_most(LINE, call[axis] * factor.dtype.size))
        if factor.unit_axis != "k" and factor.storage == "array":
            found.append(
                equal(call[facts.stride(factor, factor.batch_axes[-1])], factor.dtype.size)
            )
    return most(*found)


def sharers(call: Facts, spec: Spec, config: DotsConfig) -> Size:
    """Enough to read whole lines, to keep blocks short and to fill the chip, if each has work."""
    tile, is_apart = config.tile, takes_tiles_first(call, spec)
    limit = select(is_apart, _USUAL_SHARERS_APART, THREADS)
    if config.sliced:
        return limit
    in_a_line = select(is_apart, 1, LINE // (run(spec, config) * spec["a"].dtype.size))
    terms = max(_LEAST_ROUNDS * tile.k, _TERMS_FOR_EACH_SUM * min(tile.m, tile.n))
    filling = (
        call[facts.PROCESSORS] * (_BLOCKS_TO_FILL * THREADS) // most(tile_count(call, tile), 1)
    )
    limit = most(limit, least(filling // 2, _MOST_SHARERS_APART))
    return least(most(in_a_line, call["k"] // terms, filling), divided_up(call["k"], tile.k), limit)


def groups(call: Facts, config: DotsConfig, sharing: Size) -> Size:
    """How many blocks hold all the tiles, before any slicing."""
    return divided_up(tile_count(call, config.tile), THREADS // sharing)


def slices(call: Facts, spec: Spec, config: DotsConfig) -> Size:
    if not config.sliced:
        return 1
    sharing, room = sharers(call, spec, config), MOST_SLICED_TILES * sums_bytes(spec, config)
    blocks = least(call[facts.PROCESSORS] * _BLOCKS_TO_FILL, call[facts.LIMIT] // room)
    longest = call["k"] // (sharing * (_LEAST_ROUNDS * config.tile.k))
    return least(blocks // most(groups(call, config, sharing), 1), longest)


def grid(call: Facts, spec: Spec, config: DotsConfig, chip: GpuChip) -> dict[str, Size]:
    values = {
        TILES_FIRST: takes_tiles_first(call, spec),
        _WANTED: sharers(call, spec, config),
        SHARERS: power_of_two(call[_WANTED], THREADS),
        fields.SLICES: slices(call, spec, config),
        fields.WORKERS: groups(call, config, call[SHARERS]) * call[fields.SLICES],
    }
    return (
        values | {fields.FINISHING_BLOCKS: tile_count(call, config.tile)}
        if config.sliced
        else values
    )


def conditions(call: Facts, spec: Spec, config: DotsConfig, chip: GpuChip) -> list[Size]:
    needs = [is_at_most(tile_count(call, config.tile) + THREADS, chip.largest_grid(THREADS))]
    needs += [
        is_at_most(width, call[facts.start(name)])
        for name, width in zip("ab", config.widths, strict=True)
        if width > spec[name].dtype.size
    ]
    return needs + ([is_at_most(2, slices(call, spec, config))] if config.sliced else [])
