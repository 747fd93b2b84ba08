"""The wgmma atom: a warpgroup multiplies 64 rows by a tile's columns, from shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType

BLOCK_ROWS = 64
WARP_ROWS = 16
SWIZZLE_WIDTH = 64
"""The 16-bit elements in a row of the 128-byte swizzle."""
_DEPTH = 16
_ROW_BYTES = 128
_SWIZZLE_128 = 1 << 62


@dataclass(frozen=True)
class SharedFactor:
    """One k step of a factor, as TMA leaves it.

    Either each 128-byte row holds the step's k, or each block of 64 along the output axis is
    64 such rows, one for each k.
    """

    start: Pointer
    dtype: DType
    is_along_k: bool

    def descriptor(self, k: int) -> ir.Value:
        """Its fields count 16-byte units: the start, and the strides of blocks and of 8 rows."""
        block_stride = 1 if self.is_along_k else BLOCK_ROWS * _ROW_BYTES // 16
        strides = _SWIZZLE_128 | (8 * _ROW_BYTES // 16) << 32 | block_stride << 16
        shift = k * (self.dtype.size if self.is_along_k else _ROW_BYTES) // 16
        return (((self.start.address(32) % 2**18 // 16) + shift).to(64) | strides).value


class Sums:
    """One thread's share of 64 rows of float32 sums.

    It holds rows lane // 4 and 8 below it of its warp's 16. Of every 8 columns it holds the
    pair at 2 * (lane % 4). Registers run through the pair, then the two rows, then the columns.
    """

    RUN = 2

    def __init__(self, columns: int, initial: ir.Value) -> None:
        self._columns = columns
        count = columns // 2
        self._type = ir.Type.parse(f"!llvm.struct<({', '.join(['f32'] * count)})>")
        registers = llvm.mlir_poison(self._type)
        for number in range(count):
            registers = llvm.insertvalue(registers, initial, [number])
        self._registers = Variable(registers)

    def accumulate(self, down: SharedFactor, across: SharedFactor, depth: int) -> None:
        layout, one = nvvm.MMALayout, nvvm.WGMMAScaleIn.one
        factor_type = getattr(nvvm.WGMMATypes, str(types.element(down.dtype)))
        registers = self._registers.get()
        for k in range(0, depth, _DEPTH):
            registers = nvvm.wgmma_mma_async(
                self._type,
                registers,
                down.descriptor(k),
                across.descriptor(k),
                ir.Attribute.parse(
                    f"#nvvm.shape<m = {BLOCK_ROWS}, n = {self._columns}, k = {_DEPTH}>"
                ),
                factor_type,
                factor_type,
                nvvm.WGMMATypes.f32,
                nvvm.WGMMAScaleOut.one,
                one,
                one,
                layout.row if down.is_along_k else layout.col,
                layout.col if across.is_along_k else layout.row,
            )
        self._registers.set(registers)

    def slab(self, left: int, width: int, rows: Sequence[int] = (0, 1)) -> ir.Value:
        """The thread's sums in these columns of its two rows, in the order of `places`."""
        registers, scalar = self._registers.get(), types.element(DType.FLOAT32)
        numbers = [x for x in range(left // 2, (left + width) // 2) if x // self.RUN % 2 in rows]
        return vectors.from_lanes([llvm.extractvalue(scalar, registers, [x]) for x in numbers])

    @staticmethod
    def places(lane: Int, top: Int | int, left: int, width: int) -> tuple[list[Int], Int, range]:
        """A thread's rows, first column, and the starts of its pairs, in a slab of its warp."""
        row = top + lane // 4
        return [row, row + 8], lane % 4 * Sums.RUN + left, range(0, width, 8)
