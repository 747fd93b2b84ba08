"""Cuts an exact shape into blocks of registers, whatever their lanes hold."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import Variable, loop, when
from gemmgen.dialects.values import Int
from gemmgen.passes.tile_program import Access
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.lookahead import Lookahead
from gemmgen.targets.parts.scope import Scope

UNROLL = 4


def in_blocks(size: int, block: int, emit: Callable[[Int, int], None]) -> None:
    """Call `emit` with a start and a size: in a loop over whole blocks, and for what is left."""
    whole = size - size % block
    if whole:
        with loop(0, whole, block) as start:
            emit(start, block)
    if whole < size:
        emit(Int.of(whole), size - whole)


class Emitter(ABC):
    """Emits an exact shape in blocks of registers, each with `run` columns of a row of sums."""

    def __init__(self, problem: Scope, chip: CpuChip, run: int) -> None:
        self._problem, self._program, self._run = problem, problem.program, run
        self._scalar = types.element(problem.program.sums_dtype)
        self._ahead: Lookahead | None = None
        self._registers = chip.register_rows * chip.register_vectors // len(self._program.products)

    def emit(self, is_strip: bool = False) -> None:
        program = self._program
        rows, columns = program.tile[program.down], program.tile[program.across]
        across = -(-columns // self._run)
        # The shape that loads the fewest registers for each step of k.
        shapes = [
            (max(1, self._registers // x), x) for x in range(1, max(2, self._registers // 3 + 1))
        ]
        # The sums, a row of one factor and an element of the other must not spill.
        products = len(program.products)
        every = 1 << (self._registers * products).bit_length()
        shapes = [(x, y) for x, y in shapes if x * y * products + min(y, across) < every] or shapes
        height, width = min(
            shapes, key=lambda x: -(-rows // x[0]) * across + -(-across // x[1]) * rows
        )
        height = -(-rows // -(-rows // height))
        blocks = -(-rows // height) * -(-across // width)

        def row_of_blocks(top: Int, count: int) -> None:
            in_blocks(
                columns,
                width * self._run,
                lambda left, size: self._block(top, count, left, size, blocks),
            )

        if not is_strip:
            in_blocks(rows, height, row_of_blocks)
            return
        extent = self._problem.extent(program.down)
        whole = extent - extent % height
        for start, stop, step in ((0, whole, height), (whole, extent, 1)):
            with loop(start, stop, step) as top:
                row_of_blocks(top, step)

    def _block(self, top: Int, height: int, left: Int, width: int, blocks: int) -> None:
        program = self._program
        rows = [top + i for i in range(height)]
        runs = [(left + i, min(self._run, width - i)) for i in range(0, width, self._run)]
        initial = [self._problem.scalar(x.initial.value) for x in program.products]
        sums = [
            [[Variable(vectors.splat(x, self._lanes(size))) for x in initial] for _, size in runs]
            for _ in rows
        ]

        def step(k: Int) -> None:
            for number, each in enumerate(program.products):
                columns = [self._across(each.factor(program.across), *run, k) for run in runs]
                for row, held in zip(rows, sums, strict=True):
                    for right, variables in zip(columns, held, strict=True):
                        down = self._down(each.factor(program.down), row, k, right.type.shape[0])
                        variables[number].set(
                            vectors.multiply_add(down, right, variables[number].get())
                        )

        # LLVM loads the factors of all unrolled steps first, so they must fit beside the sums.
        needed = height * len(runs) + UNROLL * (height + len(runs))
        unroll = UNROLL if needed <= self._registers * 4 // 3 else 1
        # The loop over k has no steps or all of them.
        depth = program.tile["k"]
        unrolled = depth - depth % unroll
        with self._each_product() as stop:
            with loop(0, stop.at_most(unrolled), unroll) as k:
                if self._ahead and unrolled:
                    self._ahead.request(-(-self._ahead.capacity * unroll // (blocks * unrolled)))
                for i in range(unroll if unrolled else 0):
                    step(k + i)
            with when(stop > unrolled):
                for i in range(unrolled, depth):
                    step(Int.of(i))
        for row, held in zip(rows, sums, strict=True):
            for run, variables in zip(runs, held, strict=True):
                self._finish(row, *run, [x.get() for x in variables])

    @contextmanager
    def _each_product(self) -> Iterator[Int]:
        """Enters each product that the problem adds up, and gives its k."""
        yield self._problem.stop("k")

    def _widened(self, elements: ir.Value, access: Access) -> ir.Value:
        return vectors.widen(elements, access.dtype, self._scalar)

    @abstractmethod
    def _lanes(self, columns: int) -> int: ...

    @abstractmethod
    def _down(self, access: Access, row: Int, k: Int, lanes: int) -> ir.Value: ...

    @abstractmethod
    def _across(self, access: Access, column: Int, columns: int, k: Int) -> ir.Value: ...

    @abstractmethod
    def _finish(self, row: Int, column: Int, columns: int, sums: Sequence[ir.Value]) -> None: ...
