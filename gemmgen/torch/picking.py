"""Gathering rows and adding them back, each of which is the other's gradient.

PyTorch's own would add with atomics, in no fixed order, on one device or the other, and on both
once compiled. An index outside the rows reads as zeros, and adds nothing.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmgen.arrays import torch_private
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.torch.registry import below_autograd, define, library, needs_history

Origin = tuple[Tensor, int, Any]
"""A taken operand's index, its axis, and the number of rows that it picks among."""


def source_of(x: Any) -> Any:
    """The tensor that holds an operand's elements, or a quantized one's codes."""
    whole = x.source if isinstance(x, Taken) else x
    return whole.values if isinstance(whole, Quantized) else whole


def is_quantized(x: Any) -> bool:
    return isinstance(x.source if isinstance(x, Taken) else x, Quantized)


def with_source(x: Any, source: Any) -> Any:
    """An operand that is taken and quantized as `x` is, if at all, from another source."""
    if isinstance(x, Taken):
        return Taken(with_source(x.source, source), x.index, x.axis)
    return x.with_parts(source, x.scales, x.zeros) if isinstance(x, Quantized) else source


def origin_of(x: Any) -> Origin | None:
    return (x.index, x.axis, x.source.shape[x.axis]) if isinstance(x, Taken) else None


def gathered(x: Any) -> Any:
    """A taken operand as a tensor. Any other stays as it is."""
    if not isinstance(x, Taken):
        return x
    return gather(x.source.movedim(x.axis, 0), x.index).movedim(0, x.axis)


def scattered(gradient: Tensor, origin: Origin | None) -> Tensor:
    """The gradient of an operand's source, given the operand's."""
    if origin is None:
        return gradient
    index, axis, rows = origin
    if gradient.dim() > axis + 2 and gradient.stride(-2) == 1 and gradient.stride(-1) != 1:
        return scatter(gradient.mT.movedim(axis, 0), index, rows).movedim(0, axis).mT
    return scatter(gradient.movedim(axis, 0), index, rows).movedim(0, axis)


def _is_inside(index: Tensor, rows: Any) -> Tensor:
    return (index >= 0) & (index < rows)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    if not len(x):
        return x.new_zeros(len(index), *x.shape[1:])
    picked = x.detach().index_select(0, index.clamp(0, len(x) - 1))
    is_inside = _is_inside(index, len(x)).view(-1, *[1] * (x.dim() - 1))
    return torch.where(is_inside, picked, picked.new_zeros(())).contiguous()


def _scatter(x: Tensor, index: Tensor, rows: int) -> Tensor:
    addends = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    sums = addends.new_zeros(rows + 1, *x.shape[1:])
    places = torch.where(_is_inside(index, rows), index, rows).long()
    if x.is_cpu:
        sums.index_add_(0, places, addends)
    else:
        sums.index_put_((places,), addends, accumulate=True)
    return sums[:rows].to(x.dtype)


gather = define(
    "_gather(Tensor x, Tensor index) -> Tensor",
    _gather,
    lambda x, index: x.new_empty(index.shape[0], *x.shape[1:]),
)
scatter = define(
    "_scatter(Tensor x, Tensor index, SymInt rows) -> Tensor",
    lambda x, index, rows: _scatter(x, index, rows).detach(),
    lambda x, index, rows: x.new_empty(rows, *x.shape[1:]),
)


def _with_history(operator: Any, keys: Any, x: Tensor, *rest: Any) -> Tensor:
    result = below_autograd(operator, keys, x, *rest)
    if not needs_history(x):
        return result
    tangent = forward_ad.unpack_dual(x).tangent
    made = [operator, result, None if tangent is None else operator(tangent, *rest)]
    return torch_private.apply_at_this_level(_Picking, x, rest[0], made)


class _Picking(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, made: list[Any]) -> Tensor:
        operator, result, ctx.tangent = made
        ctx.rows = x.shape[0] if operator is gather else None
        ctx.save_for_backward(index)
        return result

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        tangent, ctx.tangent = ctx.tangent, None
        return tangent

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        given = gradient, *ctx.saved_tensors
        return gather(*given) if ctx.rows is None else scatter(*given, ctx.rows), None, None


def _mapped(operator: Any, info: Any, axes: Any, x: Tensor, index: Tensor, *rows: Any) -> Any:
    """The rule for `torch.vmap`. With an index each, the calls' rows follow one another."""
    if axes[1] is None:
        return operator(x.movedim(axes[0], 1), index, *rows), 1
    count, index = info.batch_size, index.movedim(axes[1], 0)
    x = x.expand(count, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
    among, length = (rows[0], rows[0]) if rows else (x.shape[1], index.shape[1])
    starts = torch.arange(count, device=index.device)[:, None] * among
    index = torch.where(_is_inside(index, among), index + starts, -1).flatten()
    result = operator(x.flatten(0, 1), index, *[count * each for each in rows])
    return result.unflatten(0, (count, length)), 0


for _operator in (gather, scatter):
    library.impl(_operator, partial(_with_history, _operator), "Autograd", with_keyset=True)
    torch.library.register_vmap(_operator, partial(_mapped, _operator), lib=library)
