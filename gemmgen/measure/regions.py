"""Host memory laid out as an operand is."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gemmgen.arrays.array import Array, blocks_in
from gemmgen.arrays.columns import host_column
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.arrays.table import Table
from gemmgen.model.dtypes import NIBBLES, DType
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.spec import Operand
from gemmgen.sketches.sketch import dense_dimension

ALIGNMENT = 256
"""The alignment of a region's memory, which is that of a card's allocations."""


class Window(NamedTuple):
    """An array within a region. Its start and its strides count bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def reach(self, element: int) -> tuple[int, int]:
        """The first byte and the end."""
        steps = [max(x - 1, 0) * y for x, y in zip(self.shape, self.strides, strict=True)]
        low, high = sum(x for x in steps if x < 0), sum(x for x in steps if x > 0)
        return self.start + low, self.start + high + element


class Region(NamedTuple):
    """An operand's `size` bytes: one window with these `axes`, or one for each problem."""

    operand: Operand
    axes: str
    windows: Sequence[Window]
    size: int

    def views(self, memory: np.ndarray) -> list[np.ndarray]:
        dtype = NUMPY_DTYPES[_stored_type(self.operand)]
        return [np.ndarray(x.shape, dtype, memory.data, x.start, x.strides) for x in self.windows]


def _stored_type(operand: Operand) -> DType:
    return DType.UINT8 if operand.dtype in NIBBLES else operand.dtype


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def array_region(problem: Problem, operand: Operand) -> Region:
    name = operand.name
    strides = tuple(x or 0 for x in problem.strides(name).values())
    shape = problem.shape(name) | ({operand.taken: problem.rows(name)} if operand.taken else {})
    # A reduction of nothing still has its value.
    shape |= {x: y or 1 for x, y in shape.items() if operand.repeats_along(x)}
    stored = (blocks_in(size, operand.block_along(x)) for x, size in shape.items())
    window = Window(0, tuple(stored), strides)
    return _end_to_end(operand, operand.axes, [window], problem.base(name))


def table_region(table: Table, operand: Operand, sizes: Mapping[str, np.ndarray]) -> Region:
    """The region of a table's entries, whose `sizes` are given for each problem.

    Strides that the table lacks are as small as it allows.
    """
    if not table.problems:
        nothing = (0,) * (1 + len(operand.axes))
        return Region(operand, "p" + operand.axes, [Window(0, nothing, nothing)], 0)
    element, unit = operand.dtype.size, dense_dimension(table)
    alignment = max(table.promised_alignment or 1, element)
    shape = [sizes[axis] * (2 if operand.gate and axis == "n" else 1) for axis in operand.axes]
    shape = [
        np.maximum(x, operand.repeats_along(y)) for x, y in zip(shape, operand.axes, strict=True)
    ]
    shape = [
        -(-x // side) if (side := operand.block_along(y)) else np.ones_like(x)
        for x, y in zip(shape, operand.axes, strict=True)
    ]
    strides, step = dict[int, np.ndarray](), np.full(table.problems, 2 * element)
    for dimension in sorted(range(len(shape)), key=lambda x: (x != unit, -x)):
        given = table.strides[dimension]
        step = -(-step // alignment) * alignment if isinstance(given, Array) else step * 0 + given
        strides[dimension], step = step, abs(step) * np.maximum(shape[dimension], 1)
        if operand.repeats_along(operand.axes[dimension]):
            strides[dimension], step = 0 * step, step * 0 + element
    columns = [host_column(x) for x in (*shape, *(strides[x] for x in range(len(shape))))]
    count = table.problems if any(isinstance(x, np.ndarray) for x in columns) else 1
    windows = [
        Window(
            0, tuple(int(x[i]) for x in shape), tuple(int(strides[x][i]) for x in range(len(shape)))
        )
        for i in range(count)
    ]
    region = _end_to_end(operand, operand.axes, windows, alignment)
    if count == table.problems > 1:
        return region
    # Millions of entries that are alike make one window.
    start, sides, steps = region.windows[0]
    low, high = region.windows[0].reach(element)
    apart = -(-(high - low) // alignment) * alignment
    whole = Window(start, (table.problems, *sides), (apart, *steps))
    return Region(operand, "p" + operand.axes, [whole], whole.reach(element)[1])


def _end_to_end(operand: Operand, axes: str, windows: Sequence[Window], alignment: int) -> Region:
    """Lays windows in a row, each on a multiple of the `alignment` and of nothing greater."""
    placed, size = [], 0
    for window in windows:
        low, high = window.reach(operand.dtype.size)
        start = -(-(size - low) // WIDEST_ACCESS) * WIDEST_ACCESS + alignment % WIDEST_ACCESS
        placed.append(window._replace(start=start))
        size = start + high
    return Region(operand, axes, placed, size)
