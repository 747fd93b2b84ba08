"""Widens a stage's codes into the registers from which wgmma takes its rows."""

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer, i32
from gemmgen.passes.tile_program import Expression, leaves_of
from gemmgen.targets.cuda.hopper.geometry import ROW_BYTES, UNIT_BYTES
from gemmgen.targets.cuda.hopper.layout import FactorBoxes, HopperLayout
from gemmgen.targets.cuda.hopper.wgmma import LANES_IN_A_ROW, RUN, WARP_ROWS, pinned
from gemmgen.targets.cuda.prmt import permuted
from gemmgen.targets.cuda.threads import WARPS_IN_GROUP, Warp
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.widening import computed, unpacked

_DEPTH = 16  # Of one wgmma.
_OWN_DEPTHS = 0, 1, 8, 9  # A thread's, from twice its place among the four lanes of a row.


class WidenedRows:
    """One thread's two rows of a block, which starts at row `top` of the stage.

    The other factor is read in order from shared memory, so the codes cannot be taken in any
    cheaper order: a thread needs one pair of every eight.
    """

    def __init__(
        self,
        tile: Scope,
        layout: HopperLayout,
        shared: Pointer,
        warp: Warp,
        part: FactorBoxes,
        stage: Int,
        top: Int,
    ) -> None:
        assert part.access.widening
        self._tile, self._part, self._widening = tile, part, part.access.widening
        self._shared, self._scales = shared, layout.scales(shared, stage)
        reads = {*leaves_of(self._widening.value)}
        self._tables = [x for x in layout.scale_tables if reads >= {*x.reads}]
        self._member = warp.lane() % LANES_IN_A_ROW
        self._row = top + warp.number % WARPS_IN_GROUP * WARP_ROWS + warp.lane() // LANES_IN_A_ROW
        start = self._row * part.row_bytes
        swizzle = start // ROW_BYTES % (part.row_bytes // UNIT_BYTES) * UNIT_BYTES
        self._start = stage * layout.stage_bytes + (start + swizzle + part.offset)

    def words(self, k: Int | int, length: int, inside: Int | None) -> list[ir.Value]:
        """The registers for `length` of the step from `k` on, of which only so much may be
        `inside`."""
        rows = [self._row_of(below, k, length, inside) for below in (0, WARP_ROWS // 2)]
        return [pinned(vectors.lane(x, i)) for i in range(length // _DEPTH * 2) for x in rows]

    def _row_of(self, below: int, k: Int | int, length: int, inside: Int | None) -> ir.Value:
        depths = [first + x for first in range(0, length, _DEPTH) for x in _OWN_DEPTHS]
        given: dict[Expression, ir.Value] = {self._widening.codes: self._codes(below, k, length)}
        for table in self._tables:
            count = max(1, length // table.chunk)
            loaded = table.load(self._scales, self._row + below, k // table.chunk, count)
            given[table.value] = vectors.lanes_of(loaded, [x // table.chunk for x in depths])
        values = computed(self._tile, self._widening.value, len(depths), given)
        if inside is not None:
            # TMA's zeros past k are only codes, and may widen to infinity.
            room = vectors.splat(i32(inside - self._member * RUN), len(depths))
            is_inside = Number(vectors.from_lanes(list(map(i32, depths)))) < Number(room)
            values = arith.select(is_inside.value, values, Number(values).like(0).value)
        return vector.bitcast(types.lanes(len(depths) // RUN, types.integer(32)), values)

    def _codes(self, below: int, k: Int | int, length: int) -> ir.Value:
        part, bits = self._part, self._widening.codes.dtype.bits
        first, shorts = k * bits // 8, list[ir.Value]()
        for byte in (first + x for x in range(0, length * bits // 8, UNIT_BYTES)):
            further = byte // part.row_bytes * part.plane_bytes + below * part.row_bytes
            unit = self._shared + (self._start ^ byte % part.row_bytes) + further
            if bits == 8:
                own = unit + self._member * RUN
                shorts += [(own + x).load(types.integer(16), RUN) for x in (0, UNIT_BYTES // 2)]
                continue
            words = unit.load(types.lanes(4, types.integer(32)), UNIT_BYTES)
            for i in (0, 2):
                low, high = (Int(vectors.lane(words, x)) for x in (i, i + 1))
                shorts.append(permuted(low, high, self._member * 0x11 + 0x40).to(16).value)
        type_ = types.lanes(2 * len(shorts), types.integer(8))
        bytes_ = vector.bitcast(type_, vectors.from_lanes(shorts))
        return bytes_ if bits == 8 else unpacked(bytes_)
