"""The Sketch, and the layouts that it stands for at given sizes."""

from collections.abc import Container, Mapping
from typing import ClassVar, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gemmgen.arrays.array import NOWHERE, Layout, Picking
from gemmgen.arrays.columns import Column, host_column
from gemmgen.arrays.placeholder import PLACEHOLDERS, Placeholder
from gemmgen.arrays.table import Table
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.describe import Layouts, describe
from gemmgen.calls.operands import Scalar, number_of
from gemmgen.calls.options import Settings
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.formula import parse_number
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.roles import Mode, Place, index_of, role_of, slots, taken_by
from gemmgen.sketches.extents import Values, in_blocks, value_of


class Span(Struct, frozen=True):
    first: int
    last: int
    step: int = 1

    @property
    def sizes(self) -> range:
        return range(self.first, self.last + 1, self.step)


Sizes = dict[str, int | Span | tuple[int, ...]]
"""By letter: a size, a range, or a size for each problem."""


def largest_of(sizes: Sizes) -> dict[str, int | tuple[int, ...]]:
    return {letter: x.last if isinstance(x, Span) else x for letter, x in sizes.items()}


def count_letter(table: str, sizes: Container[str]) -> str:
    """The letter for how many entries a table has."""
    return "q" if "q" in sizes and role_of(table).is_of_a_factor else "p"


def dense_dimension(table: Table) -> int | None:
    """The dimension of a table's entries whose stored elements are adjacent, if any.

    Scales may have one, though no kernel knows.
    """
    if table.block and table.dtype not in NIBBLES:
        return table.unit_dimension(range(len(table.shape)))
    return table.layout.unit_dimension


class Number(Struct, frozen=True, tag="number"):
    name: str
    text: str
    storage: ClassVar = "number"

    @property
    def scalar(self) -> Scalar:
        return number_of(self.name, parse_number(self.text))


class Matrices(Struct, frozen=True, tag="matrices"):
    """An array, or the entries of a table. `extents.py` explains the shape and the strides.

    `alignment` is that of its address, or of a table's addresses and unknown strides. `block` is
    as in an Operand.
    """

    name: str
    dtype: DType
    storage: Literal["array", "table"]
    shape: tuple[str, ...]
    strides: tuple[str, ...]
    alignment: int = WIDEST_ACCESS
    conjugate: bool = False
    max_shape: tuple[int, ...] | None = None
    picking: Picking | None = None
    block: tuple[int, ...] = ()

    def layout(self, sizes: Values) -> Layout | TableLayout:
        if self.storage == "table":
            return self.table(sizes).layout._replace(conjugate=self.conjugate)
        shape = tuple(self._one(x, sizes, None) for x in self.shape)
        counts = in_blocks(sizes, self.shape, self.block)
        strides = tuple(self._one(x, counts, self.dtype.size) for x in self.strides)
        block = self.block and (1,) * (len(shape) - 2) + self.block
        rest = self.alignment, self.conjugate, self.picking, block
        return Layout(self.dtype, shape, strides, *rest)

    def table(self, sizes: Values) -> Table:
        """A table with a Placeholder for its addresses, and for each column that is unknown."""
        count = self._one(count_letter(self.name, sizes), sizes, None)
        unknown = PLACEHOLDERS.view(self.name, Placeholder((count,), DType.INT64))
        sizes = in_blocks(sizes, self.shape, self.block)

        def column(extent: str, element: int | None) -> Column:
            value = value_of(extent, sizes, element)
            if isinstance(value, np.ndarray):
                return host_column(value)
            return unknown if value is None else value

        shape = tuple(column(x, None) for x in self.shape)
        strides = tuple(column(x, self.dtype.size) for x in self.strides)
        letters = "".join(self.shape).lower().replace("h", "n").replace("1", "_")
        role = role_of(self.name)
        axes = letters if role.repeats or ("_" in letters and not role.is_of_a_factor) else None
        promises = self.alignment, self.max_shape
        return Table(
            self.dtype,
            count,
            unknown,
            0,
            shape,
            strides,
            1,
            NOWHERE,
            PLACEHOLDERS,
            *promises,
            axes=axes,
            block=self.block,
        )

    def _one(self, extent: str, sizes: Values, element: int | None) -> int:
        if (value := value_of(extent, sizes, element)) is None or isinstance(value, np.ndarray):
            raise ArgumentError(f"{self.name} has {extent!r} where it needs one known number")
        return value


class Sketch(Struct, frozen=True):
    """A call with no arrays, whose shapes and strides are written in letters.

    `operands` are in the kernel's order, with the batch first even if `batch_axis` is not.
    """

    mode: Mode
    sizes: Sizes
    operands: tuple[Matrices | Number, ...]
    settings: Settings

    @staticmethod
    def of(
        mode: Mode, sizes: Sizes, given: Mapping[str, Matrices | Number], settings: Settings
    ) -> "Sketch":
        """Puts operands in order, with the defaults, and refuses those that make no call."""
        operands: dict[str, Matrices | Number] = {}
        for name, role, _, storages in slots(mode, settings.outputs, settings.extras):
            if role.needs and role.needs not in given:
                continue
            if name in given:
                operands[name] = given[name]
                storages = ["array"] if settings.reduced.get(name) == "mn" else storages
                if given[name].storage not in storages:
                    flags = " or ".join(f"--{x}" for x in storages)
                    raise ArgumentError(f"in the {mode} mode, {name} must be given by {flags}")
            elif role.default is not None:
                operands[name] = Number(name, repr(role.default))
            elif role.is_required:
                raise ArgumentError(f"the operand {name} is missing")
        for operand in operands.values():
            _check_index(operand, operands)
        for name in given.keys() - operands:
            raise ArgumentError(f"the operand {name} has no part in this call")
        return Sketch(mode, sizes, tuple(operands.values()), settings)

    @property
    def ranges(self) -> dict[str, range]:
        return {letter: x.sizes for letter, x in self.sizes.items() if isinstance(x, Span)}

    @property
    def largest(self) -> dict[str, int | tuple[int, ...]]:
        return largest_of(self.sizes)

    @property
    def unpinned(self) -> "Sketch":
        return replace(self, settings=replace(self.settings, config=None))

    @property
    def numbers(self) -> dict[str, Scalar]:
        return {x.name: x.scalar for x in self.operands if isinstance(x, Number)}

    def layouts(self, chosen: Values) -> Layouts:
        """The operands' layouts at the `chosen` sizes. Any other range is at its largest."""
        sizes = {**self.largest, **chosen}
        return tuple(
            (x.name, x.scalar.layout if isinstance(x, Number) else x.layout(sizes))
            for x in self.operands
        )

    def problem(self, chosen: Values) -> Problem:
        return describe(self.mode, self.layouts(chosen), self.settings).problem


def _check_index(operand: Matrices | Number, operands: Mapping[str, Matrices | Number]) -> None:
    """Refuses a taken operand and its index unless they come together, and agree in shape."""
    name = taken_by(operand.name)
    if role_of(name).place in (Place.INDEX, Place.BLOCKS):
        return
    taken, index = operands.get(name), operands.get(index_of(name))
    picking = taken.picking if isinstance(taken, Matrices) else None
    if picking and isinstance(taken, Matrices) and isinstance(index, Matrices):
        stop = picking.dimension + 1
        if (
            index.shape
            and stop <= len(taken.shape)
            and taken.shape[:stop][-len(index.shape) :] == index.shape
        ):
            return
    if picking or index:
        raise ArgumentError(
            f"--take {name} and --array {index_of(name)} need each other,"
            " and the index has the size of the dimension that is taken"
        )
