"""The function that transformers calls in place of a module of experts' own forward."""

from typing import Any

import torch
from torch import Tensor, nn

import gemmgen.torch
from gemmgen.model.errors import UnsupportedError
from gemmgen.torch.moe.routing import Routes, combined, route, spread
from gemmgen.torch.picking import source_of
from gemmgen.transformers.gates import Fused, fused_gate, own_gate
from gemmgen.transformers.projections import Projection, projection, rounding

_NAME = "gemmgen"


def register() -> None:
    """Make `experts_implementation="gemmgen"` work in transformers. Call it before loading a model.

    Example:
        >>> import gemmgen.transformers, transformers
        >>> gemmgen.transformers.register()
        >>> config = transformers.MixtralConfig(
        ...     hidden_size=64, intermediate_size=32, num_hidden_layers=1, vocab_size=100
        ... )
        >>> model = transformers.AutoModel.from_config(config, experts_implementation="gemmgen")
        >>> model(model.dummy_inputs["input_ids"]).last_hidden_state.shape
        torch.Size([3, 5, 64])
    """
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise UnsupportedError(
            f"register() needs transformers 5.17 or later: install gemmgen[transformers] ({error})"
        ) from error
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(_NAME, _experts_forward)


def _has_norm(module: nn.Module) -> bool:
    """Whether a norm follows each expert. transformers 5.17 has no such flag."""
    return getattr(module, "has_post_expert_norm", False)


def _experts_forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up = projection(module, "gate_up_proj" if module.has_gate else "up_proj")
    down = projection(module, "down_proj")
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    if weights.dtype != x.dtype:
        # Under autocast, a router may give a type that is neither float32 nor the tokens'.
        weights = weights.float()
    fused = fused_gate(module, x, source_of(up.weight), up.bias)
    if fused is None or _has_norm(module):
        return _in_steps(module, x, ids, weights, up, down, fused)
    return gemmgen.torch.experts(
        x,
        ids,
        weights,
        up.weight,
        down.weight,
        up_bias=up.bias,
        down_bias=down.bias,
        activation=fused.activation,
        gate=fused.gate,
        epilogue=fused.epilogue,
        quantize=rounding(module, up, down),
    )


def _in_steps(
    module: nn.Module,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    fused: Fused | None,
) -> Tensor:
    """The layer, with the module's own gate or norm called on rows sorted by expert."""
    routes = route(ids, up.weight.shape[0])
    choices = routes.order.clamp(min=0)
    rows = spread(x, routes)
    if fused is None:
        hidden = own_gate(module)(_without_zero_rows(_product(rows, up, routes), routes))
    else:
        hidden = _product(rows, up, routes, **fused._asdict())
    rows = _product(hidden, down, routes)
    if _has_norm(module):
        experts = ids.flatten().index_select(0, choices).clamp(0, up.weight.shape[0] - 1)
        rows = module._apply_post_expert_norm(_without_zero_rows(rows, routes), experts)
    weights = weights.reshape(-1, 1).index_select(0, choices).where(_in_use(routes), 0)
    return combined(rows * weights, routes).to(x.dtype)


def _product(rows: Tensor, matrices: Projection, routes: Routes, **options: Any) -> Tensor:
    weight, bias = matrices
    return gemmgen.torch.gemm_ragged(rows, weight.mT, routes.ends, bias=bias, **options)


def _in_use(routes: Routes) -> Tensor:
    return (routes.order >= 0).unsqueeze(1)


def _without_zero_rows(rows: Tensor, routes: Routes) -> Tensor:
    """The rows, with harmless values in those that are not in use.

    Dropped choices leave rows of zeros. Their results are never used, but a function that divides
    by a row's size or spread would make NaN of them, and so of its parameters' gradients.
    """
    harmless = torch.linspace(1, 2, rows.shape[1], dtype=rows.dtype, device=rows.device)
    return rows.where(_in_use(routes), harmless)
