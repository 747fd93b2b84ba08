"""Finds the conditions under which the `linalg` stage stays inside its operands."""

from functools import partial
from typing import NamedTuple

from iree.compiler import ir

from gemmgen.dialects import gemm
from gemmgen.model import facts, fields
from gemmgen.model.bounds import Bound, own
from gemmgen.model.errors import ArgumentError
from gemmgen.model.terms import Size, Term, fact, is_at_most, select
from gemmgen.passes import index_ranges
from gemmgen.passes.index_ranges import LARGEST_FACT, Linear
from gemmgen.passes.tile_program import Index
from gemmgen.passes.traversal import find, producer, walk
from gemmgen.passes.views import (
    LOADS,
    constant_of,
    measures_pairs,
    mixed_indices,
    operand_behind,
    slice_of,
    whole_memref,
)
from gemmgen.passes.widenings import PRODUCTS

_STORES = "iree_codegen.store_to_buffer", gemm.StoreReduced.NAME, gemm.StoreBlocks.NAME
_ONE = Linear(1)
_LEAST_VALUES: dict[Size, int] = {
    **dict.fromkeys(map(fact, (fields.COUNT, "m", "n", own("m"), own("n"))), 1),
    **dict.fromkeys(map(fact, ("k", own("k"), own("problem"), own("start"))), 0),
}
"""Where there is any output."""


class Reach(NamedTuple):
    """What edited IR needs of a call. `depths` are the most terms in each product's sums."""

    bounds: tuple[Bound, ...]
    depths: tuple[Size, ...]


def reach_of(module: ir.Module) -> Reach:
    """The bounds that the IR needs. IR that leaves an operand at every size is refused here."""
    return _Survey(module.operation).reach()


class _Shape(NamedTuple):
    operand: str
    sizes: list[Linear]


