"""Checks a call's arguments, and makes its result if none was given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gemmgen.arrays.array import NOWHERE, Array, Device, Library
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.placeholder import PLACEHOLDERS
from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.table import Table
from gemmgen.calls import shapes, table_shapes
from gemmgen.calls.check import check_contents
from gemmgen.calls.describe import describe
from gemmgen.calls.options import Settings, scalar, settings_of
from gemmgen.calls.overlap import check_output
from gemmgen.calls.table_shapes import argument_name
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Mode

Value = Array | Table | complex


class Call(NamedTuple):
    """A checked call. `operands` are in the kernel's order, and `d` is the output."""

    problem: Problem
    operands: dict[str, Value]
    settings: Settings
    device: Device
    library: Library
    stream: int
    result: Any


def bind(
    mode: Mode, arrays: Mapping[str, Any], out: Any, options: Mapping[str, Any], dry: bool = False
) -> Call:
    """`arrays` holds a, b, c and any offsets. A `dry` call allocates nothing."""
    settings = settings_of(options)
    wrap: Callable[[str, Any], Array | Table] = table_of if mode in ("array", "grouped") else view
    if settings.batch_axis:
        if mode != "strided":
            raise ArgumentError(f"batch_axis is {settings.batch_axis}, which only gemm takes")
        wrap = _batch_first
    a: Array | Table = wrap("a", arrays["a"])
    operands: dict[str, Value] = {"a": a, "b": wrap("b", arrays["b"])}
    if mode == "ragged":
        operands["offsets"] = view("offsets", arrays["offsets"])
    if arrays["c"] is not None:
        operands["c"] = wrap("c", arrays["c"])
    if (bias := options.get("bias")) is not None:
        is_list = mode != "strided" and not is_array(bias)
        operands["bias"] = Table.of("bias", bias, 1) if is_list else view("bias", bias)
    _add_scalars(operands, options, DType.COMPLEX128 if _is_empty_list(a) else a.layout.dtype)
    inputs = {name: x for name, x in operands.items() if not isinstance(x, complex)}

    given = None if out is None else wrap("out", out)
    place = _common_place(inputs if given is None else {**inputs, "d": given}, dry)
    device, library = place.device, place.library
    stream = _stream(settings, place, inputs)
    if given is None:
        if isinstance(arrays["a"], Pointers) or isinstance(arrays["b"], Pointers):
            raise ArgumentError("out is None; a call with Pointers needs out")
        maker = PLACEHOLDERS if dry else library
        dtype = settings.out_dtype or a.layout.dtype
        shape = _result_shape(mode, inputs, settings.batch_axis)
        if isinstance(shape, list):
            out = [maker.empty(each, dtype, device, stream) for each in shape]
        else:
            out = maker.empty(shape, dtype, device, stream)
    operands["d"] = d = wrap("out", out) if given is None else given
    if settings.out_dtype not in (None, d.layout.dtype) and not _is_empty_list(d):
        raise ArgumentTypeError(
            f"out_dtype is {settings.out_dtype}, but out has type {d.layout.dtype}"
        )

    layouts = tuple(
        [(n, None if isinstance(x, complex) else x.layout) for n, x in operands.items()]
    )
    problem = describe(
        mode, layouts, settings.activation, (settings.conj_a, settings.conj_b), settings.compute
    )
    if settings.check and not dry:
        check_contents(problem, {**inputs, "d": d}, stream)
    if given is not None:
        check_output(given, inputs)
        if not dry and not isinstance(out, Pointers):
            for entry in given.entries if isinstance(given, Table) else (given,):
                entry.library.note_write(entry.owner)
    return Call(problem, operands, settings, device, library, stream, out)


def _batch_first(name: str, given: Any) -> Array:
    array = view(name, given)
    shape, strides = array.layout.shape, array.layout.strides
    if len(shape) != 3:
        raise ArgumentError(f"{name} has shape {shape}; with batch_axis=-1 it must be 3-D")
    moved = array.layout._replace(shape=(shape[2], *shape[:2]), strides=(strides[2], *strides[:2]))
    return array._replace(layout=moved)


def _add_scalars(operands: dict[str, Value], options: Mapping[str, Any], product: DType) -> None:
    operands["alpha"] = scalar("alpha", options.get("alpha", 1.0), product)
    given = options.get("beta")
    beta = None if given is None else scalar("beta", given, product)
    if "c" in operands:
        operands["beta"] = 1 + 0j if beta is None else beta
    elif beta is not None and beta != 0:
        shown = given if isinstance(beta, complex) else "an array"
        raise ArgumentError(f"beta is {shown}, but c is None")


def _common_place(operands: Mapping[str, Array | Table], dry: bool) -> Array | Table:
    """The first operand that has a device, which all the others share."""
    first, place = "a", operands["a"]
    for name, operand in operands.items():
        if operand.device == NOWHERE:
            if not dry and not _is_empty_list(operand):
                raise ArgumentTypeError(
                    f"{argument_name(name)} is a Placeholder, which only gemmgen.plan takes"
                )
        elif place.device == NOWHERE:
            first, place = name, operand
        elif operand.device != place.device:
            raise ArgumentError(
                f"{argument_name(name)} is on {operand.device}, but {first} is on {place.device}"
            )
    return place


def _is_empty_list(operand: Array | Table) -> bool:
    """Such an operand has neither a type nor a device."""
    return isinstance(operand, Table) and not operand.problems


def _stream(settings: Settings, place: Array | Table, inputs: Mapping[str, Array | Table]) -> int:
    if settings.stream is None:
        return place.library.current_stream(place.device)
    if place.device.kind == "cpu":
        raise ArgumentError(f"stream is {settings.stream}, but the operands are on {place.device}")
    for name, operand in inputs.items():
        # On a card only such a copy is read-only.
        is_copy = (
            operand.first_read_only is not None
            if isinstance(operand, Table)
            else not operand.writable
        )
        if is_copy and settings.stream != place.library.current_stream(place.device):
            raise ArgumentError(
                f"stream is {settings.stream}, but {name} is a lazy negation or conjugate that"
                " PyTorch would resolve on the current stream; resolve it first"
            )
    return settings.stream


def _result_shape(
    mode: Mode, inputs: Mapping[str, Array | Table], batch_axis: int
) -> shapes.Shape | list[shapes.Shape]:
    a, b = inputs["a"], inputs["b"]
    if isinstance(a, Table) and isinstance(b, Table):
        tables = {"a": a.layout, "b": b.layout}
        sizes = table_shapes.known_sizes(tables, a.problems, mode == "array")
        return list(zip(sizes["m"].tolist(), sizes["n"].tolist(), strict=True))
    factors = [x.layout.shape for x in (a, b, inputs.get("offsets")) if isinstance(x, Array)]
    shape = shapes.ragged_result(*factors) if mode == "ragged" else shapes.strided_result(*factors)
    return (*shape[1:], shape[0]) if batch_axis else shape
