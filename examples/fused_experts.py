"""The same experts with a backward pass of their own, in which all elementwise work is epilogues.

It trains fastest, but unlike gemmgen.torch it knows neither autocast nor torch.compile.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

import gemmgen
from examples.experts import Experts, Routes, collect, route, spread


def weighted_swiglu(gate: Any, up: Any, weight: Any) -> tuple[Any, ...]:
    return gate / (1 + np.exp(-gate)) * up * weight, gate, up


def its_gradients(gradient: Any, gate: Any, up: Any, weight: Any) -> tuple[Any, ...]:
    """Of gate and up, and the terms of the weight's."""
    share = 1 / (1 + np.exp(-gate))
    slope, weighted = share * (1 + gate * (1 - share)), gradient * weight
    return weighted * up * slope, weighted * gate * share, gradient * gate * share * up


@lru_cache(maxsize=64)
def plans_for(*key: object) -> list[gemmgen.Plan]:
    return []


def fused(epilogue: Callable[..., Any], a: Tensor, b: Tensor, ends: Tensor, **options: Any) -> None:
    """A plan traces its epilogue only once."""
    plans = plans_for(epilogue, a.shape, b.shape, b.stride(), a.dtype, a.device)
    if not plans:
        plans.append(gemmgen.plan(gemmgen.gemm_ragged, a, b, ends, epilogue=epilogue, **options))
    plans[0](a, b, ends, **options)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, routes: Routes
    ) -> Tensor:
        weights = weights.reshape(-1, 1).index_select(0, routes.order)
        hidden, both = (
            tokens.new_empty(len(weights), x) for x in (down.shape[2], gate_up.shape[1])
        )
        options = {"out": (hidden, *both.chunk(2, 1)), "extras": (weights,), "gate": "halves"}
        fused(weighted_swiglu, spread(tokens, routes), gate_up.mT, routes.ends, **options)
        ctx.save_for_backward(tokens, weights, gate_up, down, hidden, both)
        ctx.routes = routes
        return collect(gemmgen.gemm_ragged(hidden, down.mT, routes.ends), routes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (tokens, weights, gate_up, down, hidden, both), routes = ctx.saved_tensors, ctx.routes
        of_rows, of_both, terms = spread(gradient, routes), *map(torch.empty_like, (both, hidden))
        options = {"out": (*of_both.chunk(2, 1), terms), "extras": (*both.chunk(2, 1), weights)}
        fused(its_gradients, of_rows, down, routes.ends, **options)
        of_weights = terms.sum(1).take(routes.places)
        of_tokens = collect(gemmgen.gemm_ragged(of_both, gate_up, routes.ends), routes)
        # Spreading the tokens again is cheap, and they need not be kept once for each choice.
        of_gate_up = gemmgen.gemm_ragged(of_both.T, spread(tokens, routes), routes.ends)
        del options, of_both, terms
        return (
            of_tokens,
            of_weights,
            of_gate_up,
            gemmgen.gemm_ragged(of_rows.T, hidden, routes.ends),
            None,
        )


class FusedExperts(Experts):
    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        routes = route(choices, len(self.down_proj))
        return Layer.apply(tokens, weights, self.gate_up_proj, self.down_proj, routes)
