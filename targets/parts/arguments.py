"""How a kernel reaches its operands: the argument block, arrays and tables."""

from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from dataclasses import dataclass, field, replace

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import gemm, types, vectors
from gemmgen.dialects.control import when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int, Pointer, all_of
from gemmgen.model import facts, fields
from gemmgen.model.dtypes import DType
from gemmgen.model.kernel import REPACKED_ENTRY_BYTES, Field
from gemmgen.model.problem import LARGEST_SIZE, WIDEST_ACCESS
from gemmgen.model.quantization import WHOLE
from gemmgen.model.spec import Operand
from gemmgen.targets.parts.picks import Blocks, Numbers, Picks, Runs


@dataclass(frozen=True)
class Memory:
    """Where operands live, and whether their elements are sure to be aligned to their size."""

    address_space: int
    is_aligned: bool

    def alignment(self, size: int) -> int:
        return min(size, WIDEST_ACCESS) if self.is_aligned else 1


@dataclass(frozen=True)
class View:
    """Elements in memory. Strides count bytes, and are keyed by axis.

    A picked axis has `picks` and no stride. `start` takes no account of it, so every address must
    name a position along that axis, once. A taken matrix may not be one that `exists`.
    """

    dtype: DType
    start: Pointer
    strides: dict[str, Int | int]
    memory: Memory
    picks: dict[str, Picks] = field(default_factory=dict)
    exists: Int | None = None

    @property
    def element(self) -> ir.Type:
        return types.held(self.dtype)

    def offset(self, position: dict[str, Int]) -> Int | int:
        """A position's bytes from the start. Axes that the view lacks are broadcast."""
        strided = [
            position[axis].to(64) * x for axis, x in self.strides.items() if axis in position
        ]
        picked = [x.offset(position[axis]) for axis, x in self.picks.items() if axis in position]
        return sum(strided + picked)

    def at(self, position: dict[str, Int]) -> Pointer:
        return self.start + self.offset(position)

    def holds(self, position: dict[str, Int]) -> Int | None:
        """Whether an index picks anything there, unless that is sure. It can be read anyway."""
        picked = (x.holds(position[axis]) for axis, x in self.picks.items() if axis in position)
        return all_of(self.exists, *picked)

    def masked(self, position: dict[str, Int], loaded: ir.Value) -> ir.Value:
        """What was loaded from a position, or zeros where nothing is picked."""
        holds = self.holds(position)
        return loaded if holds is None else Number(loaded).where(Number(holds.value), 0).value

    def moved(self, corner: dict[str, Int]) -> "View":
        """The elements from a position on."""
        strided = {axis: x for axis, x in corner.items() if axis not in self.picks}
        picks = {
            axis: x.moved(corner[axis]) if axis in corner else x for axis, x in self.picks.items()
        }
        return replace(self, start=self.at(strided), picks=picks)

    def stepped(self, axis: str, step: int) -> "View":
        """Every `step`th element along an axis."""
        if picks := self.picks.get(axis):
            return replace(self, picks=self.picks | {axis: replace(picks, step=picks.step * step)})
        return replace(self, strides=self.strides | {axis: self.strides[axis] * step})

    def renamed(self, labels: dict[str, str]) -> "View":
        """The view with only these axes, each of which had the given label."""
        strides = {axis: self.strides[x] for axis, x in labels.items() if x not in self.picks}
        picks = {axis: self.picks[x] for axis, x in labels.items() if x in self.picks}
        return replace(self, strides=strides, picks=picks)

    def spacing(self, axis: str) -> Int | int:
        """The stride along an axis, or within its runs. It serves only to guess what is near."""
        return self.picks[axis].index.spacings()[0] if axis in self.picks else self.strides[axis]

    def part(self, number: int) -> "View":
        """The real parts of the elements, or their imaginary ones."""
        return replace(
            self, dtype=self.dtype.real, start=self.start + number * self.dtype.real.size
        )

    def is_aligned(self, unit_axis: str, size: int) -> Int:
        """Whether, at run time, every row starts on a multiple of `size` bytes."""
        bits = self.start.address(32)
        for axis, stride in self.strides.items():
            bits |= 0 if axis in (unit_axis, "p") else Int.of(stride, 32)
        for axis, picks in self.picks.items():
            stride, gap = picks.index.spacings()
            bits |= gap.to(32) | (0 if axis == unit_axis else Int.of(stride, 32))
        return (bits & size - 1).equals(0)

    def load(
        self, pointer: Pointer, count: int | None = None, inside: Int | None = None
    ) -> ir.Value:
        """One real element, or a vector of the parts of adjacent elements. Of those only the
        first `inside` are read, and the rest are zeros."""
        scalar, lanes = types.held(self.dtype), (count or 1) * self.dtype.parts
        type_ = scalar if count is None else types.lanes(lanes, scalar)
        if inside is None:
            return pointer.load(type_, self.memory.alignment(self.dtype.size * (count or 1)))
        mask = vectors.first_lanes(inside * self.dtype.parts, lanes)
        zeros = vectors.zeros(lanes, scalar)
        return llvm.intr_masked_load(type_, pointer.value, mask, pass_thru=zeros, alignment=1)

    def store_first(self, pointer: Pointer, value: ir.Value, inside: Int) -> None:
        mask = vectors.first_lanes(inside * self.dtype.parts, value.type.shape[0])
        llvm.intr_masked_store(value, pointer.value, mask, alignment=1)

    def store(self, pointer: Pointer, value: ir.Value, condition: Int | None = None) -> None:
        count = value.type.shape[0] if isinstance(value.type, ir.VectorType) else 1
        alignment = self.memory.alignment(self.dtype.real.size * count)
        if condition is None:
            pointer.store(value, alignment)
        elif count == 1:
            # LLVM would move all that makes the value into a branch, to be waited for there.
            llvm.intr_masked_store(
                value, pointer.value, vectors.splat(condition.value, 1), alignment=alignment
            )
        else:
            with when(condition):
                pointer.store(value, alignment)


