"""The cpu family's tiles, their register tiles and scratch memory, and the threads of a call."""

from dataclasses import dataclass
from math import prod

from gemmgen.model import facts, fields
from gemmgen.model.config import CpuConfig, Tile
from gemmgen.model.dtypes import DType
from gemmgen.model.facts import Facts
from gemmgen.model.spec import Operand, Spec
from gemmgen.model.terms import Size, divided_up, is_at_most, least, most
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.atoms import ATOMS, TILE_SIDE, Atom
from gemmgen.targets.parts.geometry import has_uneven_sizes, slices_among, tile_count

# Rows down, columns across, and one part's bytes along k. The widest packed factor, 256 KiB, stays
# in L2. The first tile's buffers fit on the stack, so it needs no workspace.
TILES = ((48, 64, 512), (132, 128, 1024), (264, 256, 1024), (528, 256, 1024))
TILES_OF_AMX = ((64, 64, 512), (128, 128, 1024), (256, 256, 2048), (512, 256, 1024))
TURN = 4  # The steps of k, or its words, that the innermost loop unrolls.
FEW_ROWS = 4  # A tile of so many packs nothing. They share the widening of a quantized factor.
STACK_BUDGET = 104 * 1024  # A caller's thread, or one of IREE's runtime, may have only 128 KiB.
CACHE_LINE = 64
PLACES_FOR_A_WORKER = 2  # For slices of unequal tiles. With more, threads end closer together.
LISTED_AT_ONCE = 8  # The addresses of cache lines that the lookahead writes as one vector.
_LINES_PAST_THE_ACROSS_FACTOR = 768
# Few enough that the shared counter stays quiet, and enough that threads finish together.
_CLAIMS_FOR_EACH_WORKER, _CYCLES_IN_A_RUN = 64, 250_000
_MOST_CYCLES_DEALT = 100_000  # To a thread. With more, a late one costs more than warm caches gain.
# A kernel carries its rule for how many threads to wake, so these are round figures, not costs.
_CYCLES_FOR_A_THREAD, _CYCLES_FOR_A_TILE, _CYCLES_FOR_A_VECTOR = 12_000, 200, 3
_CYCLES_FOR_A_SLICE = 100_000  # It takes a second launch, and sums that pass between cores.
_SIDE_FOR_ALL_THREADS = 4096
_FMAS_IN_A_CYCLE, _PACKED_IN_A_CYCLE, _STREAMED_IN_A_CYCLE = 2, 8, 16


