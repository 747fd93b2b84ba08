"""Reads a module's weights as they are stored: plain, or quantized as `FP8Experts` has them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gemmgen.arrays.quantized import Quantized
from gemmgen.model.errors import ArgumentTypeError
from gemmgen.torch.moe.passes import BLOCK

_FP4_BLOCK = 1, 32


class Projection(NamedTuple):
    """The parameters of one of the experts' products. `weight` is (experts, outputs, inputs)."""

    weight: Tensor | Quantized
    bias: Tensor | None


def projection(module: nn.Module, name: str) -> Projection:
    """The module's projection of that name.

    Read it once in each call: PEFT computes it when it is read, and FSDP replaces it.
    """
    weight = getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    if weight.dtype.itemsize == 1 or not weight.dtype.is_floating_point:
        return Projection(_quantized(module, name, weight), bias)
    return Projection(weight.mT if module.is_transposed else weight, bias)


def rounding(module: nn.Module, up: Projection, down: Projection) -> str | None:
    """The `quantize` of `experts`, where that is the module's own scheme for activations."""
    for weight, _ in (up, down):
        if not isinstance(weight, Quantized) or weight.block[1] != BLOCK:
            return None
    return "float8_e4m3fn" if module.activation_scheme == "dynamic" else None


def _quantized(module: nn.Module, name: str, weight: Tensor) -> Quantized:
    scales = getattr(module, f"{name}_scale_inv", None)
    if scales is None:
        raise ArgumentTypeError(
            f"{type(module).__name__} has quantized weights of type {weight.dtype}, but no"
            f" {name}_scale_inv; choose another implementation, or load the model dequantized"
        )
    # They are parameters that require a gradient, though transformers never gives them one.
    weight, scales = weight.detach(), scales.detach()
    if weight.dtype == torch.int8:
        return Quantized(weight, scales, _FP4_BLOCK, element="float4_e2m1fn")
    rows, columns = (None, None) if module.block_size is None else module.block_size
    half = weight.shape[1] // 2
    side = min(rows or half, half)
    # A gate's and an up's scales are joined at loading, and each may end in a partial block.
    is_joined = name == "gate_up_proj" and (rows is None or half % rows != 0)
    if is_joined and scales.shape[1] == 2 * ((half + side - 1) // side):
        return Quantized(weight, _for_each_row(scales, side, half), (1, columns))
    return Quantized(weight, scales, (rows, columns))


def _for_each_row(scales: Tensor, side: int, half: int) -> Tensor:
    # PyTorch cannot index e8m0.
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    blocks = torch.arange(half, device=scales.device) // side
    return scales.unflatten(1, (2, -1)).index_select(2, blocks).flatten(1, 2)
