"""How a tile is shared among warps, and where its factors lie in shared memory."""

from math import prod

from gemmgen.model import fields
from gemmgen.model.config import StagedConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.passes.tile_program import Access, Scale, TileProgram
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.finishing import tile_sums
from gemmgen.targets.gpu.fma_atom import FmaAtom
from gemmgen.targets.gpu.hardware import Hardware, SwizzledAtom
from gemmgen.targets.gpu.panel import Panel
from gemmgen.targets.gpu.row_storer import slab_buffer
from gemmgen.targets.gpu.staged.banks import first_write, spread_over_banks
from gemmgen.targets.gpu.staged.geometry import occupancy, room, threads
from gemmgen.targets.parts.widening import side_along

_MOST_BYTES_SUMMED_APART = 64
_FEWEST_CODES = 8  # In a thread's run: a word of the narrowest.


def side_of(read: Access, axis: str) -> int:
    """How many of an access's positions along a loop share a stored element, at most."""
    dimension, side = read.axes.index(axis), side_along(read, axis)
    return min(side, 1) if any(x.steps[dimension] != 1 for x in read.slices) else side


class StagedLayout:
    """A program's shared memory: a ring of stages with a panel for each factor, and two buffers of
    any `scales`. After the last step, it holds slabs.

    `share` is a warp's part of the tile by axis, and `sums` is the whole tile's.
    """

    def __init__(self, program: TileProgram, config: StagedConfig, hardware: Hardware) -> None:
        self.config, self.hardware, chip = config, hardware, hardware.chip
        tile, axes = program.tile, (program.down, program.across)
        dtypes = [sorted({x.stored.dtype for x in program.factors(axis)}) for axis in axes]
        every = sorted({*dtypes[0], *dtypes[1]})
        dtype = max(dtypes[0][0], dtypes[1][0], key=lambda x: x.parts)
        is_uniform = len(dtypes[0]) == len(dtypes[1]) == 1
        is_uniform &= all(x.real in dtype.real.partners for x in every)
        totals = DType.FLOAT32 if config.scaled else DType.INT64
        self.step_sums = dtype.sums.real
        is_widened = (dtype, program.sums_dtype) == (DType.INT8, totals)
        if not is_uniform or not (is_widened or self.step_sums == program.sums_dtype):
            raise UnsupportedError(f"no atom sums {' by '.join(every)} in {program.sums_dtype}")
        self.warps = prod(config.warps)
        self.threads = threads(config, chip)
        self.share = {axis: tile[axis] // x for axis, x in zip(axes, config.warps, strict=True)}
        self.atom = hardware.atom(program, dtype, self.share[program.across])

        self.panels: dict[Access, tuple[Panel, int]] = {}
        self.stage_bytes = 0
        for axis in axes:
            sizes = {axis: tile[axis] * program.width(axis), "k": tile["k"]}
            for access in program.stored_factors(axis):
                panel = self.atom.panel(axis, sizes, access.dtype, access.unit_axis)
                if isinstance(chip, RocmChip) or not panel.padding_bytes:
                    assert isinstance(self.atom, SwizzledAtom)
                    lanes = range(chip.warp_size)
                    reads = [self.atom.first_read(panel, axis == program.down, x) for x in lanes]
                    writes = [first_write(panel, access, self.run(access, panel), x) for x in lanes]
                    panel = spread_over_banks(panel, reads, writes, chip)
                self.panels[access] = panel, self.stage_bytes
                self.stage_bytes += panel.size
        self.scales: dict[Scale, int] = {}
        self.scales_bytes = 0
        for scale in dict.fromkeys(x for product in program.products for x in product.scales):
            self.scales[scale] = self.scales_bytes
            self.scales_bytes += tile[scale.axis] * program.width(scale.axis) * DType.FLOAT32.size
        most = room(config, chip)
        self.stages = min(config.stages, (most - 2 * self.scales_bytes) // self.stage_bytes)
        self.ring_bytes = self.stages * self.stage_bytes
        self.slab = slab_buffer(
            program, self.atom.rows * self.atom.turns[0], self.share[program.across]
        )
        self.shared_bytes = max(
            self.ring_bytes + 2 * self.scales_bytes, self.warps * self.slab.size
        )
        if self.stages < 2 or self.shared_bytes > most:
            raise UnsupportedError(
                f"{len(program.products)} products do not fit in shared memory with {config};"
                " pin a smaller tile with config="
            )
        self.sums = tile_sums(program)
        # A sliced sum is long, and FMA rounds at every term. Small tiles have registers to spare.
        self.sums_steps_apart = self.atom.sums_steps_apart or (
            config.sliced
            and isinstance(self.atom, FmaAtom)
            and self.sums.size <= self.threads * _MOST_BYTES_SUMMED_APART
        )
        self.residents = occupancy(config, chip, self.sums.size, self.shared_bytes)

    @property
    def copies_ahead(self) -> bool:
        """Whether steps go straight to shared memory, and not through registers."""
        widens = any(x.widening for x in self.panels)
        return self.hardware.chip.copies_ahead and not (self.config.buffered or widens)

    def is_direct(self, access: Access) -> bool:
        """Whether a factor can pass the registers by, where steps would go through them."""
        panel, _ = self.panels[access]
        is_as_stored = not access.widening and panel.dtype == access.dtype
        return (
            self.hardware.chip.loads_to_shared
            and is_as_stored
            and access.unit_axis == panel.inner
            and self.is_aligned(access)
            and not ("k" in access.picked or panel.padding_bytes)
            and panel.size % (self.threads * WIDEST_ACCESS) == 0
        )

    def run(self, access: Access, panel: Panel) -> int:
        """How many adjacent elements of a factor a thread takes through its registers."""
        if not (axis := access.unit_axis):
            return 1
        longest = WIDEST_ACCESS * 8 // access.operand.dtype.bits
        if not access.widening:
            return longest
        # Each scale of a run waits in a register of its own.
        is_scaled_singly = any(side_of(x, axis) == 1 for x in access.widening.blocked)
        even = 0 if is_scaled_singly else prod(panel.sizes.values()) // self.threads
        return min(max(even, _FEWEST_CODES), longest, panel.sizes[axis])

    def is_aligned(self, access: Access) -> bool:
        """Whether a factor's rows are made of widest loads."""
        is_whole = max(self.alignment(access), access.dtype.size) >= WIDEST_ACCESS
        return is_whole and bool(access.unit_axis)

    def alignment(self, access: Access) -> int:
        """The bytes on which a factor's rows start: 1 if an edit cuts them, or swaps operands."""
        known = dict(zip("ab", self.config.alignments, strict=True))
        known |= {fields.repacked(name): x for name, x in known.items()}
        return 1 if access.unit_axis in access.trimmed else known.get(access.operand.name, 1)
