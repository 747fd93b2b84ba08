"""What a call should give, in float64, and how far rounding may take a kernel from it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.model.dtypes import FP8, DType
from gemmgen.model.formula import ARGUMENT, CONSTANT, FUNCTIONS, Formula, Kind
from gemmgen.model.quantization import LEAST_AMAX, largest_code, scales_of, zeros_of
from gemmgen.model.roles import numbered
from gemmgen.model.spec import Spec
from gemmgen.tracing.activations import ACTIVATIONS
from gemmgen.tracing.tracer import trace

_ROUNDINGS_IN_A_STEP = 16
# Relative to the sum of the terms' sizes: TF32 drops bits of the factors, and fp8 of the sums.
_ERROR_OF_NARROW_CORES = 2**-9
_WIDEST: dict[str, type] = {"b": np.bool_, "i": np.int64, "c": np.complex128}
_E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_BEYOND_NUMPY = {name: np.vectorize(getattr(math, name), "d") for name in ("erf", "erfc")}


class Bounded(NamedTuple):
    """Right values, and how far from them rounding may take a kernel's."""

    value: np.ndarray
    error: Any = 0.0


def expected(spec: Spec, given: Mapping[str, Any], is_exact: bool) -> list[Bounded]:
    """Each output before its last rounding, from operands that broadcast against each other.

    With `is_exact`, the factors are small integers, whose sums have no error in any order.
    """
    working = NUMPY_DTYPES[spec.dtype.floating]
    wide = {name: widened(spec, name, x) for name, x in given.items()}
    with np.errstate(all="ignore"):
        x = _before_activation(spec, wide, is_exact, float(np.finfo(working).eps))
        values = [x]
        if gate := spec["b"].gate:
            half = x.value.shape[-1] // 2
            cuts = [slice(half), slice(half, None)]
            cuts = cuts if gate == "halves" else [slice(0, None, 2), slice(1, None, 2)]
            values = [Bounded(x.value[..., cut], x.error[..., cut]) for cut in cuts]
        if spec.activation:
            formula = trace(ACTIVATIONS[spec.activation], len(values)).formula
            values = _evaluated(formula, values, working)
        if spec.epilogue:
            extras = [Bounded(_rounded(wide[name], working)) for name in spec.extras]
            values = _evaluated(spec.epilogue, values + extras, working)
        scales = [wide.get(numbered("scale_d", i), 1) for i in range(len(values))]
        return [Bounded(x.value * y, x.error * abs(y)) for x, y in zip(values, scales, strict=True)]


def block_scales(spec: Spec, output: str, wanted: Bounded) -> Bounded:
    """At each element of a quantized output, the scale of its block."""
    side, columns = spec[scales_of(output)].block_along("n"), wanted.value.shape[-1]
    starts, blocks = np.arange(0, columns, side), np.arange(columns) // side
    amax, error = (
        np.maximum.reduceat(np.broadcast_to(abs(x), wanted.value.shape), starts, -1)[..., blocks]
        for x in wanted
    )
    largest = largest_code(spec[output].dtype)
    return Bounded(np.maximum(amax, LEAST_AMAX) / largest, error / largest)


def codes_for(wanted: Bounded, scales: np.ndarray) -> Bounded:
    """What a quantized output holds before its last rounding, given the scales that it has."""
    with np.errstate(all="ignore"):
        value = wanted.value / scales
        rounding = _ROUNDINGS_IN_A_STEP * float(np.finfo(np.float32).eps) * abs(value)
        return Bounded(value, wanted.error / scales + rounding)


def widened(spec: Spec, name: str, stored: Any) -> np.ndarray:
    values = np.asarray(stored)
    if name in [*spec.quantized] and spec[name].dtype == DType.E2M1:
        return np.asarray(_E2M1[values])
    values = values.astype(_WIDEST.get(values.dtype.kind, np.float64))
    return np.asarray(values.conj() if name in spec.conjugated else values)


