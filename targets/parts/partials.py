"""Where the tiles leave their shares of a reduced output, for a second launch to join."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import TypeVar

from iree.compiler import ir
from msgspec.structs import replace

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int
from gemmgen.model import facts, fields
from gemmgen.model.kernel import Interface
from gemmgen.model.terms import Size, fact
from gemmgen.passes.tile_program import Reduction, TileProgram
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.epilogue import Fragment
from gemmgen.targets.parts.scope import Scope

Count = TypeVar("Count", Int, Size)
_ALIGNMENT = 128


@dataclass(frozen=True)
class Partials:
    """One reduction's slots in the workspace. A slot holds the reduction of `grains` rows and
    columns. Along a kept axis that is one.

    Only one thread writes each slot, and they are joined in a fixed order. So every run has the
    same bits.
    """

    program: TileProgram
    reduction: Reduction
    grains: Mapping[str, int]

    @property
    def field(self) -> str:
        """The name of the argument that holds its offset in the workspace."""
        return fields.partials(self.reduction.access.operand.name, self.reduction.access.part)

    @property
    def size(self) -> Size:
        """The bytes of all slots, for any call."""
        count = fact(fields.COUNT)
        m, n = (self._slots(x, fact(fields.reducible(x)), count) for x in "mn")
        size = m * n * (1 if self._packed_axis else count) * self.reduction.access.dtype.size
        return (size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT

    def of(self, problem: Scope) -> View:
        """A problem's slots. Those that are joined side by side are adjacent."""
        arguments, access, number = problem.arguments, self.reduction.access, problem.indices["p"]
        count = arguments.integer(fields.COUNT)
        inner = self.reduction.kept or self.program.across
        step, strides = Int.of(access.dtype.size), dict[str, Int | int]()
        for axis in (inner, "mn".replace(inner, "")):
            strides[axis] = step
            step *= self._slots(axis, arguments.integer(fields.reducible(axis)), count)
        start = arguments.pointer(fields.WORKSPACE) + arguments.integer(self.field)
        view = View(access.dtype, start, strides | {"p": step}, arguments.memory)
        if not (axis := self._packed_axis):
            return view.moved({"p": number})
        assert problem.group
        grain = self.grains[axis]
        return view.moved({axis: problem.group.start // grain + number * int(grain > 1)})

    def counts(self, problem: Scope) -> dict[str, Int]:
        """How many of its slots a problem's tiles write, along each axis."""
        return {axis: problem.size(axis).divided_up(self.grains[axis]) for axis in "mn"}

    def slot(self, tile: Scope, row: Int, column: Int) -> dict[str, Int]:
        """The slot that takes an element of the tile."""
        origin, own = tile.box(self.reduction.access).origin, (row, column)
        axes = self.program.down, self.program.across
        return {x: (origin[x] + y) // self.grains[x] for x, y in zip(axes, own, strict=True)}

    def nothing(self, scope: Scope, lanes: int = 1) -> ir.Value:
        return vectors.splat(scope.scalar(self.reduction.initial.value), lanes)

    def inside(self, tile: Scope, fragment: Fragment, values: ir.Value) -> ir.Value:
        """The fragment's values, with that of nothing for those past the end of a reduced axis."""
        last, axes = fragment.last or tile.last(), (self.program.down, self.program.across)
        reduced = [i for i, axis in enumerate(axes) if axis != self.reduction.kept]
        # Moving the end, and not each column, leaves one register and constants to compare.
        ends = last[0], last[1] - fragment.left
        marks = [reduce(and_, (ends[i] >= x[i] for i in reduced)) for x in fragment.places()]
        is_inside = Number(vectors.from_lanes([x.value for x in marks]))
        return Number(values).where(is_inside, Number(self.nothing(tile, fragment.size))).value

    def combined(self, x: ir.Value, y: ir.Value) -> ir.Value:
        return ir.Operation.create(self.reduction.combiner, [x.type], [x, y]).result

    def in_pairs(self, values: Sequence[ir.Value]) -> ir.Value:
        """Combines neighbours first, which rounds less than one running total does."""
        if len(values) == 1:
            return values[0]
        half = len(values) // 2
        return self.combined(self.in_pairs(values[:half]), self.in_pairs(values[half:]))

    @property
    def element(self) -> ir.Type:
        return types.element(self.reduction.access.dtype)

    @property
    def _packed_axis(self) -> str:
        return self.program.packed_axis.strip("k")

    def _slots(self, axis: str, size: Count, problems: Count) -> Count:
        """The slots along an axis. Where problems lie end to end, each may end in a part of a
        slot."""
        grain = self.grains[axis]
        slots = (size + (grain - 1)) // grain
        return slots + problems if axis == self._packed_axis and grain > 1 else slots


def partials_of(program: TileProgram, down: int, across: int) -> list[Partials]:
    """Each reduction's Partials, where a worker reduces so many rows or columns at a time."""
    grains = {program.down: down, program.across: across}
    return [
        Partials(program, x, {axis: 1 if axis == x.kept else y for axis, y in grains.items()})
        for x in program.reductions
    ]


def with_partials(interface: Interface, every: Sequence[Partials]) -> Interface:
    """The interface, with their room in the workspace."""
    if not every:
        return interface
    start = interface.workspace.before_partials
    derived: list[tuple[str, Size]] = [(fields.reducible(x), fact(facts.largest(x))) for x in "mn"]
    end = (start + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT
    for each in every:
        derived.append((each.field, end))
        end = fact(each.field) + each.size
    workspace = replace(interface.workspace, partials=end - start)
    return replace(interface, workspace=workspace, derived=tuple(derived))
