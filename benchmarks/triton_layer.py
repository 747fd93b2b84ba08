"""An expert layer's forward pass on triton_kernels, in the version that vLLM 0.24 bundles."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.routing import routing
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

from benchmarks.layer_workload import ALPHA, LIMIT, Batch, Contender, Layer
from benchmarks.peers import or_left_out
from gemmgen import Quantized

# The second is the faster for a few tokens.
_SETTINGS: dict[str, dict[str, Any]] = {
    "triton_kernels": {},
    "triton_kernels, not persistent or split": {"is_persistent": False, "split_k": 1},
}
# The warps are those that the scales are laid out for.
_MXFP4_SETTINGS: dict[str, tuple[int, dict[str, Any]]] = {
    "triton_kernels, 8 warps, not split": (8, {"split_k": 1}),
    "triton_kernels, 4 warps": (4, {}),
}


class _Weights(NamedTuple):
    values: Any
    precision: PrecisionConfig | None


# Triton gives annotations a meaning of its own.
@triton.jit
def _swiglu(input, unused):  # type: ignore[no-untyped-def]
    gate, up = tl.split(tl.reshape(input, (input.shape[0], input.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


@torch.no_grad()  # type: ignore[untyped-decorator]
def contenders(layer: Layer) -> dict[str, Contender]:
    """They get the layout that they want: k contiguous, and gate and up columns that alternate."""
    (up, up_bias), (down, down_bias) = map(layer.projection, ("gate_up_proj", "down_proj"))
    if layer.model.is_gpt_oss:
        gate = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (ALPHA, LIMIT), 2)
    else:
        gate = FusedActivation(FnSpecs("plain_swiglu", _swiglu, ("unused",)), (1.0,), 2)
        up = torch.stack(up.chunk(2, 1), 2).flatten(1, 2)
    biases = [None if x is None else x.float() for x in (up_bias, down_bias)]

    def forward(
        settings: dict[str, Any], first: _Weights, second: _Weights, batch: Batch
    ) -> Tensor:
        opt_flags.reset_opt_flags_constraints()
        opt_flags.update_opt_flags_constraints(settings)
        routes, gather, scatter = routing(batch.logits, layer.model.top)
        hidden = matmul_ogs(
            *(batch.x, first.values, biases[0], routes),
            gather_indx=gather,
            precision_config=first.precision,
            fused_activation=gate,
        )
        return matmul_ogs(
            *(hidden, second.values, biases[1], routes),
            scatter_indx=scatter,
            precision_config=second.precision,
            gammas=routes.gate_scal,
        )

    if not layer.quantized:
        first, second = (_Weights(x.detach().contiguous().mT, None) for x in (up, down))
        return {name: partial(forward, x, first, second) for name, x in _SETTINGS.items()}
    found: dict[str, Contender] = {}
    for name, (warps, settings) in _MXFP4_SETTINGS.items():
        with or_left_out(name), torch.device(layer.device):
            found[name] = partial(forward, settings, _repacked(up, warps), _repacked(down, warps))
    return found


def _repacked(weights: Quantized, warps: int) -> _Weights:
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    values = convert_layout(wrap_torch_tensor(weights.values.mT, dtype=FP4), kind, **options)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
    scales = convert_layout(wrap_torch_tensor(weights.scales.mT), kind, **options)
    return _Weights(values, PrecisionConfig(weight_scale=scales))
