"""The experts of a mixture: an up projection with swiglu, then a down one. It trains and serves."""

from typing import Any

import torch
from torch import Tensor, nn

import gemmgen.torch


class Experts(nn.Module):
    """Weights are as in transformers: (experts, 2 * width, hidden), (experts, hidden, width)."""

    def __init__(self, gate_up_proj: nn.Parameter, down_proj: nn.Parameter) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """`choices` and `weights` are (tokens, top k). Nothing here waits for the device."""
        experts, order = choices.flatten().sort(stable=True)
        numbers = torch.arange(len(self.down_proj), device=tokens.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        places = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=order.device)
        )
        routes = order // choices.shape[1], places.view_as(choices)

        hidden = self.up(Spread.apply(tokens, *routes), ends)
        # The weights go on the narrow side of the down projection.
        hidden = hidden * weights.flatten().gather(0, order)[:, None].to(hidden.dtype)
        return Collect.apply(self.down(hidden, ends), *routes)

    def up(self, rows: Tensor, ends: Tensor) -> Tensor:
        return gemmgen.torch.gemm_ragged(rows, self.gate_up_proj.mT, ends, activation="swiglu")

    def down(self, hidden: Tensor, ends: Tensor) -> Tensor:
        return gemmgen.torch.gemm_ragged(hidden, self.down_proj.mT, ends)


class Spread(torch.autograd.Function):
    """Copies each token to its rows. Its gradient is Collect, which needs no atomic additions."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(owners, places)
        return tokens.index_select(0, owners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Collect.apply(gradient, *ctx.saved_tensors), None, None


class Collect(torch.autograd.Function):
    """Adds up each token's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, owners: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(owners, places)
        return rows.index_select(0, places.flatten()).unflatten(0, places.shape).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Spread.apply(gradient, *ctx.saved_tensors), None, None
