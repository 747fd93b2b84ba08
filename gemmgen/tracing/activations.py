"""The named activations, which are traced as a user's epilogue is."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

import numpy as np

TANH_SCALE, TANH_CUBIC = sqrt(2 / pi), 0.044715


def relu(x: Any) -> Any:
    return np.maximum(x, 0.0)


def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + np.exp(-x))


def silu(x: Any) -> Any:
    return x / (1.0 + np.exp(-x))


def gelu(x: Any) -> Any:
    """GELU by erfc, since 1 + erf would cancel for negative x. NumPy has neither function."""
    return 0.5 * x * x.apply("erfc", x * -sqrt(0.5))


def gelu_tanh(x: Any) -> Any:
    """GELU's tanh form, with (1 + tanh(u)) / 2 as sigmoid(2u): quicker, and nothing cancels."""
    return x / (1.0 + np.exp(x * (x * x * (-2 * TANH_SCALE * TANH_CUBIC) - 2 * TANH_SCALE)))


PLAIN: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (relu, gelu, gelu_tanh, silu, sigmoid)
}
GATED: dict[str, Callable[..., Any]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
}
ACTIVATIONS = PLAIN | GATED
