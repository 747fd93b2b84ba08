"""Turns the layouts of a call's operands into a Problem, or says why they do not make one."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gemmgen.arrays.array import Layout, alignment_of
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls import table_shapes
from gemmgen.calls.axes import Axes, Dimension, Frame, axes_of, frame_of
from gemmgen.calls.kinds import kinds_of
from gemmgen.calls.options import Settings
from gemmgen.calls.reductions import check_reducible
from gemmgen.calls.segments import joined_depths, segment_count, segment_sizes
from gemmgen.calls.table_shapes import table_axes
from gemmgen.calls.types import check_types
from gemmgen.model import fields
from gemmgen.model.dtypes import INTEGERS, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import LARGEST_SIZE, Alignment, Kind, Placement, Problem
from gemmgen.model.quantization import OUTPUT_BLOCKS, product_type, scales_of
from gemmgen.model.recorded import cached_unless_recorded
from gemmgen.model.roles import Mode, argument_name, index_of, role_of, whole_of
from gemmgen.model.spec import BATCH_AXES, Gate, Operand, Spec

Layouts = tuple[tuple[str, Layout | TableLayout | DType], ...]
"""Each operand's name and layout, in the kernel's order. A number has only a type."""


class Description(NamedTuple):
    """A Problem, and `labels` for the axis of each array's and table's each given dimension."""

    problem: Problem
    labels: Mapping[str, str]


# Few, because the layout of a table holds the sizes of all its problems.
@cached_unless_recorded(128)
def describe(mode: Mode, layouts: Layouts, settings: Settings) -> Description:
    arrays = {name: x for name, x in layouts if isinstance(x, Layout)}
    tables = {name: x for name, x in layouts if isinstance(x, TableLayout)}
    numbers = {name: x for name, x in layouts if isinstance(x, DType)}
    check_reducible(dict(layouts), settings)
    # An empty list has no type.
    typed: dict[str, Layout | TableLayout] = {
        **arrays,
        **{name: x for name, x in tables.items() if x.problems},
    }
    dtypes = {name: x.dtype for name, x in typed.items()} | numbers
    stays_integer = "a" in dtypes and check_types(dtypes, numbers, settings)
    factors = product_type(dtypes) if "a" in dtypes else DType.FLOAT32

    gate = settings.gate
    if "a" in tables:
        count = tables["a"].problems
        count = segment_count(arrays["segments"].shape) if "segments" in arrays else count
        frame = Frame(mode, {"p": count}, reduced=settings.reduced)
        axes, sizes, largest, guessed, kinds = _table_geometry(arrays, tables, frame, bool(gate))
        is_empty = not (count and (frame.reduced or (sizes["m"] and sizes["n"])))
    else:
        frame = frame_of(mode, arrays, settings)
        axes, count = axes_of(arrays, frame), prod(frame.sizes[x] for x in frame.batch)
        sizes = {axis: (axes["a"] | axes["d"])[axis].size for axis in "mnk"}
        largest, guessed, kinds = dict(sizes), "", ()
        is_empty = all(0 in x.shape for name, x in arrays.items() if role_of(name).name == "d")
        for name, table in tables.items():
            own = {x: np.asarray(table.sizes(i)) for i, x in enumerate(table_axes(name, table))}
            table_shapes.check_count(name, table, count)
            table_shapes.check_covers(name, own, sizes, bool(gate))
    if (split := frame.split) and mode == "ragged":
        sizes[split] = -(-sizes[split] // max(count, 1))
    values = [(fields.COUNT, count), *fields_of(axes)]
    if "segments" in arrays or ("a" in axes and frame.members and _has_more_axes(axes)):
        summed = [frame.sizes[x] for x in frame.members if x not in frame.batch]
        members = tables["a"].problems if "a" in tables else prod(summed)
        among = count if "segments" in arrays else 1
        sizes["k"], largest["k"], more = joined_depths(members, among, sizes["k"], largest["k"])
        values += more

    def described(
        name: str, layout: Layout | TableLayout | DType
    ) -> tuple[Operand, Alignment, Placement]:
        if isinstance(layout, DType):
            dtype = _number_type(name, layout, factors, stays_integer)
            return Operand(name, dtype, "number"), Alignment(1, 1), Placement(1, ())
        own_gate = gate if role_of(name).is_before_the_gate else None
        if isinstance(layout, Layout):
            placement = Placement(layout.alignment, tuple(x.stride for x in axes[name].values()))
            operand, alignment = describe_array(name, layout, axes[name], split, own_gate)
        else:
            (operand, alignment), placement = _table(name, tables, own_gate), layout.placement
        if any(role_of(x).part_of == "d" for x in typed):
            operand, alignment = beside_quantized_output(operand, alignment)
        if reduced := frame.reduced.get(name):
            whole = operand.axes if "_" not in operand.axes else "mn"
            operand = replace(operand, axes=whole, unit_axis="", reduced=reduced)
        return operand, Alignment(1, 1) if reduced else alignment, placement

    operands, alignments, placements = zip(*(described(*entry) for entry in layouts), strict=True)
    conjugated = tuple(
        name
        for name, x in typed.items()
        if x.dtype.parts > 1 and x.conjugate != settings.conjugates(name)
    )
    spec = Spec(
        mode,
        operands,
        split,
        settings.activation,
        conjugated,
        settings.compute,
        settings.epilogue,
        settings.extras,
        stays_integer,
        settings.batch_invariant,
    )
    _check_blocks(spec, frame)
    m, n, k = (sizes[axis] for axis in "mnk")
    problem = Problem(
        spec,
        count,
        m,
        n,
        k,
        (largest["m"], largest["n"]),
        alignments,
        placements,
        tuple(values),
        is_empty,
        guessed,
        largest["k"],
        kinds,
        max_sms=settings.max_sms,
    )
    return Description(problem, _labels_of(arrays, tables, frame))


def _labels_of(
    arrays: Mapping[str, Layout], tables: Mapping[str, TableLayout], frame: Frame
) -> dict[str, str]:
    labels = {name: table_axes(name, x) for name, x in tables.items()}
    for name, x in arrays.items():
        if role_of(name).picks_for:
            continue
        labels[name] = own_labels = frame.own_labels(name, x.shape)[::-1][: len(x.shape)][::-1]
        if x.picking and not role_of(name).part_of:
            stop, index = x.picking.dimension + 1, index_of(name)
            labels[index] = own_labels[stop - len(arrays[index].shape) : stop]
    return labels


def _has_more_axes(axes: Mapping[str, Axes]) -> bool:
    """Whether any summed axis is left, of more than one element."""
    return len(axes["a"]) > len(axes["d"])


def beside_quantized_output(operand: Operand, alignment: Alignment) -> tuple[Operand, Alignment]:
    """An operand as a call with a quantized output sees it: D has no unit stride along m.

    Vectors must run along n, since a block's columns lie in one thread, or in neighbours.
    """
    if (operand.name, operand.unit_axis) == ("d", "m"):
        return replace(operand, unit_axis=""), Alignment(1, 1)
    return operand, alignment


def _check_blocks(spec: Spec, frame: Frame) -> None:
    for scales in spec.output_scales:
        whole = spec[whole_of(scales.name)]
        name, block = argument_name(whole.name), tuple(x or None for x in scales.block)
        if block not in OUTPUT_BLOCKS:
            raise ArgumentError(
                f"{name} has blocks of {block}; they must be {' or '.join(map(str, OUTPUT_BLOCKS))}"
            )
        if "n" not in frame.matrix:
            raise ArgumentError(f"{name} is Quantized, but b is 1-D, so it has no columns")
        if spec.packed_axis == "n":
            raise ArgumentError(f"{name} is Quantized, but offsets cut its columns, and its blocks")
        has_c = any(x.name == "c" for x in spec.operands)
        if spec.packed_axis == "m" and has_c and whole.name == "d" and not spec["b"].gate:
            raise ArgumentError(
                f"{name} is Quantized, so c cannot be copied past the last offset;"
                " pass it in extras=, and add it in the epilogue"
            )
    if spec.quantized == "ab":
        a, b = (spec[scales_of(x)].block_along("k") or None for x in "ab")
        if a != b or a == 1:
            raise ArgumentError(
                f"along k, a has blocks of {a} and b of {b}; two quantized factors need the same"
                " block there, of more than 1"
            )


def _number_type(name: str, given: DType, a: DType, stays_integer: bool) -> DType:
    """The type in which the kernel takes a number."""
    if role_of(name).multiplies:
        return DType.INT64 if stays_integer else a.floating
    if given in INTEGERS and (role_of(name).part_of or not role_of(name).types.is_real):
        return given
    return a.floating if given.parts > 1 else a.floating.real


def _table_geometry(
    arrays: Mapping[str, Layout],
    tables: Mapping[str, TableLayout],
    frame: Frame,
    is_gated: bool,
) -> tuple[dict[str, Axes], dict[str, int], dict[str, int], str, tuple[Kind, ...]]:
    """The arrays' axes, the typical and the largest sizes, the guessed axes, and any kinds."""
    is_joined, is_uniform = "segments" in arrays, frame.mode == "array"
    sizes_of = segment_sizes if is_joined else table_shapes.known_sizes
    known = sizes_of(tables, frame.sizes["p"], is_uniform, is_gated)
    if (
        is_joined
        and not is_uniform
        and all(role_of(x).name != "d" or x in frame.reduced for x in tables)
    ):
        raise ArgumentError(
            "epilogue returns only reductions, so nothing gives the segments of gemm_grouped their"
            " shapes; return the result too"
        )
    axes = axes_of(arrays, frame)
    largest = {axis: table_shapes.largest_size(tables, known, axis) for axis in "mnk"}
    if frame.reduced and LARGEST_SIZE in (largest["m"], largest["n"]):
        raise ArgumentError(
            "epilogue returns a reduction, whose workspace needs bounds on m and n;"
            " give max_shape to the Pointers whose sizes are on the device"
        )
    for name, own in axes.items():
        if name in frame.reduced:
            own |= {axis: Dimension(largest[axis], 0) for axis in "mn"}
            continue
        table_shapes.check_covers(name, {axis: x.size for axis, x in own.items()}, known, is_gated)
        if is_gated and role_of(name).is_before_the_gate and "n" in own and own["n"].size % 2:
            raise ArgumentError(
                f"{name} has shape {arrays[name].shape};"
                " with a gate it needs an even number of columns"
            )
    typical = {axis: table_shapes.typical_size(tables, known, axis) for axis in "mnk"}
    guessed = "".join(axis for axis in "mnk" if axis not in known)
    return axes, typical, largest, guessed, () if is_uniform or is_joined else kinds_of(known)


