"""How a tile is shared among warpgroups, and where everything lies in shared memory."""

from math import gcd
from typing import NamedTuple

from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.config import HopperConfig
from gemmgen.model.dtypes import FP8, DType
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import TENSOR_MAP_BYTES, Workspace
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access, Product, TileProgram
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda import threads
from gemmgen.targets.cuda.hopper import geometry
from gemmgen.targets.cuda.hopper.claims import CLAIMS_BYTES
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, CONSUMER_GROUPS, GRAIN, ROW_BYTES
from gemmgen.targets.cuda.hopper.ring import BARRIER_BYTES, Barrier, Ring
from gemmgen.targets.cuda.hopper.scale_tables import scale_tables
from gemmgen.targets.cuda.hopper.tensor_maps import ArrayMap, TableMap, box_maps
from gemmgen.targets.cuda.hopper.tile_queue import QUEUE_SLOTS, RECORD_BYTES
from gemmgen.targets.cuda.hopper.wgmma import TYPE_NAMES, WARP_ROWS
from gemmgen.targets.cuda.threads import WARPS_IN_GROUP
from gemmgen.targets.gpu.row_storer import slab_buffer, slab_partials
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.partials import Partials, partials_of

CONSUMER_WARPS = CONSUMER_GROUPS * WARPS_IN_GROUP
_SPARE_WARPS = WARPS_IN_GROUP - 2  # Beside the scheduler and one producer.
_BOOKKEEPING_BYTES = 1024
_LONGEST_STORED_ROW = 256
_MOST_SUMS_IN_A_THREAD = 192
_WIDEST_SLAB = 64
_WIDEST_WGMMA = 256
_TRANSPOSED_SLAB = 32
_NARROWEST_SWIZZLE = 32
# A band's factor is reread by every wave across it, so it must outlast them in the H100's L2.
_ROWS_IN_A_BAND = 1024

Products = tuple[Product, ...]


class FactorBoxes(NamedTuple):
    """A factor in a stage: from `offset`, `boxes` boxes that each take `box` along its axis, and
    `row_bytes` along k. A deeper step has further `planes` of those."""

    access: Access
    axis: str
    offset: int
    box: int
    boxes: int
    row_bytes: int
    planes: int

    @property
    def box_bytes(self) -> int:
        return self.box * self.row_bytes

    @property
    def plane_bytes(self) -> int:
        return self.boxes * self.box_bytes

    @property
    def is_misturned(self) -> bool:
        return geometry.is_misturned(self.access.dtype, self.access.unit_axis)


