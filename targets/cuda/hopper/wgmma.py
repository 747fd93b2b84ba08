"""The wgmma atom: a warpgroup multiplies 64 rows by a tile's columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, nvvm

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable
from gemmgen.dialects.values import Int, Pointer, opaque
from gemmgen.model.dtypes import HALVES, DType
from gemmgen.targets.cuda.fp8 import NAMES
from gemmgen.targets.cuda.hopper.geometry import BLOCK_ROWS, DEPTH_BYTES, ROW_BYTES, UNIT_BYTES

WARP_ROWS = 16
RUN, LANES_IN_A_ROW = 2, 4
TYPE_NAMES = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16", DType.FLOAT32: "tf32", DType.INT8: "s8"}
TYPE_NAMES |= NAMES
SQUARE = ROW_BYTES // DType.FLOAT32.size
"""TMA leaves TF32 that does not run along k in squares of this side, with a row for each k."""
SQUARE_BYTES = SQUARE * ROW_BYTES
_SWIZZLE_128 = 1 << 30


@dataclass(frozen=True)
class SharedFactor:
    """One k step of a factor, as TMA leaves it. `start` counts 16-byte units.

    Either each 128-byte row holds the step's k, or each block of 64 along the output axis is
    64 such rows, one for each k.
    """

    start: Int
    dtype: DType
    is_along_k: bool
    part: range | None = None
    """The depths of the wgmmas that take it, if not all of the step's do."""

    @staticmethod
    def at(place: Pointer, dtype: DType, is_along_k: bool) -> "SharedFactor":
        # The bits above name the block in its cluster.
        return SharedFactor(place.address(32) % 2**18 // UNIT_BYTES, dtype, is_along_k)

    def after(self, positions: Int | int) -> "SharedFactor":
        return replace(self, start=self.start + positions * (ROW_BYTES // UNIT_BYTES))

    def describe(self, register: str, start: str, k: int) -> str:
        """PTX that makes its descriptor: the start, and the strides of blocks and of 8 rows."""
        block_stride = 1 if self.is_along_k else BLOCK_ROWS * ROW_BYTES // UNIT_BYTES
        shift = k * (self.dtype.size if self.is_along_k else ROW_BYTES) // UNIT_BYTES
        return (
            f"add.u32 low, {start}, {shift + (block_stride << 16)};"
            f" mov.b64 {register}, {{low, {_SWIZZLE_128 | 8 * ROW_BYTES // UNIT_BYTES}}};"
        )

    def operands(self) -> list[ir.Value]:
        return [self.start.value]

    @property
    def depths(self) -> range:
        return self.part or range(0, ROW_BYTES // self.dtype.size, DEPTH_BYTES // self.dtype.size)

    def deeper(self, k: Int) -> "SharedFactor":
        size = self.dtype.size if self.is_along_k else ROW_BYTES
        return replace(self, start=self.start + k * size // UNIT_BYTES)


@dataclass(frozen=True)
class RegisterFactor:
    """Part of a step along wgmma's rows. A thread has four words for each of the `depths`: word
    lane % 4 of its two rows, and again 4 words further on."""

    words: Sequence[ir.Value]
    depths: range
    dtype: DType = DType.FLOAT32

    @staticmethod
    def load(squares: Pointer, row: Int, lane: Int, depths: range) -> "RegisterFactor":
        """Read the thread's `row`, and the one 8 below it, from a TF32 factor's squares."""
        # Half of the lanes take their further k first, or all would crowd into half of the banks.
        is_swapped, size, word = lane >= 16, DType.FLOAT32.size, types.integer(32)
        k, byte = lane % LANES_IN_A_ROW + lane // 16 * 4, row % SQUARE * size
        offset = row // SQUARE * SQUARE_BYTES + k * ROW_BYTES + (byte ^ k * UNIT_BYTES)
        further, below = 4 * (ROW_BYTES + UNIT_BYTES), 8 * size
        starts = [[squares + (offset ^ (x + y)) for y in (0, below)] for x in (0, further)]
        words: list[Int] = []
        for depth in depths:
            first, second = (
                [Int((x + depth * ROW_BYTES).load(word, size)) for x in y] for y in starts
            )
            words += map(is_swapped.select, second + first, first + second)
        return RegisterFactor([pinned(x.value) for x in words], depths)

    def operands(self) -> list[ir.Value]:
        return list(self.words)


Rows = SharedFactor | RegisterFactor


def places(lane: Int, top: Int | int, left: int, width: int) -> tuple[list[Int], Int, range]:
    """A thread's rows, first column, and the starts of its pairs, in a slab of its warp."""
    row = top + lane // 4
    return [row, row + 8], lane % 4 * RUN + left, range(0, width, 8)


class Accumulator:
    """One thread's share of 64 rows of sums.

    It holds rows lane // 4 and 8 below it of its warp's 16. Of every 8 columns it holds the
    pair at 2 * (lane % 4). Registers run through the pair, then the two rows, then the columns.
    """

    def __init__(self, initial: Sequence[ir.Value]) -> None:
        """Start from the `initial` value of each register."""
        self.columns, self._scalar = 2 * len(initial), initial[0].type
        self._registers = list(map(Variable, initial))

    def accumulate(
        self, left: Rows, right: SharedFactor, columns: int = 0, afresh: bool = False
    ) -> None:
        """Start one step, in all columns or the first so many. `afresh`, its products replace the
        sums. With an op for each wgmma, LLVM would take seconds over their registers."""
        registers = self._registers[: (columns or self.columns) // 2]
        count, kind = len(registers), "r" if left.dtype == DType.INT8 else "f"
        factors = [*right.operands(), *left.operands()]
        results = llvm.inline_asm(
            ir.Type.parse(f"!llvm.struct<({', '.join([str(self._scalar)] * count)})>"),
            [*factors, *(x.get() for x in registers)],
            _step(left, right, count, afresh),
            ",".join([f"={kind}"] * count + ["r"] * len(factors) + list(map(str, range(count)))),
            has_side_effects=True,
        )
        for number, register in enumerate(registers):
            register.set(llvm.extractvalue(self._scalar, results, [number]))

    def promote(
        self,
        partial: "Accumulator",
        left: Rows,
        right: SharedFactor,
        done: Callable[[], None],
        scaled: Callable[[int, ir.Value, ir.Value], ir.Value] = lambda _, x, y: arith.addf(x, y),
    ) -> None:
        """Add one step by way of `partial`, and call `done` once the factors have been read.
        `scaled` gives a register's new total from its number, its total and its share of the step.

        With fp8, wgmma keeps only about 14 bits of its sums, and truncates.
        """
        for first in range(0, self.columns, partial.columns):
            nvvm.wgmma_fence_aligned()
            partial.accumulate(left, right.after(first), afresh=True)
            nvvm.wgmma_commit_group_sync_aligned()
            nvvm.wgmma_wait_group_sync_aligned(0)
            if first + partial.columns == self.columns:
                done()
            partial.pin()
            for number, step in enumerate(partial._registers, first // 2):
                total = self._registers[number]
                total.set(pinned(scaled(number, total.get(), step.get())))

    def pin(self) -> None:
        for register in self._registers:
            register.set(pinned(register.get()))

    def slab(self, left: int, width: int, rows: Sequence[int]) -> ir.Value:
        """The thread's sums in these columns of some of its two rows, in the order of `places`."""
        numbers = [x for x in range(left // 2, (left + width) // 2) if x // RUN % 2 in rows]
        return vectors.from_lanes([self._registers[x].get() for x in numbers])


def _step(left: Rows, right: SharedFactor, registers: int, afresh: bool) -> str:
    """The PTX of one k step. Its operands are the sums, the right factor's and the left's."""
    depth, is_integer = DEPTH_BYTES // left.dtype.size, left.dtype == DType.INT8
    names = ["s32" if is_integer else "f32", TYPE_NAMES[left.dtype], TYPE_NAMES[right.dtype]]
    name = f"wgmma.mma_async.sync.aligned.m{BLOCK_ROWS}n{2 * registers}k{depth}.{'.'.join(names)}"
    sums = ", ".join(f"${x}" for x in range(registers))
    signs = "" if is_integer else ", 1, 1"
    halves = [x for x in (left, right) if isinstance(x, SharedFactor) and x.dtype in HALVES]
    transposes = "".join(f", {int(not x.is_along_k)}" for x in halves)
    lines = ["{ .reg .b32 low; .reg .b64 a, b;"]
    for number, k in enumerate(left.depths):
        if isinstance(left, SharedFactor):
            rows = "a"
            lines.append(left.describe(rows, f"${registers + 1}", k))
        else:
            rows = "{" + ", ".join(f"${registers + 1 + 4 * number + i}" for i in range(4)) + "}"
        lines.append(right.describe("b", f"${registers}", k))
        lines.append(
            f"{name} {{{sums}}}, {rows}, b, {int(bool(number) or not afresh)}{signs}{transposes};"
        )
    return "\n\t".join([*lines, "}"])


def pinned(value: ir.Value) -> ir.Value:
    """The value, held in place: LLVM would move arithmetic past the wait for a running wgmma."""
    return opaque(value, "f" if isinstance(value.type, ir.FloatType) else "r")
