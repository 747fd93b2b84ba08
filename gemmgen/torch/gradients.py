"""The backward passes, which are made of the same operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gemmgen.model.errors import ArgumentTypeError
from gemmgen.torch import operators
from gemmgen.tracing.activations import GATED

# Second derivatives come from these.
_IN_PYTORCH: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: functional.gelu(gate) * up,
}


def register() -> None:
    for operator in (operators.gemm, operators.gemm_ragged):
        operators.library.impl(operator, partial(_recorded, operator), "Autograd")


def _recorded(operator: Any, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    """One kernel makes two nodes, so that the activation's input is freed before the product's
    gradients are allocated."""
    *offsets, bias, activation, gate, _, dtype = rest
    is_needed = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    if not (is_needed and torch.is_grad_enabled()):
        return operators.unrecorded(operator, a, b, *rest)
    if min(a.dtype.itemsize, (dtype or a.dtype).itemsize) == 1:
        raise ArgumentTypeError(
            f"a has type {a.dtype} and out_dtype is {dtype}, and an input requires a gradient;"
            " only types of 16 bits or more have one"
        )
    finished: list[Tensor] = []
    before = _Product.apply(a, b, bias, offsets[0] if offsets else None, rest[-4:], finished)
    if activation is None:
        return before
    return _Activation.apply(
        before, activation, gate or "halves" if activation in GATED else None, finished
    )


def _called(operator: Any, *arguments: Any) -> Tensor:
    """It spares a trip through the dispatcher where nothing is recorded."""
    return (
        operator(*arguments)
        if torch.is_grad_enabled()
        else operators.unrecorded(operator, *arguments)
    )


class _Product(torch.autograd.Function):
    """Gives the activation's input, and leaves its result in `finished`. For relu, whose slope
    shows in its result, that stands for the input."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        options: tuple[Any, ...],
        finished: list[Tensor],
    ) -> Tensor:
        activation, _, ctx.alpha, _ = options
        ctx.bias = None if bias is None else (bias.shape, bias.dtype)
        tensors = (a, b) if offsets is None else (a, b, offsets)
        ctx.save_for_backward(*tensors)
        if activation in (None, "relu"):
            operator = operators.gemm if offsets is None else operators.gemm_ragged
            return operators.unrecorded(operator, *tensors, bias, *options)
        result, before = operators.unrecorded(operators.keeping, a, b, offsets, bias, *options)
        finished.append(result)
        return before

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, *offsets = ctx.saved_tensors
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        left, right, whole = a, b, gradient if gradient.dtype == a.dtype else gradient.to(a.dtype)
        # A vector is a matrix of one row or column.
        if b.dim() == 1:
            right, whole = b[:, None], whole[..., None]
        if a.dim() == 1:
            left, whole = a[None], whole[..., None, :]
        alpha = ctx.alpha.conjugate() if isinstance(ctx.alpha, complex) else ctx.alpha
        if ctx.needs_input_grad[0]:
            found[0] = _shaped(_product_like(left, whole, right.mH, offsets, alpha), a)
        if ctx.needs_input_grad[1]:
            found[1] = _shaped(_product_like(right, left.mH, whole, offsets, alpha), b)
        if ctx.needs_input_grad[2]:
            shape, dtype = ctx.bias
            summed = _by_group(gradient, a, shape, *offsets) if offsets else gradient
            summed = summed.to(torch.promote_types(summed.dtype, dtype)).sum_to_size(shape)
            found[2] = (summed if dtype.is_complex else summed.real).to(dtype)
        return tuple(found)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, before: Tensor, activation: str, gate: str | None, finished: list[Tensor]
    ) -> Tensor:
        ctx.options = activation, gate
        ctx.save_for_backward(before)
        return finished.pop() if finished else before.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (before,), (activation, gate) = ctx.saved_tensors, ctx.options
        if torch.is_grad_enabled():
            result = _IN_PYTORCH[activation](*operators.parts_of(before, gate))
            (found,) = torch.autograd.grad(result, before, gradient, create_graph=True)
        else:
            found = operators.unrecorded(
                operators.activation_gradient, gradient, before, activation, gate
            )
        return found, None, None, None


def _shaped(gradient: Tensor, operand: Tensor) -> Tensor:
    return gradient if gradient.dim() == operand.dim() else gradient.reshape(operand.shape)


def _product_like(
    operand: Tensor, x: Tensor, y: Tensor, offsets: list[Tensor], alpha: complex
) -> Tensor:
    """x @ y, in the operand's own layout, so that autograd need not copy it into that."""
    if operand.stride(-2) == 1 and operand.stride(-1) != 1:
        return _product_like(operand.mT, y.mT, x.mT, offsets, alpha).mT
    options = None, None, None, alpha, None
    if offsets:
        return _called(operators.gemm_ragged, x, y, *offsets, *options)
    # The batch axes along which the operand was broadcast join the sum.
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    own = (1,) * (len(batch) + 2 - operand.dim()) + tuple(operand.shape[:-2])
    summed = [i for i, (size, full) in enumerate(zip(own, batch, strict=True)) if size != full]
    if summed:
        x, y = _folded(x.mT, batch, summed).mT, _folded(y, batch, summed)
    return _called(operators.gemm, x, y, *options)


def _folded(factor: Tensor, batch: torch.Size, summed: list[int]) -> Tensor:
    """With those batch axes joined to its rows."""
    first = len(batch) - len(summed)
    whole = factor.expand(*batch, -1, -1).movedim(summed, list(range(first, len(batch))))
    return whole.flatten(first, -2)


def _by_group(gradient: Tensor, a: Tensor, bias: torch.Size, offsets: Tensor) -> Tensor:
    """Each group's sum of rows, with nothing from past the last offset."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.dim() == 3:
        return gradient.sum(1, dtype=wide)
    groups, rows = offsets.shape[0], gradient.shape[0]
    chooser = gradient.new_ones(()).expand(1, rows)
    if a.dim() == 3:
        # Here groups own columns. Each adds its rows into its own row of the bias, or into the one.
        eye = torch.eye(groups, dtype=gradient.dtype, device=gradient.device)
        chooser = (
            eye[..., None].expand(-1, -1, rows)
            if len(bias) == 2
            else chooser.expand(groups, 1, rows)
        )
    sums = operators.gemm_ragged(chooser, gradient, offsets, None, None, None, 1, wide)
    return sums if a.dim() == 3 else sums[:, 0]
