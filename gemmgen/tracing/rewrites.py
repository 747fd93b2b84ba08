"""NumPy's and SciPy's functions that are written with others, and so are no step of a formula."""

import math
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from gemmgen.model.errors import ArgumentTypeError

_LARGEST_WHOLE_POWER = 2**16


def _power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int | float):
        if not isinstance(base, int | float) or base <= 0 or isinstance(exponent, complex):
            raise ArgumentTypeError(
                "epilogue has a power whose exponent is not a real constant;"
                " for a positive base write np.exp(exponent * np.log(base))"
            )
        return np.exp(exponent * math.log(base))
    if exponent < 0:
        return 1 / _power(base, -exponent)
    if exponent == 0.5:
        return np.sqrt(base)
    if exponent > _LARGEST_WHOLE_POWER and not exponent % 1 > 0:
        return _huge_power(base, exponent)
    if exponent % 1:
        return np.exp(exponent * np.log(base))
    if isinstance(exponent, float):
        return _power(base * 1.0, int(exponent))
    if exponent < 2:
        return +base if exponent else np.ones_like(base)
    rest = _power(base * base, exponent // 2)
    return rest * base if exponent % 2 else rest


def _huge_power(base: Any, exponent: float) -> Any:
    """A power whose huge exponent is whole or infinite, so that the base may be negative."""
    # Unlike abs, this refuses a complex base.
    size = np.maximum(base, -base)
    # In float32 the exponent may be infinite, and the logarithm of 1 would make that NaN.
    power = np.where(size == 1, 1.0, np.exp(exponent * np.log(size)))
    return np.where(base < 0, -power, power) if exponent % 2 == 1 else power


def _log1p(x: Any) -> Any:
    """log(1 + x), times a quotient that undoes the rounding of 1 + x."""
    rounded = 1 + x
    return np.where((rounded == 1) | (x == np.inf), x, np.log(rounded) * (x / (rounded - 1)))


def _expm1(x: Any) -> Any:
    half = np.tanh(x / 2)
    return np.where(abs(x) < 1, 2 * half / (1 - half), np.exp(x) - 1)


REWRITES: dict[str, Callable[..., Any]] = {
    "positive": copy,
    "fabs": lambda x: abs(x * 1.0),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "power": _power,
    "greater": lambda x, y: np.less(y, x),
    "greater_equal": lambda x, y: np.less_equal(y, x),
    "not_equal": lambda x, y: ~np.equal(x, y),
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_xor": lambda x, y: (x != 0) ^ (y != 0),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, abs(x))),
    "ceil": lambda x: -np.floor(-x),
    "round": np.rint,
    "log1p": _log1p,
    "expm1": _expm1,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "zeros_like": lambda x: np.where(False, x, False),
    "ones_like": lambda x: np.where(False, x, True),
}
