"""The operands that come as options: scalars, a bias, scales and extras."""

from collections.abc import Mapping, Sequence
from numbers import Complex, Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.array import CPU, Array
from gemmgen.arrays.libraries import is_array, view
from gemmgen.arrays.pointers import Pointers, table_of
from gemmgen.arrays.table import Table
from gemmgen.calls.names import SCALES, argument_name
from gemmgen.calls.options import Settings, for_each_output
from gemmgen.model.dtypes import INTEGERS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import Index
from gemmgen.model.spec import Mode, numbered, role


class Scalar(NamedTuple):
    """A number. Of its layout there is only a type: bool, int64, float64 or complex128."""

    value: complex
    layout: DType


Value = Array | Table | Scalar

_ONE = Scalar(1, DType.INT64)


def optional_operands(
    mode: Mode, options: Mapping[str, Any], settings: Settings, has_c: bool
) -> dict[str, Value]:
    operands: dict[str, Value] = {}
    if (bias := options.get("bias")) is not None:
        is_list = mode != "strided" and not is_array(bias)
        operands["bias"] = Table.of("bias", bias, 1) if is_list else view("bias", bias)
    operands["alpha"] = _scalar("alpha", options["alpha"]) if "alpha" in options else _ONE
    given = options.get("beta")
    beta = _ONE if given is None else _scalar("beta", given)
    if has_c:
        operands["beta"] = beta
    elif given is not None and not (isinstance(beta, Scalar) and beta.value == 0):
        shown = given if isinstance(beta, Scalar) else "an array"
        raise ArgumentError(f"beta is {shown}, but c is None")
    if not options:
        return operands
    for name in ("scale_a", "scale_b"):
        if (scale := options.get(name)) is not None:
            operands[name] = _broadcast(name, scale, mode, 0)
    scales = for_each_output("scale_d", options.get("scale_d"), settings.epilogue)
    for name, scale in ((numbered("scale_d", i), x) for i, x in enumerate(scales)):
        if scale is not None:
            operands[name] = _broadcast(argument_name(name), scale, mode, 0)
    for name, extra in zip(extra_names(options), options.get("extras") or (), strict=True):
        if not isinstance(extra, Index):
            operands[name] = _broadcast(argument_name(name), extra, mode, settings.batch_axis)
    return operands


def extra_names(options: Mapping[str, Any]) -> tuple[str, ...]:
    extras = enumerate(options.get("extras") or ())
    return tuple([x.name if isinstance(x, Index) else numbered("extra", i) for i, x in extras])


def check_real(operands: Mapping[str, Value], a: DType) -> None:
    for name, x in operands.items():
        if isinstance(x, Scalar) and x.layout.parts > (1 if role(name) in SCALES else a.parts):
            raise ArgumentTypeError(
                f"{argument_name(name)} is {x.value!r}; where a has type {a}, it must be real"
            )


def make_whole(operands: dict[str, Value]) -> None:
    """Only integers give an int32 output, so there a float like 1.0 stands for one."""
    for name in ("alpha", "beta"):
        if isinstance(x := operands.get(name), Scalar) and x.value.real % 1 == 0:
            operands[name] = number_of(name, int(x.value.real))


def batch_first(name: str, given: Any) -> Array:
    array = view(name, given)
    if len(shape := array.layout.shape) != 3:
        raise ArgumentError(f"{name} has shape {shape}; with batch_axis=-1 it must be 3-D")
    return _last_axis_first(array)


def _last_axis_first(array: Array) -> Array:
    missing = max(0, 3 - len(array.layout.shape))
    shape, strides = (1,) * missing + array.layout.shape, (0,) * missing + array.layout.strides
    layout = array.layout._replace(
        shape=shape[-1:] + shape[:-1], strides=strides[-1:] + strides[:-1]
    )
    return array._replace(layout=layout)


def _broadcast(name: str, given: Any, mode: Mode, batch_axis: int) -> Value:
    if mode in ("array", "grouped") and isinstance(given, Pointers | Sequence):
        if isinstance(given, Pointers):
            return table_of(name, given).without_repeats
        return Table.of(name, given, None).without_repeats
    value = _scalar(name, given)
    return _last_axis_first(value) if batch_axis and isinstance(value, Array) else value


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
    if dtype == DType.BOOL:
        return number_of(name, bool(value))
    return number_of(
        name, (complex if dtype.parts > 1 else int if dtype in INTEGERS else float)(value)
    )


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
