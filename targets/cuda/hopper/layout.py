"""How a tile is shared among warpgroups, and where everything lies in shared memory."""

from math import gcd

from gemmgen.dialects.values import Pointer
from gemmgen.model.config import HopperConfig
from gemmgen.model.dtypes import HALVES
from gemmgen.model.errors import UnsupportedError
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.chip import CudaChip
from gemmgen.targets.cuda.hopper.ring import BARRIER_BYTES, Ring
from gemmgen.targets.cuda.hopper.tensor_maps import box_maps
from gemmgen.targets.cuda.hopper.tile_queue import QUEUE_SLOTS, RECORD_BYTES
from gemmgen.targets.cuda.hopper.wgmma import BLOCK_ROWS, SWIZZLE_WIDTH, WARP_ROWS
from gemmgen.targets.cuda.threads import WARPGROUP, WARPS_IN_GROUP
from gemmgen.targets.gpu.row_storer import slab_buffer

CONSUMER_GROUPS = 2
CONSUMER_WARPS = CONSUMER_GROUPS * WARPS_IN_GROUP
_MOST_SUMS_IN_A_THREAD = 192
_BOOKKEEPING_BYTES = 1024
_LONGEST_STORED_ROW = 256


class Layout:
    """A team is the consumer warpgroups that work on one tile: both, or each on its own.

    A warpgroup holds `row_blocks` blocks of 64 rows. Each warp takes its 16 rows of a block
    through the epilogue in slabs of `slab_width` columns.
    """

    def __init__(self, program: TileProgram, config: HopperConfig, chip: CudaChip) -> None:
        self.teams = CONSUMER_GROUPS if config.consumers == "pingpong" else 1
        self.groups_in_team = CONSUMER_GROUPS // self.teams
        self.rows, self.columns = program.tile[program.down], program.tile[program.across]
        self.row_blocks = self.rows // self.groups_in_team // BLOCK_ROWS
        # The row storer takes half of a slab's rows at a time, and is the faster for long rows.
        widest = (
            _LONGEST_STORED_ROW // self.groups_in_team >> (len(program.products) - 1).bit_length()
        )
        self.slab_width = gcd(self.columns, SWIZZLE_WIDTH if config.storer == "tma" else widest)
        _check_fits(program, config, self.rows * self.columns // self.groups_in_team)

        boxes: list[tuple[Access, int, int]] = []
        self.factor_offsets: dict[Access, int] = {}
        self.stage_bytes = 0
        for axis in (program.down, program.across):
            for access in program.factors(axis):
                rows = program.tile[axis if access.unit_axis == "k" else "k"]
                boxes.append((access, SWIZZLE_WIDTH, rows))
                self.factor_offsets[access] = self.stage_bytes
                self.stage_bytes += (
                    program.tile[axis] * program.tile["k"] * access.operand.dtype.size
                )
        stored = [write.access for write in program.writes if config.storer == "tma"]
        self.maps = box_maps(boxes + [(access, self.slab_width, WARP_ROWS) for access in stored])

        # Stages come first, given two buffers for each warp's slabs. Buffers get what is left.
        slabs = self.row_blocks * self.columns // self.slab_width * len(stored) or 1
        self.slab = slab_buffer(program, WARP_ROWS // 2, self.slab_width)
        self.buffer_bytes = self.maps[stored[0]].box_bytes if stored else self.slab.size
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

    def queue(self, shared: Pointer) -> Ring:
        records = shared + self._bookkeeping
        return Ring(QUEUE_SLOTS, RECORD_BYTES, records, records + QUEUE_SLOTS * RECORD_BYTES)

    def turns(self, shared: Pointer) -> Pointer:
        """A barrier for each team."""
        return self.queue(shared).barriers + 2 * QUEUE_SLOTS * BARRIER_BYTES

    def ring(self, shared: Pointer) -> Ring:
        barriers = self.turns(shared) + CONSUMER_GROUPS * BARRIER_BYTES
        return Ring(self.stages, self.stage_bytes, shared, barriers)


def _check_fits(program: TileProgram, config: HopperConfig, sums_in_group: int) -> None:
    for product in program.products:
        dtypes = {access.operand.dtype for access in product.factors}
        if len(dtypes) > 1 or not dtypes <= set(HALVES):
            raise UnsupportedError(f"wgmma cannot multiply {' by '.join(sorted(dtypes))}")
    if len(program.products) * sums_in_group // WARPGROUP > _MOST_SUMS_IN_A_THREAD:
        raise UnsupportedError(
            f"the sums of {len(program.products)} products do not fit in registers with {config};"
            " pin a smaller tile with config="
        )
