"""Checks a call's arguments, and makes its result if none was given."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from gemmgen.arrays.array import NOWHERE, Array, Device, Library, parse_dtype
from gemmgen.arrays.dlpack_library import Foreign
from gemmgen.arrays.placeholder import PLACEHOLDERS
from gemmgen.arrays.pointers import Pointers
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.table import Table
from gemmgen.calls.check import check_contents
from gemmgen.calls.contraction import Contraction
from gemmgen.calls.describe import Layouts, describe
from gemmgen.calls.operands import Scalar, Value, operand_of, operands_of
from gemmgen.calls.options import SUBSCRIPTS, Settings, flag, settings_of, stream_handle
from gemmgen.calls.overlap import check_outputs
from gemmgen.calls.results import reduction_shape, reduction_type, result_shape
from gemmgen.calls.scalars import as_floats, as_integers, check_real
from gemmgen.calls.shapes import Shape
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.quantization import product_type
from gemmgen.model.roles import Mode, argument_name, numbered, role_of, slots


class Call(NamedTuple):
    """A checked call. `operands` are in the kernel's order, the outputs last.

    `labels` has a letter for each dimension of each array and table, as the caller gave it. The
    outputs that were not given were `made` for the call. With `may_wait`, checks may read the GPU.
    """

    problem: Problem
    labels: Mapping[str, str]
    operands: dict[str, Value]
    layouts: Layouts
    settings: Settings
    device: Device
    library: Library
    stream: int
    is_stream_given: bool
    may_wait: bool
    result: Any
    made: Collection[str]


def bind(
    mode: Mode,
    arrays: Mapping[str, Any],
    options: Mapping[str, Any],
    dry: bool = False,
    kept: Settings | None = None,
) -> Call:
    """Checks a call, and makes the outputs that were not given.

    `arrays` holds the positional arguments and `out`. A `dry` call allocates nothing.
    """
    settings = settings_of(options, kept)
    if settings.batch_axis and mode != "strided":
        raise ArgumentError(f"batch_axis is {settings.batch_axis}, which only gemm takes")
    if options.get("counts") is not None:
        _check_counted(mode, arrays.get("out"), settings)
    if options.get("segments") is not None:
        _check_segmented(mode, options)
    may_wait = "check" in options and flag("check", options["check"])
    operands = operands_of(mode, {**options, **arrays}, settings)
    subscripts = options.get(SUBSCRIPTS)
    contraction = None if subscripts is None else Contraction(subscripts, operands, settings)
    inputs = {name: x for name, x in operands.items() if not isinstance(x, Scalar)}
    a = inputs["a"]
    typed = (x for x in inputs if not _is_empty_list(inputs[x]))
    factors = product_type({"a": a.layout.dtype} | {x: inputs[x].layout.dtype for x in typed})
    if options and not _is_empty_list(a):
        check_real(operands, factors)
    place, handle = _common_place(inputs, dry), stream_handle(options.get("stream"))

    outputs = slots(mode, settings.outputs, settings.extras)[-settings.outputs :]
    given = {name: inputs.pop(name) for name in [*inputs] if role_of(name).is_written}
    stream = _stream(handle, place, inputs)
    results = list(settings.for_each_output("out", arrays.get("out")))
    asked = settings.for_each_output("out_dtype", options.get("out_dtype"))
    for slot in outputs:
        name, number = slot.name, slot.number
        dtype = None if asked[number] is None else parse_dtype("out_dtype", asked[number])
        if name not in given:
            has_pointers = _is_pointers(arrays["a"]) or _is_pointers(arrays["b"])
            if has_pointers and settings.reduced.get(name) != "mn":
                raise ArgumentError(
                    f"{argument_name(name)} is None; a call with Pointers needs out"
                )
            empty = (PLACEHOLDERS if dry else place.library).empty
            shape: Shape | list[Shape]
            is_reduced = name in settings.reduced
            if contraction:
                shape = contraction.shape(name)
            elif is_reduced:
                shape = reduction_shape(name, mode, operands, settings)
            else:
                shape = result_shape(mode, inputs, settings)
            usual = reduction_type(name, operands, settings) if is_reduced else factors.outputs[0]
            rest = dtype or usual, place.device, stream
            results[number] = (
                [empty(x, *rest) for x in shape] if isinstance(shape, list) else empty(shape, *rest)
            )
        # Taken out and put back, so that the outputs are in order whichever were given.
        d = operands.pop(name, None) or operand_of(slot, results[number], settings)
        assert not isinstance(d, Scalar)
        operands[name] = d
        if dtype not in (None, d.layout.dtype) and not _is_empty_list(d):
            raise ArgumentTypeError(
                f"out_dtype is {dtype}, but {argument_name(name)} has type {d.layout.dtype}"
            )
        if (factors, d.layout.dtype) == (DType.INT8, DType.INT32):
            operands |= as_integers(operands)

    if contraction:
        operands, settings = contraction.arranged(operands)
    layouts = tuple([(name, x.layout) for name, x in operands.items()])
    problem, labels = describe(mode, layouts, settings)
    if problem.spec.stays_integer and (floats := as_floats(problem, operands)):
        operands |= floats
        layouts = tuple([(name, x.layout) for name, x in operands.items()])
        problem, labels = describe(mode, layouts, settings)
    if not dry:
        check_contents(problem, operands, stream, may_wait)
    check_outputs(given, inputs)
    for d in () if dry else given.values():
        for library, written in d.owners if isinstance(d, Table) else [(d.library, (d.owner,))]:
            library.note_writes(written)
    return Call(
        problem,
        labels,
        operands,
        layouts,
        settings,
        place.device,
        place.library,
        stream,
        handle is not None,
        may_wait,
        tuple(results) if settings.returns_tuple else results[0],
        [x.name for x in outputs if x.name not in given],
    )


def _is_pointers(factor: Any) -> bool:
    return isinstance(factor.values if isinstance(factor, Quantized) else factor, Pointers)


def _check_counted(mode: Mode, out: Any, settings: Settings) -> None:
    if mode != "strided":
        raise ArgumentError("counts is given, which only gemm takes")
    missing = (
        numbered("d", i) for i, x in enumerate(settings.for_each_output("out", out)) if x is None
    )
    if any("m" not in settings.reduced.get(name, "") for name in missing):
        raise ArgumentError("counts needs out, since it leaves the other rows as they are")


def _check_segmented(mode: Mode, options: Mapping[str, Any]) -> None:
    if mode == "ragged":
        raise ArgumentError("segments is given, which gemm_ragged does not take")
    if options.get("counts") is not None:
        raise ArgumentError("segments and counts are both given; a call takes only one of them")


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
    """Whether an operand is an empty list, which has neither a type nor a device."""
    return isinstance(operand, Table) and not operand.problems


def _stream(handle: int | None, place: Array | Table, inputs: Mapping[str, Array | Table]) -> int:
    if handle is None:
        return place.library.current_stream(place.device)
    if place.device.kind == "cpu":
        raise ArgumentError(f"stream is {handle}, but the operands are on {place.device}")
    for name, operand in inputs.items():
        # On a card, only such a copy or what DLPack exports is read-only.
        entries = operand.entries if isinstance(operand, Table) else [operand]
        is_copy = any(not (x.writable or isinstance(x.library, Foreign)) for x in entries)
        if is_copy and handle != place.library.current_stream(place.device):
            raise ArgumentError(
                f"stream is {handle}, but {argument_name(name)} is a lazy negation or"
                " conjugate that PyTorch would resolve on the current stream; resolve it first"
            )
    return handle
