"""One problem's result in float64, and a bound on each element's error before it is rounded."""

from typing import NamedTuple

import numpy as np

from tests.support import references

_STEEPEST_SLOPE = 1.13
"""Of gelu and silu."""
_ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": references.gelu,
    "silu": references.silu,
}
# Tensor cores keep about 14 bits while they add 32 products of fp8. TF32 has 11 of each factor.
_FP8_ERROR, _TF32_ERROR = 2**-8, 2**-10


def by_position(x, row, column, problem):
    return np.where(row > column, x, -x) + problem


def gated(gate, up):
    return np.maximum(gate, 0) - 2 * up


class Problem(NamedTuple):
    """`corner` is its first row and column in the result."""

    number: int
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray | None
    alpha: complex
    beta: complex
    bias: np.ndarray | int
    corner: tuple[int, int]


def answer(case, problem):
    x, error = _before_the_epilogue(case, problem)
    if case.epilogue == "positions":
        rows, columns = (np.arange(n) + i for n, i in zip(x.shape, problem.corner, strict=True))
        return by_position(x, rows[:, None], columns, problem.number), error
    if case.gate:
        (gate, up), (of_gate, of_up) = (references.columns(y, case.gate) for y in (x, error))
        if case.epilogue == "gated":
            return gated(gate, up), of_gate + 2 * of_up
        left, of_left = references.silu(gate), _STEEPEST_SLOPE * of_gate
        return left * up, of_left * (abs(up) + of_up) + abs(left) * of_up
    if case.epilogue:
        return _ACTIVATIONS[case.epilogue](x), _STEEPEST_SLOPE * error
    return x, error


def with_reduction(epilogue, function, axis):
    def both(*arguments):
        x = epilogue(*arguments) if epilogue else arguments[0]
        return x, getattr(x, function)(axis)

    return both


def check_reduced(actual, x, function, axis):
    """A maximum of nothing is the least of a type that the call chose."""
    if function == "max":
        least = -(2.0**62)
        np.testing.assert_array_equal(np.maximum(actual, least), x.max(axis, initial=least))
    else:
        assert (abs(actual - x.sum(axis)) <= 2**-18 * abs(x).sum(axis)).all(), (actual, x.sum(axis))


def _before_the_epilogue(case, problem):
    a, b = (
        x.conj() if name in case.conjugated else x
        for name, x in zip("ab", problem[1:3], strict=True)
    )
    if not problem.alpha:
        a, b = np.zeros(a.shape), np.zeros(b.shape)
    c = problem.beta * problem.c if problem.beta else 0
    factors = case.types[2] if "complex" in case.types[2] else case.types[0]
    unit = np.finfo(np.float64 if factors in ("float64", "complex128") else np.float32).eps
    relative = (len(b) + 4) * float(unit) * (2 if "complex" in factors else 1)
    relative += _FP8_ERROR * ("float8" in factors) + _TF32_ERROR * (case.compute == "tf32")
    of_sums = relative * abs(problem.alpha) * (abs(a) @ abs(b))
    error = of_sums + 4 * float(unit) * (abs(c) + abs(problem.bias))
    return problem.alpha * (a @ b) + c + problem.bias, error


def joined(left, right, m, n):
    """Two factors whose product is the sum of those of some members."""
    return np.hstack([np.zeros((m, 0)), *left]), np.vstack([np.zeros((0, n)), *right])
