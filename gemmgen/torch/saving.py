"""What an autograd node keeps for its backward pass."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

from torch import Tensor

from gemmgen.arrays import torch_private
from gemmgen.model.configuration import applying, current
from gemmgen.torch.packing import mapped


def save(ctx: Any, values: tuple[Any, ...], is_flat: bool) -> None:
    """Keeps nested values, so that autograd's hooks and checks see every tensor in them.

    Flat values are only tensors and None.
    """
    ctx.configuration = current()
    if is_flat:
        ctx.hollow = None
        ctx.save_for_backward(*values)
        return
    tensors: list[Tensor] = []

    def remove(x: Tensor) -> EllipsisType:
        tensors.append(x)
        return ...

    ctx.hollow = mapped(remove, values)
    ctx.save_for_backward(*tensors)


def as_configured(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a backward pass under the settings that held at `save`. A tracer records them."""

    def configured(ctx: Any, *gradients: Any) -> Any:
        if ctx.configuration == current() and not torch_private.may_have_modes():
            return backward(ctx, *gradients)
        with applying(ctx.configuration):
            return backward(ctx, *gradients)

    return configured


def saved(ctx: Any) -> Any:
    if ctx.hollow is None:
        return ctx.saved_tensors
    tensors = iter(ctx.saved_tensors)
    return mapped(lambda _: next(tensors), ctx.hollow, EllipsisType)
