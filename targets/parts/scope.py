"""Evaluates the `vector` stage's sizes, positions and views in the code being built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import gemm, types
from gemmgen.dialects.values import Int
from gemmgen.dialects.vectors import convert
from gemmgen.model import fields
from gemmgen.model.errors import ArgumentError, UnsupportedError
from gemmgen.model.spec import Operand
from gemmgen.passes import views
from gemmgen.passes.tile_program import Access, Index, TileProgram
from gemmgen.passes.traversal import producer
from gemmgen.targets.parts.arguments import Arguments, View
from gemmgen.targets.parts.segments import MEMBER, Segment


@dataclass(frozen=True)
class Group:
    """What `gemm.gather` finds for a problem: its sizes, and its start along the split axis."""

    start: Int
    sizes: dict[str, Int]


@dataclass(frozen=True)
class Span:
    """The rows down that a tile takes, in place of those that its loop's index gives."""

    top: Int
    height: Int


@dataclass(frozen=True)
class Box:
    """Where an access starts in its problem's view, and how far it reaches, by axis."""

    origin: dict[str, Int]
    sizes: dict[str, Int]


@dataclass(frozen=True)
class Scope:
    """A place in the program's loops: the value of each loop that has been entered."""

    program: TileProgram
    arguments: Arguments
    indices: dict[str, Int] = field(default_factory=dict)
    group: Group | None = None
    span: Span | None = None

    def at(self, indices: dict[str, Int], group: Group | None = None) -> Scope:
        return replace(self, indices=self.indices | indices, group=group or self.group)

    def stop(self, axis: str) -> Int:
        return self.integer(self.program.loops[axis].stop)

    def integer(self, index: Index) -> Int:
        return Int.of(index) if isinstance(index, int) else Int(self.scalar(index))

    def size(self, axis: str) -> Int:
        """The size of this problem's output along an axis."""
        access = self.program.result
        return self._size(access.memref, access.axes.index(axis))

    def extent(self, axis: str) -> Int:
        """How much of this tile lies inside the output."""
        if self.span and axis == self.program.down:
            return self.span.height.to(64)
        access = self.program.result
        return self.integer(access.slices[-1].sizes[access.axes.index(axis)])

    def last(self) -> tuple[Int, Int]:
        """The tile's last row and column inside the output."""
        down, across = self.program.down, self.program.across
        return self.extent(down).to(32) - 1, self.extent(across).to(32) - 1

    def box(self, access: Access) -> Box:
        origin, sizes = {}, {}
        for dimension, axis in enumerate(access.axes):
            start = Int.of(0)
            for piece in reversed(access.slices):
                start = start * piece.steps[dimension] + self.integer(piece.offsets[dimension])
            origin[axis] = start * access.width(axis)
            sizes[axis] = self.integer(access.slices[-1].sizes[dimension]) * access.width(axis)
        return Box(origin, sizes)

    def batch_position(self, operand: Operand) -> dict[str, Int]:
        """The problem's index along each of an array's batch axes."""
        gather, axes = self.program.gather, operand.batch_axes
        if not (gather and gather.joined and operand.is_of_a_factor):
            return self._unravelled(self.indices["p"], operand, axes or "p")
        if gather.has_ends:
            return {"p": self._entry(operand)[1]}
        outer = self.program.result.operand.batch_axes
        members = self._unravelled(self._entry(operand)[1], operand, axes.removeprefix(outer))
        return self._unravelled(self.indices["p"], operand, outer) | members

    def _unravelled(self, number: Int, operand: Operand, axes: str) -> dict[str, Int]:
        rest, position = number.to(32), {}
        for axis in reversed(axes[1:]):
            size = self.arguments.size(operand, axis).to(32)
            # A summed axis may be empty, and the output not.
            size = size.at_least(1) if self.program.is_joined else size
            rest, position[axis] = rest // size, rest % size
        return {axes[0]: rest, **position}

    def segment(self) -> Segment:
        assert self.program.gather
        assert self.group
        return Segment(self.arguments, self.program.gather, self.indices["p"], self.group.sizes)

    def _entry(self, operand: Operand) -> tuple[Arguments, Int]:
        """How to reach an operand, and which of its matrices is meant. Outside the loop over
        members, that is any that can be looked up."""
        if self.program.is_joined and operand.is_of_a_factor:
            return self.segment().arguments, self.indices.get(MEMBER, Int.of(0, 32))
        return self.arguments, self.indices["p"]

    def whole(self, access: Access) -> View:
        """The view that an access is cut from."""
        operand, split = access.operand, self.program.split
        problem = self.batch_position(operand) if self.group else {}
        arguments, entry = self._entry(operand)
        if operand.storage == "table":
            view = arguments.table_entry(operand, entry)
        else:
            view = arguments.array(operand, access.index, problem)
        if self.group:
            view = view.moved({**problem, split: self.group.start})
        if access.whole:
            view = view.part(access.part)
        if access.pair:
            view = view.moved({"n": self.first_column(access)})
            view = view.stepped("n", 2 if operand.gate == "interleaved" else 1)
        return view.renamed(dict(zip(access.axes, access.labels, strict=True)))

    def first_column(self, access: Access) -> Int:
        """Where one half of a gate starts among its operand's columns."""
        if access.operand.gate == "interleaved" or not access.part:
            return Int.of(access.part)
        operands = [access.operand]
        if access.operand.storage == "table" and (whole := access.operand.role.part_of):
            # A table counts whole blocks, so only the codes say where the half is.
            assert self.program.gather
            sources = map(gemm.operand_of, self.program.gather.sources)
            operands += [x for x in sources if x.name == whole]
        arguments, entry = self._entry(access.operand)
        return reduce(Int.at_most, (arguments.extent(x, "n", entry) for x in operands))

    def window(self, access: Access) -> View:
        """The elements of an access, from the tile's corner."""
        view = self.whole(access).moved(self.box(access).origin)
        for piece in access.slices:
            for axis, step in zip(access.axes, piece.steps, strict=True):
                view = view.stepped(axis, step)
        return view

    def scalar(self, value: ir.Value) -> ir.Value:
        """Compute a scalar of the IR here. A splat constant gives its element."""

        # Cloning a value for each of its uses would take exponential time.
        @cache
        def compute(each: ir.Value) -> ir.Value:
            return self._scalar(each, compute)

        return compute(value)

    def _scalar(self, value: ir.Value, compute: Callable[[ir.Value], ir.Value]) -> ir.Value:
        if self.span and (tiles := self._multiple_of_the_top(value)):
            return (self.span.top.to(64) * tiles).as_index()
        for axis, loop in self.program.loops.items():
            if value == loop.variable:
                return self.indices[axis].as_index()
        if isinstance(value, ir.BlockArgument):
            name, is_real = gemm.operand_of(value).name, isinstance(value.type, ir.FloatType)
            given = self.arguments.real(name) if is_real else self.arguments.integer(name).value
            return convert(given, value.type)
        op = value.owner.operation
        if op.name == gemm.Parts.NAME:
            name = gemm.operand_of(op.operands[0]).name
            field = fields.imaginary(name) if value.result_number else name
            return convert(self.arguments.real(field), value.type)
        if op.name == gemm.Count.NAME:
            return self.arguments.integer(fields.COUNT).as_index()
        if op.name == gemm.Start.NAME and self.group:
            return self.group.start.as_index()
        if op.name in ("memref.dim", "tensor.dim"):
            return self._size(
                views.viewed_memref(op.operands[0]), views.constant_of(op.operands[1])
            ).as_index()
        if isinstance(value.type, ir.VectorType):
            return _splat_element(op)
        if op.name.startswith(("arith.", "math.")) and len(op.results) == 1:
            return clone(op, [compute(x) for x in op.operands], value.type)
        raise ArgumentError(f"cannot lower a scalar computed by {op.name}")

    def _multiple_of_the_top(self, value: ir.Value) -> int:
        """The multiple of the tile's first row that a value is, or 0 if it is something else."""
        down, op = self.program.down, producer(value, "arith.muli")
        index = self.program.loops[down].variable
        if op and op.operands[0] == index:
            times, rest = divmod(views.constant_of(op.operands[1]), self.program.tile[down])
            if not rest:
                return times
        if value == index:
            raise UnsupportedError("this IR's tiles cannot be elastic; pin another with config=")
        return 0

    def _size(self, memref: ir.Value, dimension: int) -> Int:
        operand = views.operand_behind(memref)
        axis = operand.axes[dimension - memref.type.rank]
        width = 2 if views.measures_pairs(memref, dimension) else 1
        gather = self.program.gather
        if self.group and gather and gather.joined and axis == "k":
            if MEMBER in self.indices:
                return self.segment().depth(self.indices[MEMBER]).to(64)
            if gather.uniform:
                return self.segment().total().to(64)
        if self.group and producer(views.whole_memref(memref), gemm.Gather.NAME):
            return self.group.sizes[axis].to(64) * width
        return self.arguments.extent(operand, axis) * width


def clone(op: ir.Operation, operands: Sequence[ir.Value], result_type: ir.Type) -> ir.Value:
    copy = op.clone()
    for position, operand in enumerate(operands):
        copy.operands[position] = operand
    copy.results[0].set_type(result_type)
    return copy.results[0]


def _splat_element(constant: ir.Operation) -> ir.Value:
    elements = ir.DenseElementsAttr(constant.attributes["value"])
    if not elements.is_splat:
        raise ArgumentError("a constant in the epilogue must be one value for all elements")
    return arith.ConstantOp(types.scalar_of(elements.type), elements.get_splat_value()).result
