"""The activations in PyTorch's own operators, which have a rule for every mode and transform."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gemmgen.torch.product import Product

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: functional.gelu(gate) * up,
}


def in_pytorch(before: Tensor, activation: str, gate: str | None) -> Tensor:
    return _FUNCTIONS[activation](*parts_of(before, gate))


def gradient_in_pytorch(
    gradient: Tensor, before: Tensor, activation: str, gate: str | None
) -> Tensor:
    """The gradient of the activation's input, which can be differentiated again."""
    keeps_history = torch.is_grad_enabled()
    with torch.enable_grad():
        before = before if before.requires_grad else before.clone().requires_grad_()
        result = in_pytorch(before, activation, gate)
        return torch.autograd.grad(result, before, gradient, create_graph=keeps_history)[0]


def parts_of(before: Tensor, gate: str | None) -> tuple[Tensor, ...]:
    """An activation's inputs."""
    if gate is None:
        return (before,)
    half = before.shape[-1] // 2
    return (
        (before[..., :half], before[..., half:])
        if gate == "halves"
        else (before[..., ::2], before[..., 1::2])
    )


def with_zero_tail(result: Tensor, call: Product) -> Tensor:
    """For an activation that was applied after its product. Only sigmoid does not keep a zero."""
    if call.offsets is None or call.activation != "sigmoid" or call.split == "k":
        return result
    return without_tail(result, call.offsets, "mn".index(call.split) - 2)


def without_tail(x: Tensor, offsets: Tensor, axis: int) -> Tensor:
    """`x`, with zeros past the last offset along its last axis or the one before.

    Any further axes of `offsets` are the first of `x`.
    """
    counts = offsets.new_ones(x.shape[axis]).cumsum(0)
    last = offsets.amax(-1, keepdim=True) if offsets.shape[-1] else 0
    return torch.where((counts <= last).unsqueeze(-1 if axis == -2 else -2), x, 0)
