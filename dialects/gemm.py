"""The gemm dialect: what linalg cannot say about batches.

IREE's bindings cannot define a dialect, so these ops are unregistered, and every target
removes them before IREE sees the module.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from iree.compiler import ir

from gemmgen.dialects import types
from gemmgen.model.roles import Storage, role_of
from gemmgen.model.spec import Operand

COMPUTE = "gemm.compute"
"""A function's attribute. As "tf32", it lets products round their float32 factors to that."""


def argument_type(operand: Operand) -> ir.Type:
    """A scalar, a memref, a table with one memref for each problem, or a memref in runs."""
    if operand.storage == "number":
        return types.element(operand.dtype)
    view = _view_type(operand, operand.axes)
    if operand.storage == "table":
        return ir.OpaqueType.get("gemm", f"table<{view}>")
    if operand.picked and not operand.taken:
        return ir.OpaqueType.get("gemm", f"runs<{view}>")
    return view


def argument_attributes(operand: Operand) -> ir.DictAttr:
    labels = {"gemm.name": operand.name, "gemm.axes": operand.axes, "gemm.gate": operand.gate}
    labels |= {"gemm.picked": operand.picked, "gemm.taken": operand.taken}
    labels |= {"gemm.reduced": operand.reduced, "gemm.block": "x".join(map(str, operand.block))}
    return ir.DictAttr.get({key: ir.StringAttr.get(text) for key, text in labels.items() if text})


def operand_of(argument: ir.Value) -> Operand:
    """Read back what `argument_type` and `argument_attributes` wrote, through any pick."""
    pick = Pick.giving(argument)
    argument = ir.BlockArgument(pick.source if pick else argument)
    attributes = argument.owner.owner.attributes["arg_attrs"][argument.arg_number]
    labels = (f"gemm.{x}" for x in ("name", "axes", "picked", "taken", "reduced", "block"))
    name, axes, picked, taken, reduced, sides = (_text(attributes, x) for x in labels)
    type_ = argument.type
    is_table = isinstance(type_, ir.OpaqueType) and type_.data.startswith("table")
    if isinstance(type_, ir.OpaqueType):
        type_ = ir.Type.parse(type_.data.partition("<")[2].removesuffix(">"))
    if not isinstance(type_, ir.MemRefType):
        return Operand(name, types.dtype_of(type_), "number")
    is_strided = not role_of(name).part_of
    strides = type_.get_strides_and_offset()[0] if is_strided else []
    unit_axis = axes[strides.index(1)] if 1 in strides else ""
    gate = attributes["gemm.gate"].value if "gemm.gate" in attributes else None
    storage: Storage = "table" if is_table else "array"
    rest = gate, picked, taken, reduced, tuple(map(int, sides.split("x") if sides else ()))
    return Operand(name, types.dtype_of(type_), storage, axes, unit_axis, *rest)


def _text(attributes: ir.DictAttr | ir.OpAttributeMap, name: str) -> str:
    return str(attributes[name].value) if name in attributes else ""


def _gathered_type(operand: Operand) -> ir.Type:
    return _view_type(operand, operand.axes.removeprefix(operand.batch_axes))


def _view_type(operand: Operand, axes: str) -> ir.Type:
    scalar = types.element(operand.dtype)
    if operand.role.part_of:
        return types.blocked_view([*map(operand.block_along, axes)], scalar)
    return types.view(axes, operand.unit_axis, scalar)


