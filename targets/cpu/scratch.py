"""A worker's memory for one tile."""

from gemmgen.model.config import Config
from gemmgen.model.dtypes import INTEGERS, DType
from gemmgen.passes.tile_program import TileProgram
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.atoms import ATOMS, Atom
from gemmgen.targets.cpu.geometry import CACHE_LINE, Blocking


def atom_for(program: TileProgram, config: Config) -> Atom | None:
    """The configuration's atom, unless edited IR multiplies what that cannot."""
    atom = ATOMS.get(getattr(config, "atom", ""))
    factors = [x for product in program.products for x in product.factors]
    fits = atom and all(x.dtype == atom.dtype and not x.widening for x in factors)
    return atom if atom and fits and program.sums_dtype == atom.dtype.sums else None


class Scratch:
    """Where a worker keeps each packed factor, and each product's sums between k steps.

    With no atom, int8 is packed as float32, which multiplies faster than int32 does.
    """

    def __init__(self, program: TileProgram, chip: CpuChip, atom: Atom | None) -> None:
        sums = program.sums_dtype
        dtype = DType.FLOAT32 if sums in INTEGERS else sums
        blocking = Blocking(chip, dtype, program.tile["k"], sums == DType.INT64, atom)
        self.blocking = blocking
        self.size = 0
        down, across = program.tile[program.down], program.tile[program.across]
        self.packed = {
            access: self._reserve(blocking.across_panels.bytes_for(across))
            for access in program.factors(program.across)
        }
        downs = program.factors(program.down)
        self.has_bands = blocking.has_tiles and all(x.stored.unit_axis == "k" for x in downs)
        """Whether the down factor is packed a register tile's rows at a time."""
        self.packed_rows = blocking.rows if self.has_bands else down
        for access in downs:
            # Rows that are contiguous along k are broadcast from where they lie.
            is_plain = access.dtype == dtype and not (access.operand.taken or access.widening)
            if access.stored.unit_axis != "k" or not is_plain:
                self.packed[access] = self._reserve(blocking.down_bytes(self.packed_rows))
        self.sums = [self._reserve(blocking.sums_bytes(down, across)) for _ in program.products]
        # A register tile of each product's initial value, so that a first step is like any other.
        self.initial = [self._reserve(blocking.register_tile_bytes) for _ in program.products]
        columns = across * len(program.factors(program.across))
        self.lines = self._reserve(blocking.list_bytes(columns))
        self.capacity = blocking.lines_ahead(columns)

    def _reserve(self, size: int) -> int:
        start = self.size
        self.size += -(-size // CACHE_LINE) * CACHE_LINE
        return start
