"""Holds every element of a result to its bound."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.measure.picked import Views, as_taken, is_reached, is_written
from gemmgen.measure.pieces import Piece, pieces
from gemmgen.measure.placed import Results
from gemmgen.measure.reduced import Totals
from gemmgen.measure.reference import Bounded, block_scales, codes_for, expected, widened
from gemmgen.measure.scratch import Scratch
from gemmgen.model.dtypes import INTEGERS, DType
from gemmgen.model.roles import argument_name
from gemmgen.model.spec import Spec

_TOLERANCES = [10.0**exponent for exponent in range(-6, 0)]


class Verdict(NamedTuple):
    """The outcome of a check against float64.

    `fault` describes the first element that is further off than rounding can explain.

    `tolerances` are the first absolute and relative ones that the first output meets.
    """

    reference_seconds: float
    norm_error: float
    tolerances: tuple[float, float] | None
    fault: str | None


class _Tally:
    """hipblaslt-bench's measures of an output's error."""

    def __init__(self, problems: int) -> None:
        self._squares = np.zeros((2, problems))
        self._needed = dict.fromkeys(_TOLERANCES, 0.0)

    def add(self, problems: np.ndarray, value: np.ndarray, error: np.ndarray) -> None:
        sums = [(abs(x) ** 2.0).sum((-2, -1)).ravel() for x in (error, value)]
        self._squares[:, problems.ravel()] += sums
        for relative, least in self._needed.items():
            excess = error - relative * abs(value)
            self._needed[relative] = np.fmax.reduce(excess, None, initial=least)

    def norm_error(self) -> float:
        errors, values = np.sqrt(self._squares)
        return float((errors[values > 0] / values[values > 0]).sum())

    def tolerances(self) -> tuple[float, float] | None:
        passing = ((x, y) for x in _TOLERANCES for y, least in self._needed.items() if least <= x)
        return next(passing, None)


def verify(scratch: Scratch, results: Results) -> Verdict:
    spec, seconds, fault = scratch.problem.spec, 0.0, _stray_write(scratch, results)
    stored = _views(scratch, results)
    views = {name: as_taken(scratch, stored, name) for name in stored}
    picked = {x: [is_reached(scratch, stored, x)] for x in results if spec[x].taken}
    numbers = {name: x.value for name, x in scratch.numbers.items()}
    tally = _Tally(scratch.problem.count)
    reduced = (x for x in results if spec[x].reduced)
    totals = {x: [Totals(spec, scratch.regions[x], y) for y in views[x]] for x in reduced}
    beside = views | picked | {name: [x.view for x in each] for name, each in totals.items()}
    for piece, marks in zip(pieces(scratch, views), pieces(scratch, beside), strict=True):
        start = time.perf_counter()
        inputs = {name: x for name, x in piece.operands.items() if name not in results}
        outputs = expected(spec, {**inputs, **numbers, **piece.indices}, scratch.has_exact_sums)
        seconds += time.perf_counter() - start
        for name, bounded in _as_stored(spec, outputs, piece).items():
            if name in totals:
                shape = np.broadcast_shapes(*(x.shape for x in piece.indices.values()))
                totals[name][0].add(marks.operands[name], shape, bounded)
                continue
            actual = widened(spec, name, piece.operands[name])
            if name in picked:
                actual = np.where(marks.operands[name], actual, bounded.value)
            value, error, is_right = _compared(actual, bounded, spec[name].dtype)
            if name in picked:
                is_right |= ~marks.operands[name]
            if not fault and not is_right.all():
                first = np.unravel_index(is_right.argmin(), actual.shape)
                where = [
                    int(np.broadcast_to(x, actual.shape)[first]) for x in piece.indices.values()
                ]
                shown = f"{argument_name(name)}{where}"
                fault = f"{shown} is {actual[first]:g}, and should be {value[first]:g}"
            if name == "d":
                tally.add(piece.indices["PROBLEM"], value, error)
    for name, each in totals.items():
        for total, view in zip(each, views[name], strict=True):
            actual, bounded = total.compared_with(widened(spec, name, view))
            is_right = _compared(actual, bounded, spec[name].dtype)[2] | (actual == bounded.value)
            if spec.has_indices:
                is_right |= ~is_reached(scratch, stored, name)[*map(slice, actual.shape)]
            for first in np.argwhere(~is_right)[: not fault].tolist():
                shown, value = f"{argument_name(name)}{first}", bounded.value[*first]
                fault = f"{shown} is {actual[*first]:g}, and should be {value:g}"
    return Verdict(seconds, tally.norm_error(), None if fault else tally.tolerances(), fault)


def differs_from(scratch: Scratch, results: Results, right: Results) -> str | None:
    """Says how results differ from the right ones, if by more than a few roundings."""
    spec = scratch.problem.spec
    for name in (x for x in results if not np.array_equal(results[x], right[x])):
        region, epsilon = scratch.regions[name], np.finfo(NUMPY_DTYPES[spec.dtype.floating]).eps
        for pair in zip(region.views(results[name]), region.views(right[name]), strict=True):
            actual, value = (widened(spec, name, x) for x in pair)
            spread = 16 * epsilon * np.maximum(abs(value), 1)
            if not _compared(actual, Bounded(value, spread), spec[name].dtype)[2].all():
                return f"{argument_name(name)} differs from the planned kernel's"
    return _stray_write(scratch, results)


def _as_stored(spec: Spec, outputs: Sequence[Bounded], piece: Piece) -> dict[str, Bounded]:
    """What each written operand should hold.

    A quantized output's scales come first, since its codes are held to those that it has.
    """
    found = {}
    for output, wanted in zip(spec.outputs, outputs, strict=True):
        for scales in (x.name for x in spec.parts_of(output.name)):
            stored = widened(spec, scales, piece.operands[scales])
            wanted = wanted._replace(value=np.broadcast_to(wanted.value, stored.shape))
            found[scales] = block_scales(spec, output.name, wanted)
            wanted = codes_for(wanted, stored)
        found[output.name] = wanted
    return found


def _views(scratch: Scratch, results: Results) -> Views:
    return {x: y.views((scratch.memory | results)[x]) for x, y in scratch.regions.items()}


def _stray_write(scratch: Scratch, results: Results) -> str | None:
    for name, memory in results.items():
        region, restored = scratch.regions[name], memory.copy()
        written = is_written(scratch, _views(scratch, results), name)
        for view, before in zip(
            region.views(restored), region.views(scratch.memory[name]), strict=True
        ):
            raw = f"V{view.itemsize}"
            np.copyto(view.view(raw), before.view(raw), where=written)
        if not np.array_equal(restored, scratch.memory[name]):
            return f"the padding of {argument_name(name)} was written"
    return None


def _compared(
    actual: np.ndarray, wanted: Bounded, dtype: DType
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The right values as the type holds them, how far off each is, and whether that is near."""
    value, stored = np.broadcast_to(wanted.value, actual.shape) + 0, NUMPY_DTYPES[dtype]
    with np.errstate(all="ignore"):
        if dtype in INTEGERS:
            value = (
                np.nan_to_num(value).clip(-128, 127) if dtype.size == 1 else value.astype(stored)
            )
            return value, abs(actual - value), abs(actual - value) <= wanted.error + 0.5
        limits = ml_dtypes.finfo(stored)
        value = value.clip(-float(limits.max), float(limits.max)) if dtype.size == 1 else value
        # An epilogue may flush what is near the least normal number.
        tiny = max(
            float(limits.smallest_subnormal),
            float(limits.smallest_normal) ** 0.5 * (limits.nexp > 5),
        )
        bound = wanted.error + float(limits.eps) * (abs(value) + wanted.error) + tiny
        error = abs(actual - value)
        overflows = (
            np.isinf(actual)
            & (abs(value) + bound > float(limits.max))
            & ((actual * value).real > 0)
        )
        is_right = (
            (error <= bound) & np.isfinite(value) | overflows | np.isnan(actual) & np.isnan(value)
        )
    return value, error, is_right
