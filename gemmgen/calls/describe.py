"""Turns the layouts of a call's operands into a Problem, or says why they do not make one."""

from collections.abc import Mapping
from functools import lru_cache
from math import prod

import numpy as np

from gemmgen.arrays.array import Layout, alignment_of
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls import shapes, table_shapes
from gemmgen.calls.shapes import Axes
from gemmgen.calls.table_shapes import TABLE_AXES, argument_name
from gemmgen.model import fields
from gemmgen.model.dtypes import FLOATS, INTEGERS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Alignment, Placement, Problem
from gemmgen.model.spec import BATCH_AXES, Compute, Mode, Operand, Spec

Layouts = tuple[tuple[str, Layout | TableLayout | None], ...]
"""By operand, in the kernel's order. A number has none."""


# Few, because the layout of a table holds the sizes of all its problems.
@lru_cache(maxsize=128)
def describe(
    mode: Mode,
    layouts: Layouts,
    activation: str | None,
    conjugates: tuple[bool, bool],
    compute: Compute,
) -> Problem:
    arrays = {name: x for name, x in layouts if isinstance(x, Layout)}
    tables = {name: x for name, x in layouts if isinstance(x, TableLayout)}
    dtypes = {name: x.dtype for name, x in layouts if x is not None}
    # An empty list has no type.
    if "a" not in tables or tables["a"].problems:
        check_types(
            {name: x for name, x in dtypes.items() if name in arrays or tables[name].problems}
        )
        if compute == "tf32" and dtypes["a"].real != DType.FLOAT32:
            raise ArgumentError(
                f"compute is 'tf32', but a has type {dtypes['a']}, not float32 or complex64"
            )

    split = shapes.ragged_split(arrays["a"].shape, arrays["b"].shape) if mode == "ragged" else ""
    if "a" in tables:
        count = tables["a"].problems
        axes, sizes, largest, guessed = _table_geometry(arrays, tables, mode == "array")
        is_empty = not (count and sizes["m"] and sizes["n"])
    else:
        axes = shapes.ragged_axes(arrays) if split else shapes.strided_axes(arrays)
        counted = axes["offsets" if split else "d"]
        count = prod(x.size for axis, x in counted.items() if axis in BATCH_AXES)
        sizes = {axis: (axes["a"] | axes["b"])[axis].size for axis in "mnk"}
        largest, guessed = (sizes["m"], sizes["n"]), ""
        is_empty = 0 in arrays["d"].shape
        if bias := tables.get("bias"):
            table_shapes.check_count("bias", bias, count)
            table_shapes.check_widths(np.asarray(bias.sizes(0)), sizes["n"])
    if split:
        sizes[split] = -(-sizes[split] // max(count, 1))

    def described(
        name: str, layout: Layout | TableLayout | None
    ) -> tuple[Operand, Alignment, Placement]:
        if layout is None:
            return Operand(name, dtypes["a"].sums, "number"), Alignment(1, 1), Placement(1, ())
        if isinstance(layout, Layout):
            strides = tuple(x.stride for x in axes[name].values())
            return *_array(name, layout, axes[name], split), Placement(layout.alignment, strides)
        return *_table(name, tables), layout.placement

    operands, alignments, placements = zip(*(described(*entry) for entry in layouts), strict=True)
    asked = dict(zip("ab", conjugates, strict=True))
    conjugated = tuple(
        name
        for name, x in layouts
        if x and x.dtype.parts > 1 and x.conjugate != asked.get(name, False)
    )
    spec = Spec(mode, operands, split, activation, conjugated, compute)
    if activation and dtypes["a"].parts > 1:
        raise ArgumentError(f"activation is {activation!r}, but a has complex type {dtypes['a']}")
    values = ((fields.COUNT, count), *_fields(axes))
    m, n, k = (sizes[axis] for axis in "mnk")
    return Problem(spec, count, m, n, k, largest, alignments, placements, values, is_empty, guessed)


def check_types(dtypes: Mapping[str, DType]) -> None:
    a = dtypes["a"]
    if a not in FLOATS:
        raise ArgumentTypeError(f"a has type {a}; it must be one of {', '.join(FLOATS)}")
    scalars = tuple(dtype for dtype in FLOATS if dtype.parts <= a.parts)
    held = tuple(dtype for dtype in scalars if dtype.real.size <= a.sums.real.size)
    allowed = {
        "b": ("a", (a,)),
        "d": ("a", tuple(dict.fromkeys((a, a.sums)))),
        "c": ("d", (dtypes.get("d"),)),
        "bias": ("a", held),
        "alpha": ("a", scalars),
        "beta": ("a", scalars),
        "offsets": ("a", INTEGERS),
    }
    for name, (other, choices) in allowed.items():
        if name in dtypes and other in dtypes and dtypes[name] not in choices:
            raise ArgumentTypeError(
                f"{argument_name(name)} has type {dtypes[name]}; where {argument_name(other)} has"
                f" type {dtypes[other]}, it must be {' or '.join(map(str, choices))}"
            )


def _table_geometry(
    arrays: Mapping[str, Layout], tables: Mapping[str, TableLayout], is_uniform: bool
) -> tuple[dict[str, Axes], dict[str, int], tuple[int, int], str]:
    count = tables["a"].problems
    known = table_shapes.known_sizes(tables, count, is_uniform)
    if "bias" in arrays and arrays["bias"].shape and "n" in known:
        table_shapes.check_widths(np.array(arrays["bias"].shape[-1]), known["n"])
    axes = {name: shapes.per_problem_axes(name, x, count, None) for name, x in arrays.items()}
    m, n = (table_shapes.largest_size(tables, known, axis) for axis in "mn")
    typical = {axis: table_shapes.typical_size(tables, known, axis) for axis in "mnk"}
    return axes, typical, (m, n), "".join(axis for axis in "mnk" if axis not in known)


def _array(name: str, layout: Layout, axes: Axes, split: str) -> tuple[Operand, Alignment]:
    size, is_empty = layout.dtype.size, 0 in layout.shape
    # A real unit stride is best. An axis of one element serves too, unless offsets cut it.
    dense = [
        axis
        for axis, x in reversed(axes.items())
        if axis not in BATCH_AXES and (x.stride == size or x.size == 1 or is_empty)
    ]
    unit_axis = max(dense, key=lambda axis: (axes[axis].stride == size, axis != split), default="")
    operand = Operand(name, layout.dtype, "array", "".join(axes), unit_axis)
    pitches = [x.stride for axis, x in axes.items() if axis != unit_axis]
    if not unit_axis or min(pitches, default=0) < 0:
        return operand, Alignment(1, 1)
    # Along an axis that offsets cut, a group may start at any element.
    start = alignment_of(*pitches, layout.alignment * (not is_empty), size * (unit_axis == split))
    return operand, Alignment(start, alignment_of(start, axes[unit_axis].size * size))


def _table(name: str, tables: Mapping[str, TableLayout]) -> tuple[Operand, Alignment]:
    layout, axes = tables[name], TABLE_AXES[name]
    unit_axis = "" if layout.unit_dimension is None else axes[layout.unit_dimension]
    alignment = layout.alignment
    # The smallest size counts, so one that only the device knows may end these rows anywhere.
    for other, table in tables.items():
        if (unit_axis, None) in zip(TABLE_AXES[other], table.shape, strict=True):
            alignment = alignment._replace(end=min(alignment.end, layout.dtype.size))
    return Operand(name, layout.dtype, "table", axes, unit_axis), alignment


def _fields(axes: Mapping[str, Axes]) -> list[tuple[str, int]]:
    return [
        field
        for name, dimensions in axes.items()
        for position, (size, stride) in enumerate(dimensions.values())
        for field in ((fields.size(name, position), size), (fields.stride(name, position), stride))
    ]