class HopperLayout:
    """One program's shares of a tile, and its offsets in shared memory.

    Blocks of 64 rows are dealt to the cluster's blocks, and then to the warpgroups of a team: the
    consumers that work on one tile. Each gets `row_blocks`. One wgmma takes all the products that
    lie `side_by_side`, and with fp8 `promoted_columns` of them at a time. A block of rows goes
    through the epilogue in slabs of `slab_width` columns.

    The epilogue's `held` vectors wait in registers, and its `loaded` matrices follow each tile's
    steps along k, in `input_steps` further ones. `piece_bytes` are theirs for one slab.
    """

    def __init__(self, program: TileProgram, config: HopperConfig, chip: CudaChip) -> None:
        self.config, self.cluster = config, config.cluster
        self.row_axis, self.column_axis = geometry.wgmma_axes(config, program.down, program.across)
        _check_types(program, self.row_axis)
        self.order = Order(
            _ROWS_IN_A_BAND // program.tile[program.down], GRAIN * geometry.has_spans(config)
        )
        self.groups_in_team = geometry.groups_in_team(config)
        self.teams = CONSUMER_GROUPS // self.groups_in_team
        self.row_width = program.width(self.row_axis)
        self.rows = program.tile[self.row_axis] * self.row_width // self.cluster
        self.columns = program.tile[self.column_axis]
        self.row_blocks = self.rows // self.groups_in_team // BLOCK_ROWS
        self.least_blocks = int(self.groups_in_team * self.cluster == 1)
        self.product_columns = self.columns * program.width(self.column_axis)
        self.sums_in_a_block = self.product_columns * len(program.products) // 2  # A thread's.
        self.side_by_side = self._side_by_side(program)
        self.promoted_columns = self._promoted_columns(program)
        written = [write.access for write in program.writes]
        stored = written if config.storer == "tma" else []
        self.images = geometry.image_size(self.columns, sum(x.dtype.size for x in written) or 1)
        matrices = self._loadable(program) if stored else []
        self.slab_width = self._slab_width(program, stored, matrices)
        self.held = [x for x in program.reads if stored and _is_a_vector(x)]
        self._place_factors(program)
        self._place_buffers(program, stored, chip.shared_bytes)
        self.partials = self._partials(program, bool(stored))
        self._load_what_fits(matrices)
        self.maps = box_maps(self._boxes(program, stored))
        self.table_maps = [x for x in self.maps.values() if isinstance(x, TableMap)]
        self.array_maps = [x for x in self.maps.values() if isinstance(x, ArrayMap)]

    def _partials(self, program: TileProgram, by_tma: bool) -> list[Partials]:
        """The reductions' Partials, with a slot for a warp's slab. An elastic tile's slabs are
        reduced only across."""
        if not by_tma:
            return slab_partials(program, self.slab)
        across = WARP_ROWS // self.row_width if self.config.elastic else self.slab_width
        return partials_of(program, WARP_ROWS, across)

    def _place_factors(self, program: TileProgram) -> None:
        """Lay out a stage, and give the first warpgroup's warps their roles in filling it."""
        self.parts: list[FactorBoxes] = []
        self.stage_bytes = 0
        for axis in (self.row_axis, self.column_axis):
            for access in program.factors(axis):
                self.parts.append(part := self._part(access, axis, program.tile["k"]))
                self.stage_bytes += part.planes * part.plane_bytes
        rows = [x for x in self.parts if x.axis == self.row_axis]
        self.widens = any(x.access.widening for x in rows)
        words = [x for x in rows if x.is_misturned and x.access.dtype == DType.FLOAT32]
        self.has_rows_in_registers = self.widens or bool(words)
        self.transposed = [x for x in self.parts if x.is_misturned and x not in words]
        self.picked = self._picked()
        extents = {self.row_axis: self.rows, self.column_axis: self.product_columns}
        self.scale_tables = scale_tables(program, extents, self.column_axis)
        ends = (x.offset + x.size for x in self.scale_tables)
        self._scale_bytes = -(-max(ends, default=0) // WIDEST_ACCESS) * WIDEST_ACCESS
        self.transposers = _SPARE_WARPS if self.transposed else 0
        self.helpers = _SPARE_WARPS if self.picked or self.scale_tables else 0
        has_spare_warps = not (self.transposers or self.helpers)
        self.producers = geometry.producers(self.rows * self.columns, has_spare_warps)

    def _place_buffers(self, program: TileProgram, stored: list[Access], shared_bytes: int) -> None:
        """Share out shared memory. Stages come first, and the buffers for each warp's slabs get
        what is left."""
        config = self.config
        least = 2 if config.elastic else 1
        slabs = max(self.row_blocks * self.columns // self.slab_width * len(stored), 1)
        self.slab = slab_buffer(program, WARP_ROWS // 2, self.slab_width)
        sizes = (WARP_ROWS * self.slab_width * x.dtype.size for x in stored)
        self.buffer_bytes = max(sizes, default=self.slab.size)
        if config.storer == "bulk":
            self.buffer_bytes = sum(self.images.bytes(x.dtype) for x in program.outputs())
        one_each = CONSUMER_WARPS * self.buffer_bytes
        room = shared_bytes - _BOOKKEEPING_BYTES
        each = self.stage_bytes + self._scale_bytes
        self.stages = min(config.stages, (room - least * one_each) // each)
        if self.stages < 2:
            raise UnsupportedError(
                f"{len(program.products)} products do not fit in shared memory with {config};"
                " pin a smaller tile with config="
            )
        room -= self.stages * each
        # A divisor, so that each slab of a tile always goes through the same buffer.
        fitting = (x for x in range(1, slabs + 1) if slabs % x == 0 and x * one_each <= room)
        self.buffers = min(room // one_each, 4) if config.elastic else max(fitting, default=0)
        self.buffers_offset = self.stages * self.stage_bytes
        self._bookkeeping = self.buffers_offset + self.buffers * one_each
        self.shared_bytes = self._bookkeeping + _BOOKKEEPING_BYTES + self.stages * self._scale_bytes

    def _boxes(self, program: TileProgram, stored: list[Access]) -> list[tuple[Access, int, int]]:
        """Everything that TMA moves, with its box's width and rows."""
        boxes = [
            (
                x,
                size // x.operand.dtype.size,
                box if x.unit_axis == "k" else program.tile["k"] // planes,
            )
            for x, _, _, box, _, size, planes in self.parts
            if not x.operand.picked
        ]
        boxes += [(x, self._box_width(x), WARP_ROWS) for x in stored]
        height = self.slab_width if self.config.elastic else BLOCK_ROWS
        return boxes + [(x, self._box_width(x), height) for x in self.loaded]

    def top(self, block: Int | int, group: Int | int) -> Int:
        """The product's row, in the tile, at which one of a warpgroup's blocks starts."""
        return ((block * self.groups_in_team + group) * self.cluster + self.rank()) * BLOCK_ROWS

    def in_tile(self, axis: str, place: Int) -> Int:
        """The tile's row or column that one of the stage's holds."""
        if axis != self.row_axis or self.cluster == 1:
            return place
        return (place // BLOCK_ROWS * self.cluster + self.rank()) * BLOCK_ROWS + place % BLOCK_ROWS

    def scales(self, shared: Pointer, stage: Int) -> Pointer:
        return shared + (self._bookkeeping + _BOOKKEEPING_BYTES) + stage * self._scale_bytes

    def slab_bytes(self, access: Access) -> int:
        """The bytes of a matrix's slab, in all of a warpgroup."""
        return BLOCK_ROWS // self.row_width * self.slab_width * access.dtype.size

    @property
    def set_up_workspace(self) -> Workspace:
        """What the launch before writes: the counter of tiles, and a table's maps."""
        size = len(self.table_maps) * TENSOR_MAP_BYTES
        is_needed = size or self.config.claims
        return Workspace(per_problem=size, fixed=geometry.COUNTER_BYTES if is_needed else 0)

    def rank(self) -> Int:
        """The running block's place in its cluster."""
        return threads.block() % self.cluster

    def _part(self, access: Access, axis: str, depth: int) -> FactorBoxes:
        extent, box = self.rows if axis == self.row_axis else self.product_columns, BLOCK_ROWS
        if axis == self.column_axis and access.unit_axis == "k":
            box = geometry.column_box(self.config, extent)
        elif access.dtype.size == 1 and access.unit_axis != "k":
            box = ROW_BYTES
        size = depth * access.operand.dtype.bits // 8
        rows = min(size, ROW_BYTES), -(-size // ROW_BYTES)
        return FactorBoxes(access, axis, self.stage_bytes, box, -(-extent // box), *rows)

    def _picked(self) -> list[FactorBoxes]:
        parts = [x for x in self.parts if x.access.operand.picked]
        for access, axis, *_ in parts:
            is_shared = axis == self.column_axis and self.cluster > 1
            if is_shared or not (access.is_plain and geometry.is_pickable(access.operand)):
                raise UnsupportedError(f"{self.config} cannot pick {access.operand.name}'s rows")
        return parts

    def _loadable(self, program: TileProgram) -> list[Access]:
        if not self.config.loads_inputs:
            return []
        output = program.result.operand
        plain = [x for x in program.reads if x.is_plain and x.unit_axis == program.across]
        return [x for x in plain if geometry.is_loadable(x.operand, output)]

    def _load_what_fits(self, matrices: list[Access]) -> None:
        """Choose the matrices that pass through the ring. A team must see all its input steps
        arrive before it passes its turn, and so before it frees a stage."""
        pieces = self.row_blocks * self.columns // self.slab_width
        self.loaded: list[Access] = []
        self.piece_bytes = self.pieces_in_a_step = self.input_steps = 0
        for access in matrices:
            row_bytes = self._box_width(access) * access.dtype.size
            size = self.piece_bytes + self.slab_bytes(access)
            each = min(self.stage_bytes // (size * self.groups_in_team), pieces)
            fits = each and (self.teams == 1 or -(-pieces // each) < self.stages)
            if fits and row_bytes >= _NARROWEST_SWIZZLE:
                self.loaded.append(access)
                self.piece_bytes, self.pieces_in_a_step = size, each
                self.input_steps = -(-pieces // each)

    def _box_width(self, access: Access) -> int:
        """The width of a box of an output, or of a matrix that the epilogue reads."""
        if not self.config.elastic:
            return self.slab_width
        return min(BLOCK_ROWS // self.row_width, ROW_BYTES // access.dtype.size)

    def _slab_width(self, program: TileProgram, stored: list[Access], read: list[Access]) -> int:
        config = self.config
        if config.elastic:
            if len(stored) < len(program.writes) or any(x.dtype.size not in (2, 4) for x in stored):
                raise UnsupportedError(f"{config} writes only results of 16 or 32 bits")
            return min(_TRANSPOSED_SLAB, self.columns)
        if config.storer == "bulk":
            if any(x.access.unit_axis != program.across for x in program.writes):
                raise UnsupportedError(f"{config} writes only rows of adjacent elements")
            return self.images.width
        # The row storer takes half of a slab's rows at a time, and is the faster for long rows.
        widest = _LONGEST_STORED_ROW // self.groups_in_team >> (program.sums_count - 1).bit_length()
        if stored:
            widest = min(_WIDEST_SLAB, *(ROW_BYTES // x.dtype.size for x in stored + read))
            # What is to be reduced stays in float32, beside the slab's other results.
            if program.reductions and len(stored) > 1:
                widest = min(widest, _WIDEST_SLAB // 2)
        return gcd(self.columns, max(widest, program.output_block))

    def _side_by_side(self, program: TileProgram) -> list[Products]:
        """The sets of products that one wide wgmma takes, reading their common factor once. It
        needs like factors, which lie end to end in a stage."""
        products, wide = program.products, program.factors(self.column_axis)
        if (
            len({(x.dtype, x.unit_axis) for x in wide}) == 1
            and len(wide) == len(products)
            and len(program.factors(self.row_axis)) == 1
            and len(wide) * self.product_columns <= _WIDEST_WGMMA
            and not self.config.elastic
            and program.tile["k"] * wide[0].dtype.size == ROW_BYTES
        ):
            return [products]
        return [(product,) for product in products]

    def _promoted_columns(self, program: TileProgram) -> int:
        """How many columns of an fp8 step fit in registers beside the sums. Two take one."""
        room = 2 * (_MOST_SUMS_IN_A_THREAD - self.row_blocks * self.sums_in_a_block)
        whole = self.product_columns * len(self.side_by_side[0])
        promotes = program.products[0].factors[0].dtype in FP8 or self.config.scaled
        for columns in (whole, whole // 2) if promotes else (0,):
            if columns <= room:
                return columns
        raise UnsupportedError(
            f"the sums of {program.sums_count} products do not fit in registers with {self.config};"
            " pin a smaller tile with config="
        )

    def queue(self, shared: Pointer) -> Ring:
        records = shared + self._bookkeeping
        return Ring(QUEUE_SLOTS, RECORD_BYTES, records, records + QUEUE_SLOTS * RECORD_BYTES)

    def turn(self, shared: Pointer, team: Int | int) -> Barrier:
        return Barrier(self.queue(shared).barriers + (2 * QUEUE_SLOTS + team) * BARRIER_BYTES)

    def claims(self, shared: Pointer) -> Pointer:
        return self.turn(shared, CONSUMER_GROUPS).place

    def ring(self, shared: Pointer) -> Ring:
        barriers = self.claims(shared) + CLAIMS_BYTES
        return Ring(self.stages, self.stage_bytes, shared, barriers, self.transposers)


def _is_a_vector(access: Access) -> bool:
    is_a_matrix = "m" in access.axes and "n" in access.axes
    return geometry.is_held(access.operand) and not is_a_matrix


def _check_types(program: TileProgram, rows: str) -> None:
    def dtype_of(access: Access) -> DType:
        return access.dtype if access.widening else access.operand.dtype

    first = dtype_of(program.products[0].factors[0])
    for access in (x for product in program.products for x in product.factors):
        dtype = dtype_of(access)
        is_strict = dtype == DType.FLOAT32 and not program.allows_tf32
        if dtype not in first.partners or dtype not in TYPE_NAMES or is_strict:
            raise UnsupportedError(f"wgmma cannot multiply {first} by {dtype}")
        is_in_registers = rows in access.axes and dtype.size == 2 and access.unit_axis == "k"
        if access.widening and not is_in_registers:
            raise UnsupportedError("wgmma takes only its rows widened, to 16 bits and along k")