def _before_activation(
    spec: Spec, given: Mapping[str, np.ndarray], is_exact: bool, epsilon: float
) -> Bounded:
    (a, error_of_a), (b, error_of_b) = (_factor(spec, name, given) for name in "ab")
    sums = (a @ b).astype(np.int64) if spec.stays_integer else a @ b
    factor = given["alpha"] * given.get("scale_a", 1) * given.get("scale_b", 1)
    factor = np.where((given["alpha"] == 0) | (a.shape[-1] == 0), 0, factor)
    terms = [factor * sums, given.get("bias", 0)]
    terms += [given["beta"] * given["c"]] if "c" in given else []
    error = _ROUNDINGS_IN_A_STEP * epsilon * (not spec.stays_integer) * sum(map(np.abs, terms))
    if not is_exact and spec.dtype != DType.INT8:
        is_narrow = spec.compute == "tf32" or all(spec[x].dtype in FP8 for x in "ab")
        relative = a.shape[-1] * epsilon + _ERROR_OF_NARROW_CORES * is_narrow
        error = error + relative * abs(factor) * (abs(a) @ abs(b))
    for left, right in ((error_of_a, b), (a, error_of_b)):
        if np.any(left) and np.any(right):
            error = error + abs(factor) * (abs(left) @ abs(right))
    return Bounded(np.asarray(sum(terms)), error)


def _factor(spec: Spec, name: str, given: Mapping[str, np.ndarray]) -> Bounded:
    """A factor's values, and the error of rounding a quantized one's to the other's type."""
    # NumPy's BLAS takes no integers, and float64 holds their sums.
    values = given[name] * 1.0
    if name not in spec.quantized:
        return Bounded(values)
    zeros = np.asarray(given.get(zeros_of(name), 0), np.float32)
    values = (values - zeros) * given[scales_of(name)]
    rounded = values.astype(np.float32).astype(NUMPY_DTYPES[spec.widened])
    return Bounded(values, abs(rounded.astype(np.float64) - values))


def _evaluated(formula: Formula, arguments: Sequence[Bounded], working: np.dtype) -> list[Bounded]:
    done: list[Bounded] = []
    for step in formula.steps:
        if step.function == ARGUMENT:
            done.append(arguments[int(step.text)])
        elif step.function == CONSTANT:
            done.append(Bounded(_rounded(np.asarray(step.number), working)))
        else:
            done.append(_applied(step.function, [done[x] for x in step.inputs], working))
    return [done[x] for x in formula.results]


def _applied(name: str, inputs: Sequence[Bounded], working: np.dtype) -> Bounded:
    """One step's result, whose error is its own and how far each input's error can move it."""
    function: Callable[..., Any] = _BEYOND_NUMPY.get(name) or getattr(np, name)
    values = [x.value for x in inputs]
    if FUNCTIONS[name].least > Kind.BOOLEAN:
        values = [x + 0 if x.dtype == bool else x for x in values]
    exact = np.asarray(function(*values))
    is_inexact = exact.dtype.kind in "fc"
    error = _ROUNDINGS_IN_A_STEP * float(np.finfo(working).eps) * abs(exact) if is_inexact else 0.0
    for place, (value, spread) in enumerate(zip(values, (x.error for x in inputs), strict=True)):
        furthest = 0.0
        for moved in _moved(value, spread) if np.any(spread) else ():
            result = function(*values[:place], moved, *values[place + 1 :])
            furthest = np.fmax(furthest, abs(result * 1.0 - exact))
        error = error + furthest
    return Bounded(_rounded(exact, working), error)


def _moved(value: np.ndarray, error: Any) -> list[np.ndarray]:
    if value.dtype == bool:
        return [value ^ (error > 0)]
    error = np.ceil(error).astype(np.int64) if value.dtype.kind == "i" else error
    steps = (1, -1, 1j, -1j) if value.dtype.kind == "c" else (1, -1)
    return [value + error * x for x in steps]


def _rounded(values: np.ndarray, working: np.dtype) -> np.ndarray:
    """Rounds to the kernel's type, so that what overflows there does here."""
    if values.dtype.kind not in "fc":
        return values
    narrow = working if values.dtype.kind == "c" else np.finfo(working).dtype
    return values.astype(narrow).astype(values.dtype)
