"""The shapes and types of the outputs that a call makes, where the caller gave none."""

from collections.abc import Mapping
from typing import cast

from gemmgen.arrays.array import Array, Layout
from gemmgen.arrays.table import Table
from gemmgen.calls import segments, shapes, table_shapes
from gemmgen.calls.axes import frame_of
from gemmgen.calls.operands import Scalar, Value
from gemmgen.calls.options import Settings
from gemmgen.calls.reductions import check_reducible
from gemmgen.calls.shapes import Shape
from gemmgen.calls.types import check_types, reduced_type
from gemmgen.model.dtypes import DType
from gemmgen.model.roles import Mode, role_of


def result_shape(
    mode: Mode, inputs: Mapping[str, Array | Table], settings: Settings
) -> Shape | list[Shape]:
    """The shape of a whole output, or for lists each entry's."""
    a, b, is_gated = inputs["a"], inputs["b"], bool(settings.gate)
    if isinstance(a, Table) and "segments" in inputs:
        return segments.result_shapes(inputs, is_gated)
    if isinstance(a, Table) and isinstance(b, Table):
        tables = {"a": a.layout, "b": b.layout}
        sizes = table_shapes.known_sizes(tables, a.problems, mode == "array", is_gated)
        return list(zip(sizes["m"].tolist(), sizes["n"].tolist(), strict=True))
    factors = [x.layout.shape for x in (a, b, inputs.get("offsets")) if isinstance(x, Array)]
    shape = shapes.ragged_result(*factors) if mode == "ragged" else shapes.strided_result(*factors)
    if "segments" in inputs:
        frame = frame_of(
            mode, {x: y.layout for x, y in inputs.items() if isinstance(y, Array)}, settings
        )
        shape = tuple([frame.sizes[x] for x in frame.batch + frame.matrix])
    shape = shapes.after_gate(shape, factors[1]) if is_gated else shape
    return (*shape[1:], shape[0]) if settings.batch_axis else shape


def reduction_type(output: str, operands: Mapping[str, Value], settings: Settings) -> DType:
    inputs = {name: x.layout for name, x in operands.items() if role_of(name).name != "d"}
    dtypes = {name: x if isinstance(x, DType) else x.dtype for name, x in inputs.items()}
    check_types(dtypes, [name for name, x in inputs.items() if isinstance(x, DType)], settings)
    return reduced_type(output, dtypes, settings)


def reduction_shape(
    output: str, mode: Mode, operands: Mapping[str, Value], settings: Settings
) -> Shape | list[Shape]:
    inputs = {name: x.layout for name, x in operands.items() if role_of(name).name != "d"}
    check_reducible(inputs, settings)
    if mode in ("array", "grouped"):
        kept = "mn".strip(settings.reduced[output])
        factors = {x: y for x, y in operands.items() if not isinstance(y, Scalar)}
        each = cast(list[Shape], result_shape(mode, factors, settings) if kept else [])
        return [(x["mn".index(kept)],) for x in each] if kept else ()
    frame = frame_of(mode, {x: y for x, y in inputs.items() if isinstance(y, Layout)}, settings)
    return frame.shape(role_of(output), frame.own_labels(output, ()))
