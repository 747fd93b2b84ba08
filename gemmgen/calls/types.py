"""Which types a call's operands may have together, and whether its epilogue stays integer."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from gemmgen.calls.names import SCALES, argument_name
from gemmgen.model.dtypes import FACTORS, FLOATS, FP8, HALVES, INDICES, INTEGERS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import Formula, Kind
from gemmgen.model.refused_types import refusal
from gemmgen.model.spec import Compute, Gate, role

_FROM_INT8 = (DType.INT8, *HALVES, DType.FLOAT32)


class Arithmetic(NamedTuple):
    """The options that, with the operands' types, say what a call computes."""

    activation: str | None
    gate: Gate | None
    epilogue: Formula | None
    extras: tuple[str, ...]
    conjugates: tuple[bool, bool]
    compute: Compute


def output_types(a: DType) -> tuple[DType, ...]:
    """The first is the default."""
    if a == DType.INT8:
        return (DType.INT32, *_FROM_INT8)
    if a in FP8:
        return (DType.BFLOAT16, DType.FLOAT16, DType.FLOAT32, *FP8)
    return (a, DType.FLOAT32, *FP8) if a in HALVES else (a,)


def check_types(
    dtypes: Mapping[str, DType], numbers: Collection[str], arithmetic: Arithmetic
) -> bool:
    """Returns whether all stays integer. The `numbers` among the operands are no arrays."""
    a = dtypes["a"]
    if a not in FACTORS:
        raise ArgumentTypeError(refusal("a", a))
    _check_operands(dtypes, numbers, arithmetic)
    if arithmetic.compute == "tf32" and a.real != DType.FLOAT32:
        raise ArgumentError(f"compute is 'tf32', but a has type {a}, not float32 or complex64")
    for name in ("activation", "gate") if a.parts > 1 else ():
        if value := getattr(arithmetic, name):
            raise ArgumentError(f"{name} is {value!r}, but a has complex type {a}")
    return _stays_integer(dtypes, arithmetic)


def _stays_integer(dtypes: Mapping[str, DType], arithmetic: Arithmetic) -> bool:
    """Refuses an epilogue that cannot take its operands, or cannot give the outputs."""
    a = dtypes["a"]
    reason = _why_floating(dtypes, arithmetic) if a == DType.INT8 else None
    if a == DType.INT8 and reason is None:
        return True
    if Kind.COMPLEX in _kinds(dtypes, arithmetic, _kind(a.floating)) and a.parts == 1:
        raise ArgumentTypeError(f"epilogue uses a complex number, but a has type {a}")
    if any(role(name) == "d" and x == DType.INT32 for name, x in dtypes.items()):
        raise ArgumentTypeError(
            f"{reason}, so the result cannot be int32;"
            f" out_dtype or out must name {' or '.join(_FROM_INT8)}"
        )
    return False


def _check_operands(
    dtypes: Mapping[str, DType], numbers: Collection[str], arithmetic: Arithmetic
) -> None:
    def is_accepted(name: str, dtype: DType) -> bool:
        try:
            _stays_integer({**dtypes, name: dtype}, arithmetic)
        except ArgumentTypeError:
            return False
        return True

    for kind, choices in _choices(dtypes["a"], dtypes.get("d")).items():
        other = "d" if kind == "c" else "a"
        for name, dtype in dtypes.items():
            if role(name) == kind and name not in numbers and choices and dtype not in choices:
                # With none, the call has a second mistake.
                accepted = [x for x in choices if is_accepted(name, x)] or choices
                raise ArgumentTypeError(
                    f"{argument_name(name)} has type {dtype}; where {argument_name(other)} has"
                    f" type {dtypes[other]}, it must be {' or '.join(accepted)}"
                )


def _choices(a: DType, d: DType | None) -> dict[str, tuple[DType, ...]]:
    """The types of arrays, by role."""
    floats = tuple(dtype for dtype in FLOATS if dtype.parts <= a.parts)
    held = (*(x for x in floats if x.real.size <= a.floating.real.size), *FP8)
    whole = (DType.INT32,) * (a == DType.INT8)
    return {
        "b": a.partners,
        "d": output_types(a),
        "c": (d,) if d else (),
        "bias": (*held, DType.INT8, *(whole or (DType.INT32,) * (a.real == DType.FLOAT64))),
        "extra": held + INTEGERS,
        "alpha": floats + whole,
        "beta": floats + whole,
        "offsets": INDICES,
        **dict.fromkeys(SCALES, tuple(x for x in held if x.parts == 1)),
    }


def _why_floating(dtypes: Mapping[str, DType], arithmetic: Arithmetic) -> str | None:
    """What takes int32 sums to float32."""
    if arithmetic.activation:
        return f"activation is {arithmetic.activation!r}"
    for name, dtype in dtypes.items():
        if role(name) in SCALES:
            return f"{argument_name(name)} is given"
        if name in ("alpha", "beta", "bias", "c") and dtype not in INTEGERS:
            return f"{name} is not an integer"
    if max(_kinds(dtypes, arithmetic, Kind.INTEGER), default=Kind.INTEGER) > Kind.INTEGER:
        return "epilogue leaves the integers"
    return None


def _kinds(dtypes: Mapping[str, DType], arithmetic: Arithmetic, product: Kind) -> list[Kind]:
    if arithmetic.epilogue is None:
        return []
    products = [product] * (2 if arithmetic.gate and not arithmetic.activation else 1)
    extras = [_kind(dtypes.get(name, DType.INT64)) for name in arithmetic.extras]
    return arithmetic.epilogue.kinds(products + extras)


def _kind(dtype: DType) -> Kind:
    if dtype == DType.BOOL:
        return Kind.BOOLEAN
    return Kind.COMPLEX if dtype.parts > 1 else Kind.INTEGER if dtype in INTEGERS else Kind.REAL
