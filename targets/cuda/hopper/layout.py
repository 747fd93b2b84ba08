"""How a tile is shared among warpgroups, and where everything lies in shared memory."""

from math import gcd

from gemmgen.dialects.values import Pointer
from gemmgen.model.config import HopperConfig
from gemmgen.model.dtypes import FP8
from gemmgen.model.errors import UnsupportedError
from gemmgen.passes.tile_program import Access, Product, TileProgram
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda.hopper.ring import BARRIER_BYTES, Ring
from gemmgen.targets.cuda.hopper.shapes import BLOCK_ROWS, MOST_SUMS_IN_A_THREAD, ROW_BYTES
from gemmgen.targets.cuda.hopper.tensor_maps import box_maps
from gemmgen.targets.cuda.hopper.tile_queue import QUEUE_SLOTS, RECORD_BYTES
from gemmgen.targets.cuda.hopper.wgmma import TYPE_NAMES, WARP_ROWS
from gemmgen.targets.cuda.threads import WARPS_IN_GROUP
from gemmgen.targets.gpu.row_storer import slab_buffer

CONSUMER_GROUPS = 2
CONSUMER_WARPS = CONSUMER_GROUPS * WARPS_IN_GROUP
_BOOKKEEPING_BYTES = 1024
_LONGEST_STORED_ROW = 256
_WIDEST_SLAB = 64
_WIDEST_WGMMA = 256


class Layout:
    """A team is the consumer warpgroups that work on one tile: both, or each on its own.

    A warpgroup holds `row_blocks` blocks of 64 rows. One wgmma takes all the products that lie
    `side_by_side`, and with fp8 `promoted_columns` of them at a time. Each warp takes its 16 rows
    of a block through the epilogue in slabs of `slab_width` columns.
    """

    def __init__(self, program: TileProgram, config: HopperConfig, chip: CudaChip) -> None:
        _check_types(program)
        self.teams = CONSUMER_GROUPS if config.consumers == "pingpong" else 1
        self.groups_in_team = CONSUMER_GROUPS // self.teams
        self.rows, self.columns = program.tile[program.down], program.tile[program.across]
        self.row_blocks = self.rows // self.groups_in_team // BLOCK_ROWS
        self.product_columns = self.columns * program.width(program.across)
        self.side_by_side = _side_by_side(program, self.product_columns)
        self.promoted_columns = self._promoted_columns(program, config)
        # The row storer takes half of a slab's rows at a time, and is the faster for long rows.
        widest = _LONGEST_STORED_ROW // self.groups_in_team >> (program.sums_count - 1).bit_length()
        stored = [write.access for write in program.writes if config.storer == "tma"]
        if stored:
            widest = min(_WIDEST_SLAB, *(ROW_BYTES // x.dtype.size for x in stored))
        self.slab_width = gcd(self.columns, widest)

        boxes: list[tuple[Access, int, int]] = []
        self.factor_offsets: dict[Access, int] = {}
        self.stage_bytes = 0
        for axis in (program.down, program.across):
            for access in program.factors(axis):
                extent = program.tile[axis] * program.width(axis)
                rows = extent if access.unit_axis == "k" else program.tile["k"]
                boxes.append((access, ROW_BYTES // access.dtype.size, rows))
                self.factor_offsets[access] = self.stage_bytes
                self.stage_bytes += extent * ROW_BYTES
        self.maps = box_maps(boxes + [(access, self.slab_width, WARP_ROWS) for access in stored])

        # Stages come first, given two buffers for each warp's slabs. Buffers get what is left.
        slabs = self.row_blocks * self.columns // self.slab_width * len(stored) or 1
        self.slab = slab_buffer(program, WARP_ROWS // 2, self.slab_width)
        self.buffer_bytes = max((self.maps[x].box_bytes for x in stored), default=self.slab.size)
        one_each = CONSUMER_WARPS * self.buffer_bytes
        room = chip.shared_bytes - _BOOKKEEPING_BYTES
        self.stages = min(config.stages, (room - min(slabs, 2) * one_each) // self.stage_bytes)
        room -= self.stages * self.stage_bytes
        # A divisor, so that each slab of a tile always goes through the same buffer.
        fitting = (x for x in range(1, slabs + 1) if slabs % x == 0 and x * one_each <= room)
        self.buffers = max(fitting, default=0)
        self.buffers_offset = self.stages * self.stage_bytes
        self._bookkeeping = self.buffers_offset + self.buffers * one_each
        self.shared_bytes = self._bookkeeping + _BOOKKEEPING_BYTES

    def _promoted_columns(self, program: TileProgram, config: HopperConfig) -> int:
        """As many as the registers hold beside the sums. A thread has one for every two."""
        room = 2 * MOST_SUMS_IN_A_THREAD - self.row_blocks * self.columns * program.sums_count
        whole = self.product_columns * len(self.side_by_side[0])
        is_fp8 = program.products[0].factors[0].dtype in FP8
        for columns in (whole, whole // 2) if is_fp8 else (0,):
            if columns <= room:
                return columns
        raise UnsupportedError(
            f"the sums of {program.sums_count} products do not fit in registers with {config};"
            " pin a smaller tile with config="
        )

    def queue(self, shared: Pointer) -> Ring:
        records = shared + self._bookkeeping
        return Ring(QUEUE_SLOTS, RECORD_BYTES, records, records + QUEUE_SLOTS * RECORD_BYTES)

    def turns(self, shared: Pointer) -> Pointer:
        """A barrier for each team."""
        return self.queue(shared).barriers + 2 * QUEUE_SLOTS * BARRIER_BYTES

    def ring(self, shared: Pointer) -> Ring:
        barriers = self.turns(shared) + CONSUMER_GROUPS * BARRIER_BYTES
        return Ring(self.stages, self.stage_bytes, shared, barriers)


def _check_types(program: TileProgram) -> None:
    first = program.products[0].factors[0].operand.dtype
    for access in (x for product in program.products for x in product.factors):
        dtype = access.operand.dtype
        if dtype not in first.partners or dtype not in TYPE_NAMES:
            raise UnsupportedError(f"wgmma cannot multiply {first} by {dtype}")
        if dtype.size == 1 and access.unit_axis != "k":
            raise UnsupportedError(f"wgmma takes {dtype} only in rows that run along k")


def _side_by_side(program: TileProgram, columns: int) -> list[tuple[Product, ...]]:
    """Like factors lie end to end in a stage. One wide wgmma reads their common factor once."""
    products, across = program.products, program.factors(program.across)
    is_alike = len({(x.dtype, x.unit_axis) for x in across}) == 1 and len(across) == len(products)
    if (
        is_alike
        and len(program.factors(program.down)) == 1
        and len(across) * columns <= _WIDEST_WGMMA
    ):
        return [products]
    return [(product,) for product in products]