@dataclass(frozen=True)
class Pick:
    """`gemm.pick(source, index?)` gives a view whose rows along the `axes` lie where an index says.

    The index of a `!gemm.runs` is computed: its rows come in runs of one length, with a gap after
    each. The view's strides hold within a run. Any other source has an `index` of row numbers,
    which may pick whole matrices too. A row that the source lacks reads as zeros, and is not
    written.
    """

    NAME: ClassVar[str] = "gemm.pick"
    op: ir.Operation

    @staticmethod
    def build(source: ir.Value, index: ir.Value | None) -> ir.Value:
        operand = operand_of(source)
        view = _view_type(operand, operand.axes)
        attributes = {"axes": ir.StringAttr.get(operand.taken or operand.picked)}
        operands = [source] if index is None else [source, index]
        return ir.Operation.create(Pick.NAME, [view], operands, attributes).result

    @staticmethod
    def giving(view: ir.Value) -> "Pick | None":
        is_picked = isinstance(view, ir.OpResult) and view.owner.operation.name == Pick.NAME
        return Pick(view.owner.operation) if is_picked else None

    @property
    def source(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def index(self) -> Operand | None:
        return operand_of(self.op.operands[1]) if len(self.op.operands) > 1 else None

    @property
    def axes(self) -> str:
        return str(self.op.attributes["axes"].value)


@dataclass(frozen=True)
class Gather:
    """`gemm.gather(problem, offsets?, sources...)` gives one problem's view of each source.

    A table gives its entry, and an array is indexed along its batch axes, the last fastest. With
    `split`, that axis of every view is cut to the problem's range of the end offsets, which are
    clamped to their running maximum and to the axis. If it is `counted`, the offsets are counts,
    and each range starts at 0. Views agree in size along each axis: the
    smallest counts, a negative size is 0, and a gate's two columns count as one. `uniform` says
    that no size differs by problem.

    Where it is `joined`, a factor's view is several of its matrices, end to end along k. They are
    those that the offsets give the problem as its "segments", or those along the batch "axes" that
    only the factors have. `uniform` then holds for each of them.
    """

    NAME: ClassVar[str] = "gemm.gather"
    op: ir.Operation

    @staticmethod
    def build(
        problem: ir.Value,
        sources: Sequence[ir.Value],
        offsets: ir.Value | None,
        split: str,
        uniform: bool,
        joined: str,
    ) -> Sequence[ir.Value]:
        texts = {"split": split, "joined": joined}
        attributes = {name: ir.StringAttr.get(x) for name, x in texts.items() if x}
        if uniform:
            attributes["uniform"] = ir.UnitAttr.get()
        if offsets is not None and operand_of(offsets).name == "counts":
            attributes["counted"] = ir.UnitAttr.get()
        results = [_gathered_type(operand_of(source)) for source in sources]
        operands = [problem, *([] if offsets is None else [offsets]), *sources]
        return list(ir.Operation.create(Gather.NAME, results, operands, attributes).results)

    @property
    def split(self) -> str:
        return _text(self.op.attributes, "split")

    @property
    def uniform(self) -> bool:
        return "uniform" in self.op.attributes

    @property
    def joined(self) -> str:
        return _text(self.op.attributes, "joined")

    @property
    def has_ends(self) -> bool:
        return self.joined == "segments"

    @property
    def counted(self) -> bool:
        return "counted" in self.op.attributes

    @property
    def problem(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def offsets(self) -> ir.Value:
        return self.op.operands[1]

    @property
    def sources(self) -> list[ir.Value]:
        return list(self.op.operands)[2 if self.split or self.has_ends else 1 :]


@dataclass(frozen=True)
class FillTail:
    """`gemm.fill_tail(offsets, output, source?)` writes the output past the last offset.

    It copies the source there, or with `conjugate` its conjugate, or without one writes its
    `value`, which by default is zero.
    """

    NAME: ClassVar[str] = "gemm.fill_tail"
    op: ir.Operation

    @staticmethod
    def build(
        offsets: ir.Value,
        output: ir.Value,
        source: ir.Value | None,
        conjugate: bool,
        value: float = 0,
    ) -> None:
        operands = [offsets, output] if source is None else [offsets, output, source]
        attributes = {"conjugate": ir.UnitAttr.get()} if conjugate else {}
        attributes |= {"value": ir.FloatAttr.get_f32(value)} if value else {}
        ir.Operation.create(FillTail.NAME, [], operands, attributes)

    @property
    def value(self) -> float:
        return float(self.op.attributes["value"].value) if "value" in self.op.attributes else 0

    @property
    def conjugate(self) -> bool:
        return "conjugate" in self.op.attributes

    @property
    def output(self) -> ir.Value:
        return self.op.operands[1]

    @property
    def source(self) -> ir.Value | None:
        return self.op.operands[2] if len(self.op.operands) > 2 else None


@dataclass(frozen=True)
class StoreReduced:
    """`gemm.store_reduced(value, view)` stores a `linalg.reduce` in a view that repeats along the
    reduced `axes`. Where those are both, all problems' values are reduced likewise. Past the last
    offset, an output gets the value that the reduction starts from."""

    NAME: ClassVar[str] = "gemm.store_reduced"
    op: ir.Operation

    @staticmethod
    def build(value: ir.Value, view: ir.Value, axes: str) -> None:
        ir.Operation.create(StoreReduced.NAME, [], [value, view], {"axes": ir.StringAttr.get(axes)})

    @property
    def value(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def view(self) -> ir.Value:
        return self.op.operands[1]

    @property
    def axes(self) -> str:
        return str(self.op.attributes["axes"].value)


@dataclass(frozen=True)
class Reduce:
    """`gemm.reduce(tensor, view, initial)` is a `linalg.reduce` by the op that `combiner` names,
    together with its `gemm.store_reduced`."""

    NAME: ClassVar[str] = "gemm.reduce"

    @staticmethod
    def build(tensor: ir.Value, view: ir.Value, initial: ir.Value, combiner: str) -> None:
        attributes = {"combiner": ir.StringAttr.get(combiner)}
        ir.Operation.create(Reduce.NAME, [], [tensor, view, initial], attributes)


@dataclass(frozen=True)
class Amax:
    """`gemm.amax(x)`, in the epilogue's generic, is the largest magnitude that `x` has in the
    element's block of so many `columns` of its row. It keeps NaN."""

    NAME: ClassVar[str] = "gemm.amax"

    @staticmethod
    def build(x: ir.Value, columns: int) -> ir.Value:
        attributes = {"columns": ir.IntegerAttr.get(types.integer(64), columns)}
        return ir.Operation.create(Amax.NAME, [x.type], [x], attributes).result


@dataclass(frozen=True)
class StoreBlocks:
    """`gemm.store_blocks(tensor, view)` stores the first element of each of the view's blocks."""

    NAME: ClassVar[str] = "gemm.store_blocks"

    @staticmethod
    def build(tensor: ir.Value, view: ir.Value) -> None:
        ir.Operation.create(StoreBlocks.NAME, [], [tensor, view])


@dataclass(frozen=True)
class Parts:
    """`gemm.parts(source)` gives the real and imaginary parts of a number, or views of a view's."""

    NAME: ClassVar[str] = "gemm.parts"

    @staticmethod
    def build(source: ir.Value) -> Sequence[ir.Value]:
        """The parts. A real source is its own only part."""
        dtype = types.dtype_of(source.type)
        if dtype.parts == 1:
            return [source]
        part = types.element(dtype.real)
        if isinstance(source.type, ir.MemRefType):
            part = types.view("_" * source.type.rank, "", part)
        return list(ir.Operation.create(Parts.NAME, [part, part], [source]).results)


@dataclass(frozen=True)
class Halves:
    """`gemm.halves(view)` gives views of the gate's columns and of the up's, in the order that the
    argument's `gemm.gate` names."""

    NAME: ClassVar[str] = "gemm.halves"

    @staticmethod
    def build(source: ir.Value) -> Sequence[ir.Value]:
        half = types.view("_" * source.type.rank, "", source.type.element_type)
        return list(ir.Operation.create(Halves.NAME, [half, half], [source]).results)


@dataclass(frozen=True)
class Start:
    """`gemm.start(problem, offsets)` is where `gemm.gather` starts the problem's range."""

    NAME: ClassVar[str] = "gemm.start"

    @staticmethod
    def build(problem: ir.Value, offsets: ir.Value) -> ir.Value:
        return ir.Operation.create(Start.NAME, [types.index()], [problem, offsets]).result


@dataclass(frozen=True)
class Count:
    """`gemm.count(source)` is the number of problems in a table, a batch or offsets."""

    NAME: ClassVar[str] = "gemm.count"

    @staticmethod
    def build(source: ir.Value) -> ir.Value:
        return ir.Operation.create(Count.NAME, [types.index()], [source]).result
