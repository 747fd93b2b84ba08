"""For each named activation, the gradients of its inputs, given that of its result."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

import numpy as np

from gemmgen.tracing.activations import TANH_CUBIC, TANH_SCALE, gelu, sigmoid, silu


def _sigmoid_slope(x: Any) -> Any:
    """1 - sigmoid(x) would cancel for large x."""
    return sigmoid(x) * sigmoid(-x)


def _silu_slope(x: Any) -> Any:
    return sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x)))


def _gelu_slope(x: Any) -> Any:
    return 0.5 * x.apply("erfc", x * -sqrt(0.5)) + x * np.exp(x * x * -0.5) * sqrt(0.5 / pi)


def _gelu_tanh_slope(x: Any) -> Any:
    share = sigmoid(x * (x * x * (2 * TANH_SCALE * TANH_CUBIC) + 2 * TANH_SCALE))
    rise = x * x * (6 * TANH_SCALE * TANH_CUBIC) + 2 * TANH_SCALE
    return share + share * (1.0 - share) * x * rise


def _plain(slope: Callable[[Any], Any]) -> Callable[..., tuple[Any, ...]]:
    return lambda gradient, x: (gradient * slope(x),)


def _gated(
    activate: Callable[[Any], Any], slope: Callable[[Any], Any]
) -> Callable[..., tuple[Any, ...]]:
    return lambda gradient, gate, up: (gradient * up * slope(gate), gradient * activate(gate))


GRADIENTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "relu": lambda gradient, x: (np.where(x <= 0.0, 0.0, gradient),),
    "sigmoid": _plain(_sigmoid_slope),
    "silu": _plain(_silu_slope),
    "gelu": _plain(_gelu_slope),
    "gelu_tanh": _plain(_gelu_tanh_slope),
    "swiglu": _gated(silu, _silu_slope),
    "geglu": _gated(gelu, _gelu_slope),
}
