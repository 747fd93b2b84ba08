"""The three functions. Dynamo traces through them to the operators."""

from typing import Any

import torch

from gemmgen.arrays.array import parse_dtype
from gemmgen.arrays.torch_library import check_no_tangent
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.spec import Gate
from gemmgen.torch import gradients, operators

gradients.register()


def gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    alpha: complex = 1,
    out_dtype: Any = None,
) -> torch.Tensor:
    """`activation(alpha * (a @ b) + bias)`, as `gemmgen.gemm`, with gradients for all three."""
    options = _options({"a": a, "b": b}, bias, activation, gate, alpha, out_dtype)
    return operators.gemm(a, b, *options)


def gemm_ragged(
    a: torch.Tensor,
    b: torch.Tensor,
    offsets: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    alpha: complex = 1,
    out_dtype: Any = None,
) -> torch.Tensor:
    """As `gemmgen.gemm_ragged`, with gradients for `a`, `b` and `bias`."""
    given = {"a": a, "b": b, "offsets": offsets}
    options = _options(given, bias, activation, gate, alpha, out_dtype)
    return operators.gemm_ragged(a, b, offsets, *options)


def grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    offs: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out_dtype: Any = None,
) -> torch.Tensor:
    """`torch._grouped_mm`, for any alignment, type and number of groups.

    `bias` is `(n,)` or `(groups, n)`. Output past the last offset is zero.
    """
    if offs is not None:
        return gemm_ragged(a, b, offs, bias=bias, out_dtype=out_dtype)
    _check_tensors({"a": a, "b": b}, bias)
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0]:
        raise ArgumentError(
            f"offs is None, but a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)};"
            " then both must be 3-D, with as many groups"
        )
    return gemm(a, b, bias=None if bias is None else bias.unsqueeze(-2), out_dtype=out_dtype)


def _options(
    tensors: dict[str, Any], bias: Any, activation: Any, gate: Any, alpha: Any, out_dtype: Any
) -> tuple[Any, ...]:
    _check_tensors(tensors, bias)
    # The operator would take a tensor's value, and lose its gradient.
    if not isinstance(alpha, (int, float, complex, torch.SymInt, torch.SymFloat)):
        raise ArgumentTypeError(f"alpha is a {type(alpha).__name__}; it must be a Python number")
    for name, value in (("activation", activation), ("gate", gate)):
        if value is not None and not isinstance(value, str):
            raise ArgumentTypeError(f"{name} is {value!r}; it must be a name, or None")
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        out_dtype = getattr(torch, parse_dtype("out_dtype", out_dtype).value)
    return bias, activation, gate, alpha, out_dtype


def _check_tensors(tensors: dict[str, Any], bias: Any) -> None:
    for name, value in (tensors if bias is None else {**tensors, "bias": bias}).items():
        if not isinstance(value, torch.Tensor):
            raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
        check_no_tangent(name, value)
