"""How a tile is shared among warps, and where its factors lie in shared memory."""

from gemmgen.model import fields
from gemmgen.model.config import StagedConfig
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import UnsupportedError
from gemmgen.passes.tile_program import Access, TileProgram
from gemmgen.targets.chip import RocmChip
from gemmgen.targets.gpu.finishing import tile_sums
from gemmgen.targets.gpu.fma_atom import FmaAtom
from gemmgen.targets.gpu.hardware import Hardware, SwizzledAtom
from gemmgen.targets.gpu.panel import Panel
from gemmgen.targets.gpu.row_storer import slab_buffer
from gemmgen.targets.gpu.staged.banks import first_write, spread_over_banks
from gemmgen.targets.gpu.staged.geometry import occupancy, threads

_MOST_BYTES_SUMMED_APART = 64


class StagedLayout:
    """A program's shared memory: stages with a panel for each factor, and after those, slabs.

    `share` is a warp's part of the tile by axis, and `sums` is the whole tile's.
    """

    def __init__(self, program: TileProgram, config: StagedConfig, hardware: Hardware) -> None:
        self.config, self.hardware = config, hardware
        tile, axes = program.tile, (program.down, program.across)
        dtypes = [sorted({x.operand.dtype for x in program.factors(axis)}) for axis in axes]
        dtype, every = dtypes[0][0], sorted({*dtypes[0], *dtypes[1]})
        is_uniform = len(dtypes[0]) == len(dtypes[1]) == 1 and dtypes[1][0] in dtype.partners
        is_wide = (dtype, program.sums_dtype) == (DType.INT8, DType.INT64)
        if not is_uniform or not (is_wide or dtype.sums.real == program.sums_dtype):
            raise UnsupportedError(f"no atom sums {' by '.join(every)} in {program.sums_dtype}")
        self.atom, chip = hardware.atom(program, dtype), hardware.chip
        self.warps = config.warps[0] * config.warps[1]
        self.threads = threads(config, chip)
        self.share = {axis: tile[axis] // x for axis, x in zip(axes, config.warps, strict=True)}

        self.panels: dict[Access, tuple[Panel, int]] = {}
        self.stage_bytes = 0
        for axis in axes:
            sizes = {axis: tile[axis] * program.width(axis), "k": tile["k"]}
            for access in program.stored_factors(axis):
                panel = self.atom.panel(axis, sizes, access.dtype, access.unit_axis)
                if isinstance(chip, RocmChip):
                    assert isinstance(self.atom, SwizzledAtom)
                    lanes = range(chip.warp_size)
                    reads = [self.atom.first_read(panel, axis == program.down, x) for x in lanes]
                    writes = [first_write(panel, access, x) for x in lanes]
                    panel = spread_over_banks(panel, reads, writes, chip)
                self.panels[access] = panel, self.stage_bytes
                self.stage_bytes += panel.size
        self.stages = min(config.stages, chip.shared_bytes // self.stage_bytes)
        self.slab = slab_buffer(
            program, self.atom.rows * self.atom.turns[0], self.share[program.across]
        )
        self.shared_bytes = max(self.stages * self.stage_bytes, self.warps * self.slab.size)
        if self.stages < 2 or self.shared_bytes > chip.shared_bytes:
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

    def alignment(self, access: Access) -> int:
        """The bytes on which a factor's rows start: 1 if an edit cuts them, or swaps operands."""
        known = dict(zip("ab", self.config.alignments, strict=True))
        known |= {fields.repacked(name): x for name, x in known.items()}
        return 1 if access.unit_axis in access.trimmed else known.get(access.operand.name, 1)
