"""The experts of a mixture, on gemmgen.torch: an up projection with swiglu, then a down one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gemmgen.torch


class Routes(NamedTuple):
    """Rows are sorted by expert. Each has a choice in `order` and an owner; each choice a place."""

    ends: Tensor
    order: Tensor
    owners: Tensor
    places: Tensor


def route(choices: Tensor, experts: int) -> Routes:
    """`choices` is (tokens, top k). Nothing here waits for the device."""
    chosen, order = choices.flatten().sort(stable=True)
    numbers = torch.arange(max(experts, len(order)), device=order.device)
    ends = torch.searchsorted(chosen, numbers[:experts], right=True, out_int32=True)
    places = order.scatter(0, order, numbers).view_as(choices)
    return Routes(ends, order, order // choices.shape[1], places)


def spread(tokens: Tensor, routes: Routes) -> Tensor:
    return tokens.index_select(0, routes.owners)


def collect(rows: Tensor, routes: Routes) -> Tensor:
    return rows.index_select(0, routes.places.flatten()).unflatten(0, routes.places.shape).sum(1)


class Move(torch.autograd.Function):
    """Each of those two is the other's gradient, so neither needs atomic additions."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, routes: Routes, spreads: bool) -> Tensor:
        ctx.routes, ctx.spreads = routes, spreads
        return (spread if spreads else collect)(values, routes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return (collect if ctx.spreads else spread)(gradient, ctx.routes), None, None


class Experts(nn.Module):
    """Weights are as in transformers: (experts, 2 * width, hidden), (experts, hidden, width)."""

    def __init__(self, gate_up_proj: nn.Parameter, down_proj: nn.Parameter) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        routes = route(choices, len(self.down_proj))
        hidden = self.up(Move.apply(tokens, routes, True), routes.ends)
        # The router's weights go on the narrow side of the down projection.
        hidden = hidden * weights.reshape(-1, 1).index_select(0, routes.order).to(hidden.dtype)
        return Move.apply(self.down(hidden, routes.ends), routes, False)

    def up(self, rows: Tensor, ends: Tensor) -> Tensor:
        return gemmgen.torch.gemm_ragged(rows, self.gate_up_proj.mT, ends, activation="swiglu")

    def down(self, hidden: Tensor, ends: Tensor) -> Tensor:
        return gemmgen.torch.gemm_ragged(hidden, self.down_proj.mT, ends)
