"""Reads a call's arguments as operands: numbers, arrays and tables."""

from collections.abc import Mapping, Sequence
from numbers import Complex, Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.array import CPU, Array
from gemmgen.arrays.dlpack_library import DlpackLibrary
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.quantized import Quantized, of_lists
from gemmgen.arrays.quantized_views import part_table, part_view
from gemmgen.arrays.table import Table
from gemmgen.arrays.taken import Taken, taken_view
from gemmgen.calls.options import Settings
from gemmgen.calls.reductions import reduced_table
from gemmgen.model.dtypes import INTEGERS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.quantization import scales_of
from gemmgen.model.roles import ROLES, Mode, Place, Slot, argument_name, role_of, slots, whole_of


class Scalar(NamedTuple):
    """A number, with only a type for its layout: bool, int64, float64 or complex128."""

    value: complex
    layout: DType


Value = Array | Table | Scalar


def operands_of(mode: Mode, arguments: Mapping[str, Any], settings: Settings) -> dict[str, Value]:
    """The operands that were given or have a default, in the kernel's order."""
    operands: dict[str, Value] = {}
    for slot in slots(mode, settings.outputs, settings.extras):
        name, role, number, _ = slot
        has_meaning = not role.needs or role.needs in operands
        given = arguments.get(role.argument, role.default if role.is_required else None)
        if role.one_for_each == "output":
            given = settings.for_each_output(role.argument, given)[number]
        elif role.one_for_each == "extra":
            given = arguments[role.argument][number]
        if isinstance(given, Taken) and mode in ("array", "grouped"):
            raise ArgumentTypeError(
                f"{argument_name(name)} is given by take, which is for gemm and gemm_ragged;"
                " list the matrices themselves"
            )
        if role.part_of:
            operands |= _part_of(slot, given, settings)
            continue
        if role.picks_for:
            if isinstance(given, Taken):
                operands[name] = view(argument_name(name), given.index)
            continue
        if given is None and (role.place == Place.OUTPUT or not role.is_required):
            if role.default is not None and has_meaning:
                operands[name] = number_of(name, role.default)
            continue
        operand = operand_of(slot, given, settings)
        if has_meaning:
            operands[name] = operand
        elif not isinstance(operand, Scalar) or operand.value != 0:
            shown = given if isinstance(operand, Scalar) else "an array"
            raise ArgumentError(f"{name} is {shown}, but {role.needs} is None")
    return operands


def operand_of(slot: Slot, given: Any, settings: Settings) -> Value:
    name, role, storages = argument_name(slot.name), slot.role, slot.storages
    is_taken = isinstance(given, Taken)
    if is_taken and role.place == Place.INDEX:
        raise ArgumentTypeError(f"{name} is given by take; it must be an array")
    if quantized := _quantized_in(slot, given, settings):
        return _read(name, given, quantized, "values")
    if "array" not in storages:
        if (reduced := settings.reduced.get(slot.name)) is None:
            return table_of(name, given)
        return view(name, given) if reduced == "mn" else reduced_table(name, given, reduced)
    if "table" in storages and not is_taken:
        if not role.repeats and not is_array(given):
            return Table.of(name, given, len(role.axes))
        if isinstance(given, Pointers):
            return table_of(name, given).without_repeats
        if isinstance(given, Sequence):
            return Table.of(name, given, None).without_repeats
    if is_taken:
        operand: Scalar | Array = taken_view(name, given, view(name, given.source))
    else:
        operand = _scalar(name, given) if "number" in storages else view(name, given)
    is_last = settings.batch_axis and role.follows_batch_axis and slot.name not in settings.reduced
    if not (is_last and isinstance(operand, Array)):
        return operand
    if len(shape := operand.layout.shape) != 3 and not role.repeats:
        raise ArgumentError(f"{name} has shape {shape}; with batch_axis=-1 it must be 3-D")
    return _last_axis_first(operand)


def _quantized_in(slot: Slot, given: Any, settings: Settings) -> Quantized | None:
    """The Quantized that an argument is, is taken from or lists, once it is seen to be allowed."""
    source, whole = given.source if isinstance(given, Taken) else given, whole_of(slot.name)
    name, is_listed = argument_name(whole), "array" not in slot.storages
    if not isinstance(source, Quantized) and (source := of_lists(name, source)) is None:
        return None
    if scales_of(role_of(whole).name) not in ROLES:
        raise ArgumentTypeError(f"{name} is Quantized, which only a factor or out can be")
    if whole in settings.reduced:
        raise ArgumentTypeError(f"{name} is Quantized, which a reduction cannot be")
    if is_array(source.values) == is_listed:
        needed = "a sequence of them, or one of Pointers" if is_listed else "one of arrays"
        shown = "is one Quantized" if is_listed else "is a list or a table of Quantized"
        raise ArgumentTypeError(f"{name} {shown}; it must be {needed}")
    if settings.batch_axis:
        raise ArgumentError(f"{name} is Quantized, whose batch comes first, but batch_axis is -1")
    return source


def _read(name: str, given: Any, quantized: Quantized, part: str) -> Array | Table:
    if not is_array(quantized.values):
        return part_table(name, quantized, part)
    array = part_view(name, quantized, part)
    return taken_view(name, given, array) if isinstance(given, Taken) else array


def _part_of(slot: Slot, given: Any, settings: Settings) -> dict[str, Value]:
    """The scales or the zero points of an operand, if it has them."""
    quantized, part = _quantized_in(slot, given, settings), slot.role.name.rpartition("_")[2]
    if quantized is None or (value := getattr(quantized, part)) is None:
        return {}
    name = argument_name(slot.name)
    if isinstance(value, int | float):
        return {slot.name: number_of(name, value)}
    return {slot.name: _read(name, given, quantized, part)}


def _last_axis_first(array: Array) -> Array:
    missing = max(0, 3 - len(array.layout.shape))
    shape, strides = (1,) * missing + array.layout.shape, (0,) * missing + array.layout.strides
    if picking := array.layout.picking:
        picking = picking._replace(dimension=(picking.dimension + missing + 1) % len(shape))
    layout = array.layout._replace(
        shape=shape[-1:] + shape[:-1], strides=strides[-1:] + strides[:-1], picking=picking
    )
    return array._replace(layout=layout)


def _scalar(name: str, value: Any) -> Scalar | Array:
    """A number, or an array for the kernel to read. A 0-d array on the host is a number."""
    if isinstance(value, float | int | Complex):
        return number_of(name, value)
    value = np.asarray(value) if isinstance(value, np.generic) else value
    if not is_array(value):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be a number or an array")
    array = view(name, value)
    if array.device != CPU or array.layout.shape:
        return array
    dtype = array.layout.dtype
    if isinstance(array.library, DlpackLibrary):
        value = array.library.download(value)
    if dtype == DType.BOOL:
        return number_of(name, bool(value))
    is_whole = dtype in (*INTEGERS, DType.UINT8)
    return number_of(name, (complex if dtype.parts > 1 else int if is_whole else float)(value))


def number_of(name: str, value: Any) -> Scalar:
    if isinstance(value, float):
        return Scalar(float(value), DType.FLOAT64)
    if isinstance(value, bool):
        return Scalar(value, DType.BOOL)
    if isinstance(value, int | Integral) and -(2**63) <= int(value) < 2**63:
        return Scalar(int(value), DType.INT64)
    try:
        if isinstance(value, Real):
            return Scalar(float(value), DType.FLOAT64)
        return Scalar(complex(value), DType.COMPLEX128)
    except OverflowError:
        raise ArgumentError(f"{name} is {value}, which no float can hold") from None
