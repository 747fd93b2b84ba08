"""Checks a call's arguments, and makes its result if none was given."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, NamedTuple

from gemmgen.arrays.array import NOWHERE, Array, Device, Library
from gemmgen.arrays.libraries import view
from gemmgen.arrays.placeholder import PLACEHOLDERS
from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.table import Table
from gemmgen.calls import shapes, table_shapes
from gemmgen.calls.check import check_contents
from gemmgen.calls.describe import Layouts, describe
from gemmgen.calls.large_scalars import as_floats
from gemmgen.calls.names import argument_name
from gemmgen.calls.operands import (
    Scalar,
    Value,
    batch_first,
    check_real,
    extra_names,
    make_whole,
    optional_operands,
)
from gemmgen.calls.options import Settings, for_each_output, settings_of
from gemmgen.calls.overlap import check_outputs
from gemmgen.calls.types import Arithmetic, output_types
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Mode, numbered


class Call(NamedTuple):
    """A checked call. `operands` are in the kernel's order, the outputs last.

    The outputs that were not given were `made` for it.
    """

    problem: Problem
    operands: dict[str, Value]
    layouts: Layouts
    arithmetic: Arithmetic
    settings: Settings
    device: Device
    library: Library
    stream: int
    result: Any
    made: Collection[str]


def bind(
    mode: Mode, arrays: Mapping[str, Any], out: Any, options: Mapping[str, Any], dry: bool = False
) -> Call:
    """`arrays` holds a, b, c and any offsets. A `dry` call allocates nothing."""
    settings = settings_of(options)
    wrap: Callable[[str, Any], Array | Table] = table_of if mode in ("array", "grouped") else view
    if settings.batch_axis:
        if mode != "strided":
            raise ArgumentError(f"batch_axis is {settings.batch_axis}, which only gemm takes")
        wrap = batch_first
    a: Array | Table = wrap("a", arrays["a"])
    operands: dict[str, Value] = {"a": a, "b": wrap("b", arrays["b"])}
    if mode == "ragged":
        operands["offsets"] = view("offsets", arrays["offsets"])
    if arrays["c"] is not None:
        operands["c"] = wrap("c", arrays["c"])
    operands |= optional_operands(mode, options, settings, "c" in operands)
    if options and not _is_empty_list(a):
        check_real(operands, a.layout.dtype)
    inputs = {name: x for name, x in operands.items() if not isinstance(x, Scalar)}

    results = dict(
        zip(
            _output_names(len(settings.out_dtypes)),
            for_each_output("out", out, settings.epilogue),
            strict=True,
        )
    )
    given = {name: wrap(argument_name(name), x) for name, x in results.items() if x is not None}
    place = _common_place(inputs | given, dry)
    stream = _stream(settings, place, inputs)
    outputs = {}
    for name, dtype in zip(results, settings.out_dtypes, strict=True):
        if name not in given:
            if isinstance(arrays["a"], Pointers) or isinstance(arrays["b"], Pointers):
                raise ArgumentError(
                    f"{argument_name(name)} is None; a call with Pointers needs out"
                )
            empty = (PLACEHOLDERS if dry else place.library).empty
            rest = dtype or output_types(a.layout.dtype)[0], place.device, stream
            shape = _result_shape(mode, inputs, settings)
            results[name] = (
                [empty(x, *rest) for x in shape] if isinstance(shape, list) else empty(shape, *rest)
            )
        outputs[name] = d = given[name] if name in given else wrap("out", results[name])
        if dtype not in (None, d.layout.dtype) and not _is_empty_list(d):
            raise ArgumentTypeError(
                f"out_dtype is {dtype}, but {argument_name(name)} has type {d.layout.dtype}"
            )
    if a.layout.dtype == DType.INT8 and DType.INT32 in (x.layout.dtype for x in outputs.values()):
        make_whole(operands)
    operands |= outputs

    layouts = tuple([(name, x.layout) for name, x in operands.items()])
    arithmetic = _arithmetic(settings, options)
    problem = describe(mode, layouts, arithmetic)
    if problem.spec.stays_integer and (floats := as_floats(problem, operands)):
        operands |= floats
        layouts = tuple([(name, x.layout) for name, x in operands.items()])
        problem = describe(mode, layouts, arithmetic)
    if not dry:
        check_contents(problem, operands, stream, may_wait=settings.check)
    check_outputs(given, inputs)
    for d in () if dry else given.values():
        for library, written in d.owners if isinstance(d, Table) else [(d.library, (d.owner,))]:
            library.note_writes(written)
    is_tuple = settings.epilogue and settings.epilogue.returns_tuple
    result = tuple(results.values()) if is_tuple else results["d"]
    return Call(
        problem,
        operands,
        layouts,
        arithmetic,
        settings,
        place.device,
        place.library,
        stream,
        result,
        outputs.keys() - given,
    )


@cache
def _output_names(count: int) -> tuple[str, ...]:
    return tuple(numbered("d", i) for i in range(count))


def _arithmetic(settings: Settings, options: Mapping[str, Any]) -> Arithmetic:
    return Arithmetic(
        settings.activation,
        settings.gate,
        settings.epilogue.formula if settings.epilogue else None,
        extra_names(options) if settings.epilogue else (),
        (settings.conj_a, settings.conj_b),
        settings.compute,
    )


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
                f"stream is {settings.stream}, but {argument_name(name)} is a lazy negation or"
                " conjugate that PyTorch would resolve on the current stream; resolve it first"
            )
    return settings.stream


def _result_shape(
    mode: Mode, inputs: Mapping[str, Array | Table], settings: Settings
) -> shapes.Shape | list[shapes.Shape]:
    a, b, is_gated = inputs["a"], inputs["b"], bool(settings.gate)
    if isinstance(a, Table) and isinstance(b, Table):
        tables = {"a": a.layout, "b": b.layout}
        sizes = table_shapes.known_sizes(tables, a.problems, mode == "array", is_gated)
        return list(zip(sizes["m"].tolist(), sizes["n"].tolist(), strict=True))
    factors = [x.layout.shape for x in (a, b, inputs.get("offsets")) if isinstance(x, Array)]
    shape = shapes.ragged_result(*factors) if mode == "ragged" else shapes.strided_result(*factors)
    shape = shapes.after_gate(shape, factors[1]) if is_gated else shape
    return (*shape[1:], shape[0]) if settings.batch_axis else shape
