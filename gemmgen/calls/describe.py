"""Turns the layouts of a call's operands into a Problem, or says why they do not make one."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod

import numpy as np

from gemmgen.arrays.array import Layout, alignment_of
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls import shapes, table_shapes
from gemmgen.calls.names import BEFORE_THE_GATE
from gemmgen.calls.shapes import Axes
from gemmgen.calls.table_shapes import table_axes
from gemmgen.calls.types import Arithmetic, check_types
from gemmgen.model import fields
from gemmgen.model.dtypes import INTEGERS, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Alignment, Placement, Problem
from gemmgen.model.spec import BATCH_AXES, Gate, Mode, Operand, Spec, role

Layouts = tuple[tuple[str, Layout | TableLayout | DType], ...]
"""By operand, in the kernel's order. A number has only a type."""


# Few, because the layout of a table holds the sizes of all its problems.
@lru_cache(maxsize=128)
def describe(mode: Mode, layouts: Layouts, arithmetic: Arithmetic) -> Problem:
    arrays = {name: x for name, x in layouts if isinstance(x, Layout)}
    tables = {name: x for name, x in layouts if isinstance(x, TableLayout)}
    numbers = {name: x for name, x in layouts if isinstance(x, DType)}
    # An empty list has no type.
    typed: dict[str, Layout | TableLayout] = {
        **arrays,
        **{name: x for name, x in tables.items() if x.problems},
    }
    dtypes = {name: x.dtype for name, x in typed.items()} | numbers
    stays_integer = "a" in dtypes and check_types(dtypes, numbers, arithmetic)

    gate = arithmetic.gate
    split = shapes.ragged_split(arrays["a"].shape, arrays["b"].shape) if mode == "ragged" else ""
    if "a" in tables:
        count = tables["a"].problems
        axes, sizes, largest, guessed = _table_geometry(arrays, tables, mode == "array", bool(gate))
        is_empty = not (count and sizes["m"] and sizes["n"])
    else:
        axes = (shapes.ragged_axes if split else shapes.strided_axes)(arrays, bool(gate))
        counted = axes["offsets" if split else "d"]
        count = prod(x.size for axis, x in counted.items() if axis in BATCH_AXES)
        sizes = {axis: (axes["a"] | axes["d"])[axis].size for axis in "mnk"}
        largest, guessed = dict(sizes), ""
        is_empty = 0 in arrays["d"].shape
        if bias := tables.get("bias"):
            table_shapes.check_count("bias", bias, count)
            table_shapes.check_covers("bias", {"n": np.asarray(bias.sizes(0))}, sizes, bool(gate))
    if split:
        sizes[split] = -(-sizes[split] // max(count, 1))

    def described(
        name: str, layout: Layout | TableLayout | DType
    ) -> tuple[Operand, Alignment, Placement]:
        if isinstance(layout, DType):
            dtype = _number_type(name, layout, dtypes.get("a", DType.FLOAT32), stays_integer)
            return Operand(name, dtype, "number"), Alignment(1, 1), Placement(1, ())
        own_gate = gate if name in BEFORE_THE_GATE else None
        if isinstance(layout, Layout):
            placement = Placement(layout.alignment, tuple(x.stride for x in axes[name].values()))
            return *_array(name, layout, axes[name], split, own_gate), placement
        return *_table(name, tables, own_gate), layout.placement

    operands, alignments, placements = zip(*(described(*entry) for entry in layouts), strict=True)
    asked = dict(zip("ab", arithmetic.conjugates, strict=True))
    conjugated = tuple(
        name
        for name, x in typed.items()
        if x.dtype.parts > 1 and x.conjugate != asked.get(name, False)
    )
    spec = Spec(
        mode,
        operands,
        split,
        arithmetic.activation,
        conjugated,
        arithmetic.compute,
        arithmetic.epilogue,
        arithmetic.extras,
        stays_integer,
    )
    values = ((fields.COUNT, count), *_fields(axes))
    m, n, k = (sizes[axis] for axis in "mnk")
    return Problem(
        spec,
        count,
        m,
        n,
        k,
        (largest["m"], largest["n"]),
        alignments,
        placements,
        values,
        is_empty,
        guessed,
        largest["k"],
    )


def _number_type(name: str, given: DType, a: DType, stays_integer: bool) -> DType:
    """The type in which the kernel takes it."""
    if name in ("alpha", "beta"):
        return DType.INT64 if stays_integer else a.floating
    if role(name) == "extra" and given in INTEGERS:
        return given
    return a.floating if given.parts > 1 else a.floating.real


def _table_geometry(
    arrays: Mapping[str, Layout],
    tables: Mapping[str, TableLayout],
    is_uniform: bool,
    is_gated: bool,
) -> tuple[dict[str, Axes], dict[str, int], dict[str, int], str]:
    count = tables["a"].problems
    known = table_shapes.known_sizes(tables, count, is_uniform, is_gated)
    axes = {name: shapes.per_problem_axes(name, x, count) for name, x in arrays.items()}
    for name, own in axes.items():
        table_shapes.check_covers(name, {axis: x.size for axis, x in own.items()}, known, is_gated)
        if is_gated and name in BEFORE_THE_GATE and "n" in own and own["n"].size % 2:
            raise ArgumentError(
                f"{name} has shape {arrays[name].shape};"
                " with a gate it needs an even number of columns"
            )
    largest = {axis: table_shapes.largest_size(tables, known, axis) for axis in "mnk"}
    typical = {axis: table_shapes.typical_size(tables, known, axis) for axis in "mnk"}
    return axes, typical, largest, "".join(axis for axis in "mnk" if axis not in known)


def _array(
    name: str, layout: Layout, axes: Axes, split: str, gate: Gate | None
) -> tuple[Operand, Alignment]:
    size, is_empty = layout.dtype.size, 0 in layout.shape
    # A real unit stride is best. An axis of one element serves too, unless offsets cut it.
    dense = [
        axis
        for axis, x in reversed(axes.items())
        if axis not in BATCH_AXES and (x.stride == size or x.size == 1 or is_empty)
    ]
    unit_axis = max(dense, key=lambda axis: (axes[axis].stride == size, axis != split), default="")
    gate = gate if "n" in axes else None
    operand = Operand(name, layout.dtype, "array", "".join(axes), unit_axis, gate)
    pitches = [x.stride for axis, x in axes.items() if axis != unit_axis]
    if not unit_axis or min(pitches, default=0) < 0:
        return operand, Alignment(1, 1)
    if operand.has_halved_rows:
        pitches.append(axes["n"].size // 2 * size)
    # Along an axis that offsets cut, a group may start at any element.
    start = alignment_of(*pitches, layout.alignment * (not is_empty), size * (unit_axis == split))
    return operand, Alignment(start, alignment_of(start, axes[unit_axis].size * size))


def _table(
    name: str, tables: Mapping[str, TableLayout], gate: Gate | None
) -> tuple[Operand, Alignment]:
    layout, axes = tables[name], table_axes(name, tables[name])
    unit_axis = "" if layout.unit_dimension is None else axes[layout.unit_dimension]
    operand = Operand(name, layout.dtype, "table", axes, unit_axis, gate if "n" in axes else None)
    start, end = layout.alignment
    if operand.has_halved_rows:
        columns = layout.sizes(axes.index("n"))
        half = 1 if columns is None else int(np.gcd.reduce(columns // 2))
        start = alignment_of(start, half * layout.dtype.size)
    # The smallest size counts, so one that only the device knows may end these rows anywhere.
    for other, table in tables.items():
        if (unit_axis, None) in zip(table_axes(other, table), table.shape, strict=True):
            end = min(end, layout.dtype.size)
    return operand, Alignment(start, min(start, end))


def _fields(axes: Mapping[str, Axes]) -> list[tuple[str, int]]:
    return [
        field
        for name, dimensions in axes.items()
        for position, (size, stride) in enumerate(dimensions.values())
        for field in ((fields.size(name, position), size), (fields.stride(name, position), stride))
    ]
