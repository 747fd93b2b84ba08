"""Exact shapes on the CPU: register tiles straight from the operands, with no edges to mask."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from iree.compiler import ir

from gemmgen.dialects import types, vectors
from gemmgen.dialects.control import IntVariable, Variable, at_function_entry, loop, on_stack, when
from gemmgen.dialects.values import Int
from gemmgen.model.config import TinyCpuConfig
from gemmgen.passes.tile_program import Access, Position, Sums, Uniform
from gemmgen.targets.arguments import View
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.blocking import CACHE_LINE
from gemmgen.targets.epilogue import Fragment, Leaf, evaluate
from gemmgen.targets.outputs import Outputs
from gemmgen.targets.scope import Scope

_UNROLL = 4


def in_blocks(size: int, block: int, emit: Callable[[Int, int], None]) -> None:
    """Code for a whole block, in a loop, and for what is left. `emit` takes a start and a size."""
    whole = size - size % block
    if whole:
        with loop(0, whole, block) as start:
            emit(start, block)
    if whole < size:
        emit(Int.of(whole), size - whole)


class _Emitter(ABC):
    """A register holds `run` columns of one row of sums."""

    def __init__(self, problem: Scope, chip: CpuChip, run: int) -> None:
        self._problem, self._program, self._run = problem, problem.program, run
        self._scalar = types.element(problem.program.sums_dtype)
        self._registers = chip.register_rows * chip.register_vectors // len(self._program.products)

    def emit(self, is_strip: bool = False) -> None:
        program = self._program
        rows, columns = program.tile[program.down], program.tile[program.across]
        across = -(-columns // self._run)
        # The shape that loads the fewest registers for each step of k.
        shapes = [
            (max(1, self._registers // x), x) for x in range(1, max(2, self._registers // 3 + 1))
        ]
        height, width = min(
            shapes, key=lambda x: -(-rows // x[0]) * across + -(-across // x[1]) * rows
        )
        height = -(-rows // -(-rows // height))

        def row_of_blocks(top: Int, count: int) -> None:
            in_blocks(
                columns, width * self._run, lambda left, size: self._block(top, count, left, size)
            )

        if not is_strip:
            in_blocks(rows, height, row_of_blocks)
            return
        extent = self._problem.extent(program.down)
        whole = extent - extent % height
        for start, stop, step in ((0, whole, height), (whole, extent, 1)):
            with loop(start, stop, step) as top:
                row_of_blocks(top, step)

    def _block(self, top: Int, height: int, left: Int, width: int) -> None:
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

        # The loop over k has no steps or all of them.
        depth, stop = program.tile["k"], self._problem.stop("k")
        unrolled = depth - depth % _UNROLL
        with loop(0, stop.at_most(unrolled), _UNROLL) as k:
            for i in range(_UNROLL if unrolled else 0):
                step(k + i)
        with when(stop > unrolled):
            for i in range(unrolled, depth):
                step(Int.of(i))
        for row, held in zip(rows, sums, strict=True):
            for run, variables in zip(runs, held, strict=True):
                self._finish(row, *run, [x.get() for x in variables])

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


class AlongRows(_Emitter):
    """One problem, whose rows fill the vectors."""

    def __init__(self, problem: Scope, chip: CpuChip) -> None:
        program, start = problem.program, problem.at({"k": Int.of(0)})
        super().__init__(problem, chip, chip.vector_bytes // program.sums_dtype.size)
        self._outputs = Outputs(problem)
        self._views = {x: start.window(x) for x in program.factors(program.down)}
        for access in program.factors(program.across):
            view = start.window(access)
            is_dense = access.unit_axis == program.across
            self._views[access] = view if is_dense else self._packed(view, access)

    def _packed(self, view: View, access: Access) -> View:
        """A copy whose rows are dense. A factor that problems share is copied just once."""
        axis, size, depth = self._program.across, view.dtype.size, self._problem.stop("k")
        columns = self._program.tile[axis]
        start = on_stack(types.integer(8), self._program.tile["k"] * columns * size, CACHE_LINE)
        copy = View(view.dtype, start, {axis: size, "k": columns * size}, view.memory)
        with at_function_entry():
            source = IntVariable(0)
        # In a table, one address may come with several strides.
        is_held = source.get().equals(view.start.address()) & int(access.operand.storage == "array")
        with when(~is_held), loop(0, depth) as k:
            source.set(view.start.address())

            def move(left: Int, count: int) -> None:
                elements = [view.load(view.at({axis: left + i, "k": k})) for i in range(count)]
                copy.store(copy.at({axis: left, "k": k}), vectors.from_lanes(elements))

            in_blocks(columns, self._run, move)
        return copy

    def _lanes(self, columns: int) -> int:
        return columns

    def _down(self, access: Access, row: Int, k: Int, lanes: int) -> ir.Value:
        view = self._views[access]
        element = view.load(view.at({self._program.down: row, "k": k}))
        return vectors.splat(self._widened(element, access), lanes)

    def _across(self, access: Access, column: Int, columns: int, k: Int) -> ir.Value:
        view = self._views[access]
        elements = view.load(view.at({self._program.across: column, "k": k}), columns)
        return self._widened(elements, access)

    def _finish(self, row: Int, column: Int, columns: int, sums: Sequence[ir.Value]) -> None:
        self._outputs.write(Fragment([row], column, [0], columns, sums))


class AlongTheBatch(_Emitter):
    """Several problems, one in each lane."""

    def __init__(self, problems: Sequence[Scope], chip: CpuChip, config: TinyCpuConfig) -> None:
        super().__init__(problems[0], chip, 1)
        program, self._problems = self._program, problems
        written = [write.access for write in program.writes]
        self._views = {
            access: [
                x.at({"k": Int.of(0)}).window(access)
                for x in problems[: 1 if self._is_adjacent(access, config) else None]
            ]
            for access in (*program.factors("m"), *program.factors("n"), *program.reads, *written)
        }

    @staticmethod
    def _is_adjacent(access: Access, config: TinyCpuConfig) -> bool:
        return access.operand.name in config.adjacent and access.is_plain

    def _lanes(self, columns: int) -> int:
        return len(self._problems)

    def _down(self, access: Access, row: Int, k: Int, lanes: int) -> ir.Value:
        return self._widened(self._load(access, {self._program.down: row, "k": k}), access)

    def _across(self, access: Access, column: Int, columns: int, k: Int) -> ir.Value:
        return self._widened(self._load(access, {self._program.across: column, "k": k}), access)

    def _load(self, access: Access, position: dict[str, Int]) -> ir.Value:
        views = self._views[access]
        each = len(self._problems) // len(views)
        return vectors.concatenate([x.load(x.at(position), each) for x in views])

    def _finish(self, row: Int, column: Int, columns: int, sums: Sequence[ir.Value]) -> None:
        position, lanes = (
            {self._program.down: row, self._program.across: column},
            len(self._problems),
        )

        def value_of(leaf: Leaf) -> ir.Value:
            match leaf:
                case Sums(number):
                    return sums[number]
                case Uniform(value):
                    return vectors.from_lanes([x.scalar(value) for x in self._problems])
                case Position(axis):
                    return vectors.splat(position.get(axis, Int.of(0)).as_index(), lanes)
                case Access():
                    return self._load(leaf, position)

        for write, values in zip(
            self._program.writes, evaluate(self._program, lanes, value_of), strict=True
        ):
            views = self._views[write.access]
            each = lanes // len(views)
            for i, view in enumerate(views):
                view.store(
                    view.at(position), vectors.lanes_of(values, range(i * each, (i + 1) * each))
                )