@dataclass(frozen=True)
class Panels:
    """A factor's packed form: panels of `width` rows or columns, each k by `pitch` elements."""

    width: int
    pitch: int
    depth: int
    dtype: DType

    @property
    def step_bytes(self) -> int:
        return self.pitch * self.dtype.size

    @property
    def panel_bytes(self) -> int:
        # Packing writes to every panel in turn. A spare line keeps them out of one cache set.
        return self.depth * self.step_bytes + CACHE_LINE

    def bytes_for(self, extent: int) -> int:
        return -(-extent // self.width) * self.panel_bytes


@dataclass(frozen=True)
class Blocking:
    """How a tile is cut up. A register tile is `rows` down and `vectors` across, and holds sums of
    `dtype`.

    Between steps, those that are `wide` are kept in twice as many bytes. With an `atom`, the panels
    hold its words.
    """

    chip: CpuChip
    dtype: DType
    depth: int
    wide: bool = False
    atom: Atom | None = None

    @property
    def has_tiles(self) -> bool:
        return self.atom is not None and self.atom.form == "tiles"

    @property
    def turn_depth(self) -> int:
        """What one turn of the innermost loop covers."""
        return (TILE_SIDE if self.has_tiles else TURN) * (self.atom.group if self.atom else 1)

    @property
    def element_bytes(self) -> int:
        """The bytes in an element of a packed factor."""
        return (self.atom or self).dtype.size

    @property
    def lanes(self) -> int:
        return self.chip.vector_bytes // self.dtype.size

    @property
    def rows(self) -> int:
        return 2 * TILE_SIDE if self.has_tiles else self.chip.register_rows

    @property
    def vectors(self) -> int:
        return 2 if self.has_tiles else self.chip.register_vectors

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def down_panels(self) -> Panels:
        # A power of two, so that packing moves whole vectors.
        return self._panels(self.rows, 1 << (self.rows - 1).bit_length())

    def turned_panels(self, down: int) -> Panels:
        """The down factor's panels for AMX, which takes its rows along k, and so has a panel for
        each turn."""
        return Panels(TILE_SIDE, TILE_SIDE, -(-down // self.rows) * self.rows, DType.INT32)

    def down_bytes(self, down: int) -> int:
        if self.has_tiles:
            return self.turned_panels(down).bytes_for(self.down_panels.depth)
        return self.down_panels.bytes_for(down)

    @property
    def across_panels(self) -> Panels:
        return self._panels(self.columns, self.columns)

    def _panels(self, width: int, pitch: int) -> Panels:
        if not self.atom:
            return Panels(width, pitch, self.depth, self.dtype)
        word = DType.INT32 if self.atom.word_bytes == 4 else DType.INT64
        return Panels(width, pitch, self.depth // self.atom.group, word)

    @property
    def sum_bytes(self) -> int:
        return self.dtype.size * (2 if self.wide else 1)

    @property
    def register_bytes(self) -> int:
        """The bytes in which one register's sums are kept between steps."""
        return self.lanes * self.sum_bytes

    @property
    def register_tile_bytes(self) -> int:
        return self.rows * self.columns * self.sum_bytes

    def sums_bytes(self, down: int, across: int) -> int:
        return -(-down // self.rows) * -(-across // self.columns) * self.register_tile_bytes

    def lines_ahead(self, across: int) -> int:
        """How many prefetched lines stay in L2 until the next step, beside this step's own."""
        return (
            across * self.depth * self.element_bytes // CACHE_LINE + _LINES_PAST_THE_ACROSS_FACTOR
        )

    def list_bytes(self, across: int) -> int:
        return 8 * (self.lines_ahead(across) + LISTED_AT_ONCE)

    def scratch_bytes(self, down: int, across: int, factors: tuple[int, int]) -> int:
        """A bound on a worker's scratch, for a tile with so many `factors` down and across."""
        packed = factors[0] * self.down_bytes(down)
        packed += factors[1] * self.across_panels.bytes_for(across)
        sums = prod(factors) * (self.sums_bytes(down, across) + self.register_tile_bytes)
        return packed + sums + self.list_bytes(factors[1] * across)


def blocking_for(
    spec: Spec, chip: CpuChip, depth: int = 1, wide: bool = False, atom: str = ""
) -> Blocking:
    return Blocking(chip, spec.widened.floating.real, depth, wide, ATOMS.get(atom))


def grid(call: Facts, spec: Spec, config: CpuConfig, chip: CpuChip) -> dict[str, Size]:
    if config.sliced and has_uneven_sizes(spec):
        return {fields.WORKERS: slices(call, spec, config.tile, chip), fields.TILES_PER_CLAIM: 1}
    if config.sliced:
        workers = tile_count(call, config.tile) * call[fields.SLICES]
        values = {fields.SLICES: slices(call, spec, config.tile, chip), fields.WORKERS: workers}
        return values | {fields.TILES_PER_CLAIM: 1}
    cycles, tile = _cycles(call, spec, chip, config.tile), config.tile
    values = claiming_grid(call, _repaid(call, cycles, _CYCLES_FOR_A_THREAD), call[fields.COUNT])
    if has_uneven_sizes(spec):
        return values
    # Where a call is short and its edge tiles are nearly whole, each thread gets one run of tiles.
    tiles, workers = tile_count(call, tile), call[fields.WORKERS]
    speed = ATOMS[config.atom].speed if config.atom else 1
    is_dealt = is_at_most(cycles, workers * (_MOST_CYCLES_DEALT * speed))
    for axis in "mn":
        size, side = call[axis], tile.size(axis)
        padded = divided_up(size, side) * least(size, side)
        is_dealt *= is_at_most(padded - size, padded // 8)
    return {
        fields.WORKERS: most(1, least(values[fields.WORKERS], tiles)),
        fields.TILES_PER_CLAIM: most(
            values[fields.TILES_PER_CLAIM], is_dealt * divided_up(tiles, workers)
        ),
    }


def claiming_grid(call: Facts, threads: Size, items: Size) -> dict[str, Size]:
    """The fields of a launch whose threads claim runs of items from a counter."""
    each = items // (call[fields.WORKERS] * _CLAIMS_FOR_EACH_WORKER) + 1
    return {fields.WORKERS: threads, fields.TILES_PER_CLAIM: each}


def even_grid(call: Facts, cycles: Size, items: Size) -> dict[str, Size]:
    """The fields of a launch on items that cost alike. A short one gives each thread one run, so
    that none touches the counter, and a call that repeats finds its operands in the same caches."""
    workers = call[fields.WORKERS]
    runs = least(cycles // (workers * _CYCLES_IN_A_RUN) + 1, _CLAIMS_FOR_EACH_WORKER)
    each = most(1, (items + (workers - 1) * is_at_most(runs, 1)) // (workers * runs))
    threads = most(1, least(threads_for(call, cycles), items))
    return {fields.WORKERS: threads, fields.TILES_PER_CLAIM: each}


def conditions(call: Facts, spec: Spec, config: CpuConfig, chip: CpuChip) -> list[Size]:
    return [is_at_most(2, slices(call, spec, config.tile, chip))] if config.sliced else []


def slices(call: Facts, spec: Spec, tile: Tile, chip: CpuChip) -> Size:
    """How many threads share each tile; or where sizes differ, how many may share one."""
    threads = _repaid(call, _cycles(call, spec, chip, None), _CYCLES_FOR_A_SLICE)
    return threads if has_uneven_sizes(spec) else slices_among(call, tile, threads)


def is_in_place(spec: Spec, tile: Tile) -> bool:
    return tile.size(spec.down) <= FEW_ROWS


def across_factor(spec: Spec) -> Operand:
    return spec["a" if spec.across == "m" else "b"]


def useful_threads(call: Facts, spec: Spec, chip: CpuChip, tile: Tile | None = None) -> Size:
    """How many threads get enough work to repay their start. With no tile, any that packs."""
    return _repaid(call, _cycles(call, spec, chip, tile), _CYCLES_FOR_A_THREAD)


def threads_for(call: Facts, cycles: Size) -> Size:
    """How many threads repay their start where factors are read in place. Each further one then
    brings its cache, too."""
    return _repaid(call, cycles, _CYCLES_FOR_A_THREAD // 3)


def _repaid(call: Facts, cycles: Size, each: int) -> Size:
    return most(1, least(call[facts.PROCESSORS], cycles // each))


def _cycles(call: Facts, spec: Spec, chip: CpuChip, tile: Tile | None) -> Size:
    blocking, m, n, k = blocking_for(spec, chip), call["m"], call["n"], call["k"]
    if tile and is_in_place(spec, tile):
        rows = tile.size(spec.down)
        items = call[fields.COUNT] * divided_up(call[spec.down], rows)
        streamed = streamed_bytes(call, spec, chip, least(call[spec.down], rows))
        each = streamed // _STREAMED_IN_A_CYCLE
    else:
        items, vectors = call[fields.COUNT], most(m, blocking.rows) * divided_up(n, blocking.lanes)
        each = vectors * (k // _FMAS_IN_A_CYCLE + _CYCLES_FOR_A_VECTOR)
        each += (m + n) * k * blocking.dtype.size // _PACKED_IN_A_CYCLE
    cycles = items * (each + _CYCLES_FOR_A_TILE)
    if spec.mode == "grouped":
        # Averages hide one large problem among many small ones.
        m, n, k = (least(call[facts.largest(axis)], _SIDE_FOR_ALL_THREADS) for axis in "mnk")
        cycles = most(cycles, m * divided_up(n, blocking.lanes) * k // _FMAS_IN_A_CYCLE)
    return cycles


def unpacked_cycles(call: Facts, spec: Spec, chip: CpuChip) -> Size:
    """A batch's cycles, where its factors are read in place."""
    vectors = call[spec.down] * divided_up(call[spec.across], blocking_for(spec, chip).lanes)
    each = vectors * (call["k"] // _FMAS_IN_A_CYCLE + _CYCLES_FOR_A_VECTOR)
    return call[fields.COUNT] * each * spec.real_products


def streamed_bytes(call: Facts, spec: Spec, chip: CpuChip, rows: Size) -> Size:
    """What a pass for so many `rows` reads of the across factor, in whole vectors of sums.

    Codes are narrower. They count as twice their bytes, for their widening, and as more for each
    row that they are multiplied by.
    """
    blocking, products = blocking_for(spec, chip), spec.real_products
    elements = (call[spec.across] + blocking.lanes) * (call["k"] + blocking.lanes)
    if (factor := across_factor(spec)).name in spec.quantized:
        return elements * products * (factor.dtype.bits + 3 * rows) // 4
    return elements * (products * blocking.dtype.size)
