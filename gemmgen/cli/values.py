"""Reads the values of flags: types, sizes and choices."""

import re
from collections.abc import Collection

from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import LARGEST_SIZE
from gemmgen.sketches.line import ACTIVATION_FLAGS
from gemmgen.sketches.sketch import Span
from gemmgen.tracing.activations import ACTIVATIONS

TYPE_NAMES = {
    DType.FLOAT16: ("f16_r", "h"),
    DType.BFLOAT16: ("bf16_r",),
    DType.FLOAT32: ("f32_r", "s"),
    DType.FLOAT64: ("f64_r", "d"),
    DType.COMPLEX64: ("f32_c", "c"),
    DType.COMPLEX128: ("f64_c", "z"),
    DType.E4M3: ("f8_r", "f8_ocp_r"),
    DType.E5M2: ("bf8_r", "bf8_ocp_r"),
    DType.E4M3_FNUZ: ("f8_fnuz_r",),
    DType.E5M2_FNUZ: ("bf8_fnuz_r",),
    DType.E2M1: ("f4_r",),
    DType.E8M0: ("e8_r",),
    DType.UINT4: ("i4_r",),
    DType.UINT8: ("u8_r",),
    DType.INT8: ("i8_r", "i8"),
    DType.INT32: ("i32_r", "i"),
    DType.INT64: ("i64_r",),
    DType.BOOL: ("bool",),
}
_TYPES = {name: dtype for dtype, names in TYPE_NAMES.items() for name in (*names, dtype.value)}
_ACTIVATIONS = {"none": None} | {ACTIVATION_FLAGS.get(name, name): name for name in ACTIVATIONS}


def one_of(flag: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ArgumentError(f"{flag} is {value!r}; it must be {' or '.join(map(str, choices))}")


def type_of(flag: str, text: str) -> DType:
    if text.lower() not in _TYPES:
        known = ", ".join(names[0] for names in TYPE_NAMES.values())
        raise ArgumentError(f"{flag} is {text!r}; the types are {known}")
    return _TYPES[text.lower()]


def activation_of(text: str, *others: str) -> str | None:
    one_of("--activation_type", text, [*_ACTIVATIONS, *others])
    return _ACTIVATIONS.get(text, text)


def size_of(flag: str, text: str) -> int | Span:
    if re.fullmatch(r"[0-9]{1,10}(:[0-9]{1,10}){0,2}", text):
        first, last, step = (
            [*map(int, text.split(":")), 1][:3] if ":" in text else (int(text),) * 2 + (1,)
        )
        if first <= last <= LARGEST_SIZE and step:
            last -= (last - first) % step
            return Span(first, last, step) if first < last else first
    advice = "; repeat the flag for each group" * ("," in text)
    raise ArgumentError(
        f"{flag} is {text!r}; it must be from 0 to {LARGEST_SIZE}, or FIRST:LAST[:STEP]{advice}"
    )
