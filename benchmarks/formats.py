"""Random weights in the formats of checkpoints, and what they stand for, by PyTorch alone."""

from math import log2
from typing import Any

import torch
from torch import Tensor

from benchmarks.suite import Format
from gemmgen import Quantized

BLOCK = 128
_E2M1 = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_E8M0_BIAS = 127
# Of evenly drawn codes.
_E2M1_DEVIATION, _INT4_DEVIATION = 2.9, 4.6


def random_weights(name: Format, shape: tuple[int, ...], device: str) -> Quantized:
    """The `shape` ends in n and k. Its product with normal tokens is about as large as they are."""
    *stack, n, k = shape
    size = k**-0.5

    def scales(rows: int, columns: int) -> Tensor:
        return size * (0.5 + torch.rand(*stack, -(-n // rows), -(-k // columns), device=device))

    if name == "block-fp8":
        values = torch.randn(shape, dtype=torch.bfloat16, device=device).to(torch.float8_e4m3fn)
        return Quantized(values, scales(BLOCK, BLOCK), (BLOCK, BLOCK))
    codes = torch.randint(256, (*stack, n, k // 2), dtype=torch.uint8, device=device)
    if name == "int4":
        own = (scales(1, BLOCK) / _INT4_DEVIATION).bfloat16()
        return Quantized(codes, own, (1, BLOCK), element="uint4", zeros=8)
    exponents = (scales(1, 32).log2() - log2(_E2M1_DEVIATION) + _E8M0_BIAS).round()
    return Quantized(codes, exponents.to(torch.uint8), (1, 32), element="float4_e2m1fn")


def part(x: Any, index: int | slice) -> Any:
    """`x[index]`, of a tensor, or of a Quantized whose blocks that does not cut."""
    if isinstance(x, Quantized):
        return x.with_parts(x.values[index], x.scales[index], x.zeros)
    return x[index]


def expanded(x: Any, dtype: torch.dtype) -> Tensor:
    """A tensor in that type, or what a Quantized matrix with k last stands for."""
    if not isinstance(x, Quantized):
        return x.to(dtype)
    scales = x.scales.float()
    if x.element is None:
        values = x.values.float()
    else:
        every = torch.arange(256, device=scales.device)
        codes = torch.stack([every & 15, every >> 4], 1)
        pairs = scales.new_tensor(_E2M1)[codes] if x.zeros is None else codes.float() - x.zeros
        values = torch.nn.functional.embedding(x.values.int(), pairs).flatten(-2)
    if x.scales.dtype == torch.uint8:
        scales = (scales - _E8M0_BIAS).exp2()
    (rows, columns), (n, k) = x.block, x.shape
    scales = scales.repeat_interleave(rows, 0)[:n].repeat_interleave(columns, 1)[:, :k]
    return values.mul_(scales).to(dtype)


def stored_bytes(x: Any) -> int:
    return int(x.values.nbytes + x.scales.nbytes if isinstance(x, Quantized) else x.nbytes)