class _Survey:
    def __init__(self, root: ir.Operation) -> None:
        self._root, self._bounds, self._depths = root, list[Bound](), list[Size]()
        gather = next(map(gemm.Gather, find(root, gemm.Gather.NAME)), None)
        self._varying = "" if gather is None or gather.uniform else gather.split or "mnk"
        self._varying += "k" if gather and gather.joined else ""
        self._shapes: dict[ir.Value, _Shape] = {}
        self._integers: dict[ir.Value, Linear] = {}

    def reach(self) -> Reach:
        for op in walk(self._root):
            if op.name == "scf.forall":
                stops = mixed_indices(
                    op.attributes["staticUpperBound"], op.opview.dynamicUpperBound
                )
                self._need("a", Linear.exactly(fact(fields.COUNT)) - self._integer(stops[0], "a"))
            elif op.name in LOADS:
                self._load(op)
            elif op.name == "tensor.empty":
                given = mixed_indices(op.result.type.shape, op.operands)
                self._shapes[op.result] = _Shape("d", [self._integer(x, "d") for x in given])
            elif op.name == "tensor.extract_slice":
                self._slice(op)
            elif op.name == "linalg.fill":
                self._shapes[op.result] = self._shape(op.operands[1])
            elif op.name in (*PRODUCTS, "linalg.generic"):
                self._loops(op)
            elif op.name == "linalg.reduce":
                # A reduced output's view has the shape of what is reduced.
                self._shapes[op.result] = self._shape(op.operands[0])
            elif op.name in _STORES:
                (_, stored), (name, sizes) = map(self._shape, op.operands)
                for size, room in zip(stored, sizes, strict=True):
                    self._need_equal(name, size, room)
        return Reach(tuple(dict.fromkeys(self._bounds)), tuple(dict.fromkeys(self._depths)))

    def _load(self, op: ir.Operation) -> None:
        self._shapes[op.result] = name, sizes = self._shape(op.operands[0])
        for stated, size in zip(op.result.type.shape, sizes, strict=True):
            if not ir.ShapedType.is_dynamic_size(stated):
                self._need_equal(name, Linear(stated), size)

    def _slice(self, op: ir.Operation) -> None:
        piece, (name, whole) = slice_of(op), self._shape(op.operands[0])
        if op.result.type.rank != len(whole):
            raise ArgumentError("a tensor.extract_slice must keep its source's rank")
        sizes = [self._integer(x, name) for x in piece.sizes]
        for offset, size, step, room in zip(piece.offsets, sizes, piece.steps, whole, strict=True):
            first = self._integer(offset, name)
            last = first + (size - _ONE) * step
            lowest, highest = (first, last) if step >= 0 else (last, first)
            self._need(name, size)
            self._need(name, lowest, size)
            self._need(name, room - highest - _ONE, size)
        self._shapes[op.result] = _Shape(name, sizes)

    def _loops(self, op: ir.Operation) -> None:
        """Bound a product's or a generic's operands by its loops. As in the schedules, a loop is as
        long as the first operand that runs along it. But a product is tiled from its result."""
        shapes, inputs = list(map(self._shape, op.operands)), len(op.operands) - len(op.results)
        maps = _indexing_maps(op)
        lengths: dict[int, Linear] = {}
        for place in (2, 0, 1) if op.name in PRODUCTS else range(len(shapes)):
            name, sizes = shapes[place]
            for index, size in zip(maps[place], sizes, strict=True):
                if isinstance(index, ir.AffineConstantExpr):
                    self._need(name, size - Linear(index.value + 1))
                elif not isinstance(index, ir.AffineDimExpr):
                    raise ArgumentError(f"an indexing map has {index}; slice {name} instead")
                elif place < inputs:
                    self._need(name, size - lengths.setdefault(index.position, size))
                else:
                    self._need_equal(name, size, lengths.setdefault(index.position, size))
        if op.name in PRODUCTS:
            self._depths.append(list(lengths.values())[-1].high)
        self._shapes.update(zip(op.results, shapes[inputs:], strict=True))

    def _shape(self, value: ir.Value) -> _Shape:
        if value in self._shapes:
            return self._shapes[value]
        if not isinstance(value.type, ir.MemRefType):
            raise ArgumentError("the IR reads a tensor that is not loaded from an operand")
        operand = operand_behind(value)
        sizes = [
            self._size(axis) * (2 if measures_pairs(value, dimension) else 1)
            if axis in "pmnk" and (axis != "p" or operand.batch_axes == "p")
            else Linear.exactly(fact(facts.size(operand, axis)))
            for dimension, axis in enumerate(operand.axes[len(operand.axes) - value.type.rank :])
        ]
        return _Shape(operand.name, sizes)

    def _size(self, axis: str) -> Linear:
        name = fields.COUNT if axis == "p" else own(axis) if axis in self._varying else axis
        return Linear.exactly(fact(name))

    def _integer(self, index: Index, operand: str) -> Linear:
        if isinstance(index, int):
            return Linear(index)
        if index not in self._integers:
            self._integers[index] = self._new_integer(index, operand)
        return self._integers[index]

    def _new_integer(self, value: ir.Value, operand: str) -> Linear:
        if isinstance(value, ir.BlockArgument):
            if value.owner.owner.operation.name == "func.func":
                return self._scalar(value, operand)
            if self._varying:
                return Linear.exactly(fact(own("problem")))
            return Linear.between(0, fact(fields.COUNT) - 1, value)
        if producer(value, gemm.Count.NAME):
            return self._size("p")
        if producer(value, gemm.Start.NAME):
            return Linear.exactly(fact(own("start")))
        if dim := producer(value, "memref.dim", "tensor.dim"):
            source, dimension = dim.operands[0], constant_of(dim.operands[1])
            is_argument = isinstance(whole_memref(source), ir.BlockArgument)
            if is_argument and operand_behind(source).axes[dimension] in self._varying:
                return index_ranges.unknown(value)
            return self._shape(source).sizes[dimension]
        integer = partial(self._integer, operand=operand)
        return index_ranges.result_of(value, integer, partial(self._need, operand))

    def _scalar(self, argument: ir.Value, operand: str) -> Linear:
        if isinstance(argument.type, ir.FloatType):
            return index_ranges.unknown(argument)
        scalar = Linear.exactly(fact(gemm.operand_of(argument).name))
        for sign in (1, -1):
            self._need(operand, Linear(LARGEST_FACT) - scalar * sign)
        return scalar

    def _need_equal(self, operand: str, size: Linear, other: Linear) -> None:
        self._need(operand, size - other)
        self._need(operand, other - size)

    def _need(self, operand: str, slack: Linear, elements: Linear = _ONE) -> None:
        """Require the slack to be 0 or more, unless there are no `elements` for it to matter to."""
        least = _at_the_least_sizes(slack)
        if _rises(slack) and least is not None and least >= 0:
            return
        holds = is_at_most(*slack.sides())
        if elements == Linear(0) or holds == 1:
            return
        if _rises(slack * -1) and least is not None and least < 0:
            raise ArgumentError(
                f"the edited IR leaves the bounds of {operand} at every size: it is off by"
                f" {-least} or more"
            )
        if not isinstance(holds, Term):
            raise ArgumentError(
                f"the edited IR may leave the bounds of {operand}: clamp what it computes for a"
                " slice with arith.maxsi and arith.minsi"
            )
        if not (_rises(elements) and (_at_the_least_sizes(elements) or 0) > 0):
            holds = select(is_at_most(1, elements.high), holds, 1)
        assert isinstance(holds, Term)
        self._bounds.append(Bound(operand, holds))


def _indexing_maps(op: ir.Operation) -> list[list[ir.AffineExpr]]:
    if op.opview.indexing_maps is not None:
        return [list(x.value.results) for x in op.opview.indexing_maps]
    # A product need not state the usual ones.
    *batch, m, n, k = map(ir.AffineDimExpr.get, range(op.result.type.rank + 1))
    return [[*batch, m, k], [*batch, k, n], [*batch, m, n]]


def _rises(size: Linear) -> bool:
    return all(x > 0 for x in size.multiples.values())


def _at_the_least_sizes(size: Linear) -> int | None:
    """Its value at the least sizes, or None unless it is made of a call's sizes alone."""
    if not size.is_exact or not all(x.low in _LEAST_VALUES for x in size.multiples):
        return None
    return size.constant + sum(_LEAST_VALUES[x.low] * y for x, y in size.multiples.items())