class Arguments:
    """A kernel's argument block. A field joins `layout` when the kernel first asks for it."""

    def __init__(self, block: Pointer, layout: list[Field], memory: Memory) -> None:
        self.block = block
        self.layout = layout
        self.memory = memory
        self._segments: Operand | None = None

    def of_members(self, segments: Operand) -> "Arguments":
        """The arguments for the factors of a call with segments, whose tables and indices may then
        be empty."""
        other = shallow_copy(self)
        other._segments = segments
        return other

    def slot(self, field: Field) -> Pointer:
        if field not in self.layout:
            self.layout.append(field)
        return self.block + 8 * self.layout.index(field)

    def integer(self, name: str) -> Int:
        return Int(self._load(Field(name), types.integer(64)))

    def real(self, name: str) -> ir.Value:
        return self._load(Field(name, "real"), types.element(DType.FLOAT64))

    def pointer(self, name: str) -> Pointer:
        return Pointer.at(self.integer(name), self.memory.address_space)

    def size(self, operand: Operand, axis: str, problem: Int | None = None) -> Int:
        """An operand's size along an axis. With no `problem`, a table's must be uniform.

        A table's columns count stored elements, so its blocks reach as far as whole ones would.
        """
        name = facts.size(operand, axis)
        if operand.storage == "array":
            return self.integer(name)
        if (side := operand.block_along(axis)) == WHOLE:
            return Int.of(LARGEST_SIZE * 2)
        if problem is None:
            return self.integer(fields.column(name).constant) * side
        return self._column(name, problem) * side

    def extent(self, operand: Operand, axis: str, problem: Int | None = None) -> Int:
        """The size, with a gate's two columns as one."""
        size = self.size(operand, axis, problem)
        return size.at_least(0) // 2 if operand.gate and axis == "n" else size

    def array(
        self, operand: Operand, pick: gemm.Pick | None = None, problem: Mapping[str, Int] = {}
    ) -> View:
        """An array's elements. An index that moves along the batch's axes needs the `problem`'s
        place on those."""
        start = self.pointer(fields.address(operand.name))
        whole = self._view(operand, start, _strides(operand, self.integer))
        if pick is None:
            return whole
        strides = {axis: x for axis, x in whole.strides.items() if axis not in pick.axes}
        if not pick.index:
            picks = {x: Picks(self._runs(operand, x, whole.strides[x])) for x in pick.axes}
            return replace(whole, strides=strides, picks=picks)
        numbers = self.numbers(pick, problem)
        if operand.picked:
            return replace(whole, strides=strides, picks=whole.picks | {pick.axes: Picks(numbers)})
        start, exists = start + numbers.offset(Int.of(0)), numbers.holds(Int.of(0))
        return replace(whole, start=start, strides=strides, exists=exists)

    def numbers(self, pick: gemm.Pick, problem: Mapping[str, Int]) -> Numbers:
        """A taken operand's index. Where it picks matrices, the problem's is its one entry."""
        assert pick.index
        operand, axis, index = gemm.operand_of(pick.source), pick.axes, self.array(pick.index)
        entries = index.at({x: y for x, y in problem.items() if x in operand.batch_axes})
        entries = entries if operand.picked else self._readable(entries)
        length = self.size(operand, axis) if operand.picked else Int.of(1)
        if axis == "k":
            # An empty index may have any address. The output has an element, so its word is there.
            readable = self.integer(fields.address("d")) & -index.dtype.size
            entries = entries.where(length > 0, Pointer.at(readable, self.memory.address_space))
        stride, rows = (
            self.integer(x) for x in (facts.stride(operand, axis), fields.rows(operand.name))
        )
        return Numbers(
            stride, rows, entries, index.dtype, index.strides[axis], (length - 1).at_least(0)
        )

    def _runs(self, operand: Operand, axis: str, stride: Int | int) -> Runs:
        gap = self.integer(fields.gap(operand.name, operand.axes.index(axis)))
        return Runs(stride, gap, *map(self.integer, fields.runs(axis)))

    def table_entry(self, operand: Operand, problem: Int) -> View:
        if fields.is_repacked(operand.name):
            return self._repacked_entry(operand, problem)
        unit = self.integer(fields.unit(operand.name))
        strides = _strides(operand, lambda name: self._column(name, problem) * unit)
        address = self._column(fields.address(operand.name), problem)
        address += self._column(fields.offset(operand.name), problem) * unit
        start = Pointer.at(address, self.memory.address_space)
        return self._view(operand, start, strides)

    def _view(self, operand: Operand, start: Pointer, strides: dict[str, Int | int]) -> View:
        sides = {axis: x for axis in strides if (x := operand.block_along(axis)) != 1}
        picks = {axis: Picks(Blocks(strides[axis], x)) for axis, x in sides.items() if x != WHOLE}
        kept = {axis: 0 if axis in sides else x for axis, x in strides.items() if axis not in picks}
        return View(operand.dtype, start, kept, self.memory, picks)

    def table_row(self, operand: Operand, problem: Int) -> list[tuple[Int, Pointer]]:
        """For each column, whether its values differ by problem, and where this one's lies."""
        dimensions = range(len(operand.axes))
        names = [fields.address(operand.name), fields.offset(operand.name)]
        names += [
            each(operand.name, x) for x in dimensions for each in (fields.size, fields.stride)
        ]
        return [
            (~self.integer(fields.column(x).width).equals(0), self._entry(x, problem))
            for x in names
        ]

    def repacked_row(self, copy: Operand, problem: Int) -> tuple[Pointer, Pointer]:
        """Where a table's copy says at which address a problem's matrix is, and with what pitch."""
        row = self.pointer(fields.address(copy.name)) + problem.to(64) * REPACKED_ENTRY_BYTES
        return row, row + REPACKED_ENTRY_BYTES // 2

    def _repacked_entry(self, copy: Operand, problem: Int) -> View:
        address, pitch = (
            Int(x.load(types.integer(64), 8, is_invariant=True))
            for x in self.repacked_row(copy, problem)
        )
        start = Pointer.at(address, self.memory.address_space)
        return View(copy.dtype, start, _strides(copy, lambda _: pitch), self.memory)

    def _entry(self, name: str, problem: Int) -> Pointer:
        column = fields.column(name)
        entry = self.pointer(column.entries) + problem.to(64) * self.integer(column.step)
        return self._readable(entry)

    def _readable(self, entry: Pointer) -> Pointer:
        """An entry's address, or one that can be read in its place. With no member at all, a word
        of the segments stands in. There is one for any tile."""
        if self._segments is None:
            return entry
        word = self.integer(fields.address(self._segments.name)) & -8
        other = Pointer.at(word, self.memory.address_space)
        return entry.where(self.integer(fields.MEMBERS) > 0, other)

    def _column(self, name: str, problem: Int) -> Int:
        """A problem's value in a table. It has no branch, so all columns' loads fly together."""
        column = fields.column(name)
        width = self.integer(column.width).to(32)
        entry = self._entry(name, problem)
        low, high = (
            Int(word.load(types.integer(32), 4, is_invariant=True))
            for word in (entry, entry + (width & 8) // 2)
        )
        value = width.equals(4).select(low, high.to(64) * 2**32 | low.unsigned())
        return width.equals(0).select(self.integer(column.constant), value)

    def _load(self, field: Field, type_: ir.Type) -> ir.Value:
        return self.slot(field).load(type_, 8, is_invariant=True)


def _strides(operand: Operand, load: Callable[[str], Int]) -> dict[str, Int | int]:
    return {
        axis: operand.dtype.size if axis == operand.unit_axis else load(facts.stride(operand, axis))
        for axis in operand.axes
        if not operand.repeats_along(axis)
    } | dict.fromkeys(filter(operand.repeats_along, operand.axes), 0)
