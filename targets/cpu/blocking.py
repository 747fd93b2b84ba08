"""How a tile is cut into register tiles, and the scratch memory that takes."""

from dataclasses import dataclass
from math import prod

from gemmgen.model.dtypes import DType
from gemmgen.targets.chip import CpuChip

CACHE_LINE = 64
LISTED_AT_ONCE = 8
"""Addresses of cache lines."""
_LINES_PAST_THE_ACROSS_FACTOR = 768
STACK_BUDGET = 104 * 1024
"""IREE's worker threads have stacks of 128 KiB."""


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
    """A register tile is `rows` down and `vectors` across, and holds sums of `dtype`.

    Between steps, those that are `wide` are kept in twice as many bytes.
    """

    chip: CpuChip
    dtype: DType
    depth: int
    wide: bool = False

    @property
    def lanes(self) -> int:
        return self.chip.vector_bytes // self.dtype.size

    @property
    def rows(self) -> int:
        return self.chip.register_rows

    @property
    def vectors(self) -> int:
        return self.chip.register_vectors

    @property
    def columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def down_panels(self) -> Panels:
        # A power of two, so that packing moves whole vectors.
        return Panels(self.rows, 1 << (self.rows - 1).bit_length(), self.depth, self.dtype)

    @property
    def across_panels(self) -> Panels:
        return Panels(self.columns, self.columns, self.depth, self.dtype)

    @property
    def sum_bytes(self) -> int:
        return self.dtype.size * (2 if self.wide else 1)

    @property
    def register_bytes(self) -> int:
        """Of one register's sums, as they are kept between steps."""
        return self.lanes * self.sum_bytes

    @property
    def register_tile_bytes(self) -> int:
        return self.rows * self.columns * self.sum_bytes

    def sums_bytes(self, down: int, across: int) -> int:
        return -(-down // self.rows) * -(-across // self.columns) * self.register_tile_bytes

    def lines_ahead(self, across: int) -> int:
        """As many as stay in L2 until the next step, beside this one's."""
        return across * self.depth * self.dtype.size // CACHE_LINE + _LINES_PAST_THE_ACROSS_FACTOR

    def list_bytes(self, across: int) -> int:
        return 8 * (self.lines_ahead(across) + LISTED_AT_ONCE)

    def scratch_bytes(self, down: int, across: int, factors: tuple[int, int]) -> int:
        """The most that is needed, with so many `factors` down and across."""
        packed = self.down_panels.bytes_for(down), self.across_panels.bytes_for(across)
        sums = prod(factors) * (self.sums_bytes(down, across) + self.register_tile_bytes)
        return (
            factors[0] * packed[0]
            + factors[1] * packed[1]
            + sums
            + self.list_bytes(factors[1] * across)
        )
