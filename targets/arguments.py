"""How a kernel reaches its operands: the argument block, arrays and tables."""

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import llvm

from gemmgen.dialects import types
from gemmgen.dialects.control import IntVariable, either, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.model import fields
from gemmgen.model.dtypes import DType
from gemmgen.model.kernel import Field
from gemmgen.model.spec import Operand


@dataclass(frozen=True)
class Memory:
    """Where operands live, and whether their elements are sure to be aligned to their size."""

    address_space: int
    is_aligned: bool

    def alignment(self, size: int) -> int:
        return size if self.is_aligned else 1


@dataclass(frozen=True)
class View:
    """Elements in memory. Strides count bytes, and are keyed by axis."""

    dtype: DType
    start: Pointer
    strides: dict[str, Int | int]
    memory: Memory

    def offset(self, position: dict[str, Int]) -> Int | int:
        """Axes that the view lacks are broadcast."""
        return sum(
            position[axis].to(64) * x for axis, x in self.strides.items() if axis in position
        )

    def at(self, position: dict[str, Int]) -> Pointer:
        return self.start + self.offset(position)

    def load(self, pointer: Pointer, count: int | None = None) -> ir.Value:
        """One element, or a vector of adjacent ones."""
        scalar = types.element(self.dtype)
        type_ = scalar if count is None else types.lanes(count, scalar)
        return pointer.load(type_, self.memory.alignment(self.dtype.size * (count or 1)))

    def store(self, pointer: Pointer, value: ir.Value) -> None:
        count = value.type.shape[0] if isinstance(value.type, ir.VectorType) else 1
        pointer.store(value, self.memory.alignment(self.dtype.size * count))


class Arguments:
    """A kernel's argument block. A field joins `layout` when the kernel first asks for it."""

    def __init__(self, block: Pointer, layout: list[Field], memory: Memory) -> None:
        self.block = block
        self.layout = layout
        self.memory = memory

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
        """With no `problem`, a table's sizes must be the same for all."""
        name = fields.size(operand.name, operand.axes.index(axis))
        if operand.storage == "array":
            return self.integer(name)
        if problem is None:
            return self.integer(fields.column(name).constant)
        return self._column(name, problem)

    def array(self, operand: Operand) -> View:
        strides = {
            axis: operand.dtype.size
            if axis == operand.unit_axis
            else self.integer(fields.stride(operand.name, dimension))
            for dimension, axis in enumerate(operand.axes)
        }
        return View(operand.dtype, self.pointer(fields.address(operand.name)), strides, self.memory)

    def table_entry(self, operand: Operand, problem: Int) -> View:
        unit = self.integer(fields.unit(operand.name))
        strides = {
            axis: operand.dtype.size
            if axis == operand.unit_axis
            else self._column(fields.stride(operand.name, dimension), problem) * unit
            for dimension, axis in enumerate(operand.axes)
        }
        address = self._column(fields.address(operand.name), problem)
        address += self._column(fields.offset(operand.name), problem) * unit
        start = Pointer.at(address, self.memory.address_space)
        return View(operand.dtype, start, strides, self.memory)

    def _column(self, name: str, problem: Int) -> Int:
        column = fields.column(name)
        value = IntVariable(self.integer(column.constant))
        with when(~self.integer(column.entries).equals(0)):
            entry = self.pointer(column.entries) + problem.to(64) * self.integer(column.step)
            arms = either(self.integer(column.width).equals(4))
            for arm, width in zip(arms, (4, 8), strict=True):
                with arm:
                    value.set(Int(entry.load(types.integer(8 * width), width)))
        return value.get()

    def _load(self, field: Field, type_: ir.Type) -> ir.Value:
        # Invariant, so that LLVM merges repeated loads and lifts them over the kernel's stores.
        return llvm.load(type_, self.slot(field).value, alignment=8, invariant=True)
