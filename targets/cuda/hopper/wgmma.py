"""The wgmma atom: a warpgroup multiplies 64 rows by a tile's columns, from shared memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm

from gemmgen.dialects import vectors
from gemmgen.dialects.control import Variable
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model.dtypes import DType
from gemmgen.targets.cuda.fp8 import NAMES
from gemmgen.targets.cuda.hopper.shapes import BLOCK_ROWS, ROW_BYTES

WARP_ROWS = 16
RUN = 2
TYPE_NAMES = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16", DType.INT8: "s8", **NAMES}
_DEPTH_BYTES = 32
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

    def after(self, positions: Int | int) -> "SharedFactor":
        return replace(self, start=self.start + positions * ROW_BYTES)

    def descriptor(self, k: int) -> ir.Value:
        """Its fields count 16-byte units: the start, and the strides of blocks and of 8 rows."""
        block_stride = 1 if self.is_along_k else BLOCK_ROWS * ROW_BYTES // 16
        strides = _SWIZZLE_128 | (8 * ROW_BYTES // 16) << 32 | block_stride << 16
        shift = k * (self.dtype.size if self.is_along_k else ROW_BYTES) // 16
        return (((self.start.address(32) % 2**18 // 16) + shift).to(64) | strides).value


def places(lane: Int, top: Int | int, left: int, width: int) -> tuple[list[Int], Int, range]:
    """A thread's rows, first column, and the starts of its pairs, in a slab of its warp."""
    row = top + lane // 4
    return [row, row + 8], lane % 4 * RUN + left, range(0, width, 8)


class Sums:
    """One thread's share of 64 rows of sums.

    It holds rows lane // 4 and 8 below it of its warp's 16. Of every 8 columns it holds the
    pair at 2 * (lane % 4). Registers run through the pair, then the two rows, then the columns.
    """

    def __init__(self, initial: Sequence[ir.Value]) -> None:
        """With a value for each register."""
        self.columns, self._scalar = 2 * len(initial), initial[0].type
        self._type = ir.Type.parse(f"!llvm.struct<({', '.join(str(x.type) for x in initial)})>")
        self._registers = Variable(self._packed(initial))

    def accumulate(self, down: SharedFactor, across: SharedFactor, afresh: bool = False) -> None:
        """Start one step. `afresh`, its products replace the sums."""
        layout, scale, one = nvvm.MMALayout, nvvm.WGMMAScaleOut, nvvm.WGMMAScaleIn.one
        depth, registers = _DEPTH_BYTES // down.dtype.size, self._registers.get()
        for k in range(0, ROW_BYTES // down.dtype.size, depth):
            registers = nvvm.wgmma_mma_async(
                self._type,
                registers,
                down.descriptor(k),
                across.descriptor(k),
                ir.Attribute.parse(
                    f"#nvvm.shape<m = {BLOCK_ROWS}, n = {self.columns}, k = {depth}>"
                ),
                *(getattr(nvvm.WGMMATypes, TYPE_NAMES[x.dtype]) for x in (down, across)),
                nvvm.WGMMATypes.s32 if down.dtype == DType.INT8 else nvvm.WGMMATypes.f32,
                scale.zero if afresh and not k else scale.one,
                one,
                one,
                layout.row if down.is_along_k else layout.col,
                layout.col if across.is_along_k else layout.row,
            )
        self._registers.set(registers)

    def promote(
        self, partial: "Sums", down: SharedFactor, across: SharedFactor, done: Callable[[], None]
    ) -> None:
        """Add one step by way of `partial`, and call `done` once the factors have been read.

        With fp8, wgmma keeps only about 14 bits of its sums, and truncates.
        """
        totals = self._values()
        for left in range(0, self.columns, partial.columns):
            nvvm.wgmma_fence_aligned()
            partial.accumulate(down, across.after(left), afresh=True)
            nvvm.wgmma_commit_group_sync_aligned()
            nvvm.wgmma_wait_group_sync_aligned(0)
            if left + partial.columns == self.columns:
                done()
            step = list(map(_pinned, partial._values()))
            partial._registers.set(partial._packed(step))
            for number, value in enumerate(step, left // 2):
                totals[number] = _pinned(arith.addf(totals[number], value))
        self._registers.set(self._packed(totals))

    def slab(self, left: int, width: int, rows: Sequence[int]) -> ir.Value:
        """The thread's sums in these columns of some of its two rows, in the order of `places`."""
        numbers = [x for x in range(left // 2, (left + width) // 2) if x // RUN % 2 in rows]
        return vectors.from_lanes(self._values(numbers))

    def _values(self, numbers: Sequence[int] = ()) -> list[ir.Value]:
        registers, wanted = self._registers.get(), numbers or range(self.columns // 2)
        return [llvm.extractvalue(self._scalar, registers, [x]) for x in wanted]

    def _packed(self, values: Sequence[ir.Value]) -> ir.Value:
        registers = llvm.mlir_poison(self._type)
        for number, value in enumerate(values):
            registers = llvm.insertvalue(registers, value, [number])
        return registers


def _pinned(value: ir.Value) -> ir.Value:
    """LLVM does not know that wgmma runs on, and would move arithmetic past a wait."""
    return llvm.inline_asm(value.type, [value], "", "=f,0", has_side_effects=True)
