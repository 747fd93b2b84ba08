"""Compares a result with the product in float64."""

import time
from typing import NamedTuple

import ml_dtypes
import numpy as np

from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.cli.flags import ProblemFlags

_TOLERANCES = [10.0**exponent for exponent in range(-6, 0)]


class Verdict(NamedTuple):
    """`fault` describes the first element that is further off than rounding can explain."""

    reference_seconds: float
    norm_error: float
    tolerances: tuple[float, float] | None
    fault: str | None


def verify(problem: ProblemFlags, values: dict[str, np.ndarray]) -> Verdict:
    a, b, d = (values[name].astype(np.float64) for name in "abd")
    start = time.perf_counter()
    expected = problem.alpha * (a @ b)
    seconds = time.perf_counter() - start
    magnitude = abs(problem.alpha) * (abs(a) @ abs(b))
    if "c" in values:
        scaled_c = problem.beta * values["c"].astype(np.float64)
        expected, magnitude = expected + scaled_c, magnitude + abs(scaled_c)

    output, sums = (ml_dtypes.finfo(NUMPY_DTYPES[x]) for x in (problem.dtype, problem.dtype.sums))
    rounding = float(output.eps) * abs(expected) + float(output.smallest_subnormal)
    error = abs(d - expected)
    wrong = np.argwhere(~(error <= rounding + (problem.k + 4) * float(sums.eps) * magnitude))
    fault = None
    if len(wrong):
        place = tuple(wrong[0].tolist())
        fault = f"D{list(place)} is {d[place]:g}, and should be {expected[place]:g}"

    norms = np.linalg.norm(error, axis=(1, 2)), np.linalg.norm(expected, axis=(1, 2))
    norm_error = np.divide(*norms, out=np.zeros(len(d)), where=norms[1] > 0).sum()
    return Verdict(
        seconds, float(norm_error), None if fault else _tolerances(error, expected), fault
    )


def _tolerances(error: np.ndarray, expected: np.ndarray) -> tuple[float, float] | None:
    """The first absolute and relative tolerance that all elements meet."""
    needed = {rtol: (error - rtol * abs(expected)).max(initial=0) for rtol in _TOLERANCES}
    passing = ((x, rtol) for x in _TOLERANCES for rtol, least in needed.items() if least <= x)
    return next(passing, None)
