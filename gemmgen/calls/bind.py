"""Checks a call's arguments, and makes its result if none was given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmgen.arrays.array import NOWHERE, Array, Device, Library
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.placeholder import PLACEHOLDERS
from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.table import Table
from gemmgen.calls import shapes, table_shapes
from gemmgen.calls.describe import describe
from gemmgen.calls.options import Settings, scalar, settings_of
from gemmgen.calls.overlap import check_output
from gemmgen.calls.table_shapes import argument_name
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Mode

Value = Array | Table | float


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
    wrap = table_of if mode in ("array", "grouped") else view
    a: Array | Table = wrap("a", arrays["a"])
    operands: dict[str, Value] = {"a": a, "b": wrap("b", arrays["b"])}
    if mode == "ragged":
        operands["offsets"] = view("offsets", arrays["offsets"])
    if arrays["c"] is not None:
        operands["c"] = wrap("c", arrays["c"])
    if (bias := options.get("bias")) is not None:
        is_list = mode != "strided" and not is_array(bias)
        operands["bias"] = Table.of("bias", bias, 1) if is_list else view("bias", bias)
    _add_scalars(operands, options)
    inputs = {name: x for name, x in operands.items() if not isinstance(x, float)}

    given = None if out is None else wrap("out", out)
    place = _common_place(inputs if given is None else {**inputs, "d": given}, dry)
    device, library = place.device, place.library
    stream = _stream(settings, place)
    if given is None:
        if isinstance(arrays["a"], Pointers) or isinstance(arrays["b"], Pointers):
            raise ArgumentError("out is None; a call with Pointers needs out")
        maker = PLACEHOLDERS if dry else library
        out = _new_result(mode, inputs, settings.out_dtype or a.layout.dtype, maker, device, stream)
    operands["d"] = d = wrap("out", out) if given is None else given
    if settings.out_dtype not in (None, d.layout.dtype) and not _is_empty_list(d):
        raise ArgumentTypeError(
            f"out_dtype is {settings.out_dtype}, but out has type {d.layout.dtype}"
        )

    layouts = tuple([(n, None if isinstance(x, float) else x.layout) for n, x in operands.items()])
    problem = describe(mode, layouts, settings.activation)
    if given is not None:
        check_output(given, inputs)
        if not dry and not isinstance(out, Pointers):
            for entry in given.entries if isinstance(given, Table) else (given,):
                entry.library.note_write(entry.owner)
    return Call(problem, operands, settings, device, library, stream, out)


def _add_scalars(operands: dict[str, Value], options: Mapping[str, Any]) -> None:
    operands["alpha"] = scalar("alpha", options.get("alpha", 1.0))
    beta = None if options.get("beta") is None else scalar("beta", options["beta"])
    if "c" in operands:
        operands["beta"] = 1.0 if beta is None else beta
    elif beta is not None and beta != 0:
        shown = beta if isinstance(beta, float) else "an array"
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


def _stream(settings: Settings, place: Array | Table) -> int:
    if settings.stream is None:
        return place.library.current_stream(place.device)
    if place.device.kind == "cpu":
        raise ArgumentError(f"stream is {settings.stream}, but the operands are on {place.device}")
    return settings.stream


def _new_result(
    mode: Mode,
    inputs: Mapping[str, Array | Table],
    dtype: DType,
    library: Library,
    device: Device,
    stream: int,
) -> Any:
    a, b = inputs["a"], inputs["b"]
    if isinstance(a, Table) and isinstance(b, Table):
        tables = {"a": a.layout, "b": b.layout}
        sizes = table_shapes.known_sizes(tables, a.problems, mode == "array")
        pairs = zip(sizes["m"].tolist(), sizes["n"].tolist(), strict=True)
        return [library.empty(shape, dtype, device, stream) for shape in pairs]
    factors = [x.layout.shape for x in (a, b, inputs.get("offsets")) if isinstance(x, Array)]
    shape = shapes.ragged_result(*factors) if mode == "ragged" else shapes.strided_result(*factors)
    return library.empty(shape, dtype, device, stream)
