"""The public products. Dynamo traces through them to the operators."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.spec import Gate
from gemmgen.torch import autograd, batching, operators, settings, sharding
from gemmgen.torch.contractions import contracted
from gemmgen.torch.options import product_of, tensor
from gemmgen.torch.packing import mapped, tensors_in
from gemmgen.torch.product import Product

autograd.register()
batching.register()
sharding.register()


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    gate: Gate | None = None,
    alpha: Any = 1,
    out_dtype: Any = None,
    **options: Any,
) -> Any:
    """`gemmgen.gemm`, with gradients for `a`, `b`, `c`, `bias` and the extras.

    Args:
        a: A tensor, or `gemmgen.take` of one, as any operand may be. Ranks and batches broadcast
            as in `torch.matmul`.
        b: The right factor. Either may be `Quantized`, and then gets no gradient.
        c: A tensor to add, which broadcasts against the product.
        bias: Another.
        activation: "relu", "sigmoid", "silu", "gelu", "gelu_tanh", "swiglu" or "geglu".
        gate: Where gate and up lie: "halves", the default, or "interleaved".
        alpha: The product's factor. No scalar or scale may require a gradient.
        out_dtype: The result's type, by default the factors'.
        options: Any other of the plain call's but `out`, `stream` and `counts`.

    Example:
        >>> import torch, gemmgen.torch
        >>> x, weight = torch.ones(2, 4), torch.ones(3, 4, requires_grad=True)
        >>> gemmgen.torch.gemm(x, weight.T, activation="relu").sum().backward()
        >>> weight.grad[0]
        tensor([2., 2., 2., 2.])
    """
    return _called(product_of((a, b, None, bias, activation, gate, alpha, out_dtype), c, options))


def gemm_ragged(
    a: Any,
    b: Any,
    offsets: torch.Tensor,
    c: Any = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    gate: Gate | None = None,
    alpha: Any = 1,
    out_dtype: Any = None,
    **options: Any,
) -> Any:
    """`gemmgen.gemm_ragged`, with gradients for `a`, `b`, `c`, `bias` and the extras.

    Args:
        a: `(M, k)`, `(G, m, k)` or `(m, K)`, where the capital is the axis that offsets cut.
        b: For those, `(G, k, n)`, `(k, N)` or `(K, n)`.
        offsets: Each group's end, as int32 or int64.
        c: A tensor to add. Output past the last offset is C if given, and otherwise zero.
        bias: `(n,)` or `(G, n)`.
        activation: As in `gemmgen.torch.gemm`.
        gate: Likewise.
        alpha: The product's factor. No scalar or scale may require a gradient.
        out_dtype: The result's type, by default the factors'.
        options: Any other of the plain call's but `out`, `stream` and `counts`.

    Example:
        >>> import torch, gemmgen.torch
        >>> tokens, experts = torch.ones(5, 4), torch.ones(2, 4, 3, requires_grad=True)
        >>> gemmgen.torch.gemm_ragged(tokens, experts, torch.tensor([1, 5])).sum().backward()
        >>> experts.grad[:, 0, 0]
        tensor([1., 4.])
    """
    given = a, b, tensor("offsets", offsets), bias, activation, gate, alpha, out_dtype
    return _called(product_of(given, c, options))


def einsum(subscripts: str, *operands: torch.Tensor, **options: Any) -> Any:
    """`gemmgen.einsum`, with gradients for the operands, `c`, `bias` and the extras.

    Args:
        subscripts: A letter for each axis, as in `torch.einsum`.
        operands: Two tensors or more.
        options: Those of the plain call but `out` and `stream`.

    Example:
        >>> import torch, gemmgen.torch
        >>> x, weight = torch.ones(5, 2, 4), torch.ones(4, 3, 2, requires_grad=True)
        >>> gemmgen.torch.einsum("thd,dnh->tn", x, weight).sum().backward()
        >>> weight.grad[0, 0]
        tensor([5., 5.])
    """
    tensors = [tensor(f"operand {i}", x) for i, x in enumerate(operands)]
    return contracted(gemm, subscripts, tensors, options)


def grouped_mm(
    a: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: Any = None,
    *,
    mat_a: torch.Tensor | None = None,
    mat_b: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.grouped_mm`, for any alignment, type and number of groups.

    Args:
        a: The left factor, as in `gemm_ragged`; without `offs`, `(G, m, k)`.
        b: The right factor; without `offs`, `(G, k, n)`.
        offs: Each group's end. Output past the last one is zero.
        bias: `(n,)` or `(G, n)`.
        out_dtype: The result's type, by default the factors'.
        mat_a: PyTorch's name for `a`.
        mat_b: PyTorch's name for `b`.

    Example:
        >>> import torch, gemmgen.torch
        >>> tokens, experts = torch.ones(5, 4), torch.ones(2, 4, 3)
        >>> gemmgen.torch.grouped_mm(tokens, experts, offs=torch.tensor([1, 4]))[:, 0]
        tensor([4., 4., 4., 4., 0.])
    """
    left, right = _either("a", a, mat_a), _either("b", b, mat_b)
    if offs is not None:
        return gemm_ragged(left, right, offs, bias=bias, out_dtype=out_dtype)
    left, right = tensor("a", left), tensor("b", right)
    is_traced = isinstance(left, torch.fx.Proxy) or isinstance(right, torch.fx.Proxy)
    if not is_traced and (left.dim() != 3 or right.dim() != 3 or left.shape[0] != right.shape[0]):
        raise ArgumentError(
            f"offs is None, but a has shape {tuple(left.shape)} and b has shape"
            f" {tuple(right.shape)}; then both must be 3-D, with as many groups"
        )
    bias = None if bias is None else tensor("bias", bias).unsqueeze(-2)
    return gemm(left, right, bias=bias, out_dtype=out_dtype)


def _either(name: str, ours: Any, pytorchs: Any) -> Any:
    if ours is not None and pytorchs is not None:
        raise ArgumentTypeError(f"{name} and mat_{name} are both given; they are one argument")
    return pytorchs if ours is None else ours


def _called(call: Product) -> Any:
    results = _recorded(call) if is_dynamo_compiling() else autograd.called(call)
    if call.more is not None and "batch_axis" in call.more:
        return mapped(lambda x: x.movedim(0, -1) if x.dim() else x, results)
    return results


def _recorded(call: Product) -> Any:
    """`call.dispatch()`, in a form that Dynamo can trace."""
    is_simple = call.more is None
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in([*call])):
        # PyTorch caches a backward graph by its forward one, so that must show the settings.
        call = call.changed(settings=settings.now())
    if not is_simple:
        return call.of_list(operators.several(*call.packed))
    own = call[:-1] if call.more is None else call.packed
    if call.offsets is None:
        return operators.gemm(*own[:2], *own[3:])
    return operators.gemm_ragged(*own)