def describe_array(
    name: str, layout: Layout, axes: Axes, split: str, gate: Gate | None
) -> tuple[Operand, Alignment]:
    size, is_empty = layout.dtype.size, 0 in layout.shape
    taken = "".join(axis for axis, x in axes.items() if x.rows is not None)
    sides = dict(zip([*axes][-2:], layout.block[-2:], strict=False))
    # So one kernel takes scales of any strides. Nibbles adjoin only along the axis of their pairs.
    others = "".join(x for x, side in sides.items() if role_of(name).part_of or side == 1)
    # A real unit stride is best. An axis of one element serves too, unless offsets cut it.
    dense = [
        axis
        for axis, x in reversed(axes.items())
        if axis not in BATCH_AXES + taken + others
        and (x.stride == size or x.size in (1, sides.get(axis, 1)) or is_empty)
    ]
    unit_axis = max(dense, key=lambda axis: (axes[axis].stride == size, axis != split), default="")
    gate = gate if "n" in axes else None
    picked = taken.strip(BATCH_AXES)
    operand = Operand(name, layout.dtype, "array", "".join(axes), unit_axis, gate, picked, taken)
    operand = replace(operand, block=layout.block[-2:]) if layout.block else operand
    pitches = [x.stride for axis, x in axes.items() if axis != unit_axis]
    if not unit_axis or min(pitches, default=0) < 0:
        return operand, Alignment(1, 1)
    packing = operand.block_along(unit_axis)
    if operand.has_halved_rows:
        pitches.append(axes["n"].size // 2 * size if packing == 1 else 1)
    # Along an axis that offsets cut, a group may start at any element.
    start = alignment_of(*pitches, layout.alignment * (not is_empty), size * (unit_axis == split))
    return operand, Alignment(start, alignment_of(start, axes[unit_axis].size // packing * size))


def _table(
    name: str, tables: Mapping[str, TableLayout], gate: Gate | None
) -> tuple[Operand, Alignment]:
    layout, axes = tables[name], table_axes(name, tables[name])
    unit_axis = "" if layout.unit_dimension is None else axes[layout.unit_dimension]
    operand = Operand(name, layout.dtype, "table", axes, unit_axis, gate if "n" in axes else None)
    operand, (start, end) = replace(operand, block=layout.block), layout.alignment
    if operand.has_halved_rows:
        columns = layout.sizes(axes.index("n"))
        half = 1 if columns is None or layout.block else int(np.gcd.reduce(columns // 2))
        start = alignment_of(start, half * layout.dtype.size)
    # The smallest size counts, so one that only the device knows may end these rows anywhere.
    for other, table in tables.items():
        if (unit_axis, None) in zip(table_axes(other, table), table.shape, strict=True):
            end = min(end, layout.dtype.size)
    return operand, Alignment(start, min(start, end))


def fields_of(axes: Mapping[str, Axes]) -> list[tuple[str, int]]:
    found = []
    for name, dimensions in axes.items():
        for position, (size, stride, rows) in enumerate(dimensions.values()):
            found += [(fields.size(name, position), size), (fields.stride(name, position), stride)]
            found += [] if rows is None else [(fields.rows(name), rows)]
    return found
