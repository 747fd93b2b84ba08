"""The weights and tokens of an expert layer, its float32 result, and who can compute it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import gemmgen
import gemmgen.torch
import gemmgen.transformers
from benchmarks.formats import expanded, part, random_weights
from benchmarks.peers import or_left_out
from benchmarks.suite import Format
from benchmarks.workload import router_logits

ALPHA, LIMIT = 1.702, 7.0


class Model(NamedTuple):
    """gpt-oss has biases, transposed weights, and a clamped gate whose columns alternate."""

    name: str
    experts: int
    top: int
    hidden: int
    width: int
    quantized: Format | None = None

    @property
    def is_gpt_oss(self) -> bool:
        return self.name.startswith("gpt-oss")

    def in_format(self, name: Format) -> "Model":
        return self._replace(name=f"{self.name}-{name}", quantized=name)


class Batch(NamedTuple):
    """`ids` and `weights` are the largest logits' places, and their softmax."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    logits: Tensor


Contender = Callable[[Batch], Tensor]


class Layer:
    """Its `parameters` have the names and layouts that they have in transformers.

    Weights that are `quantized` are not among those, and lie as checkpoints have them.
    """

    def __init__(self, model: Model, device: str) -> None:
        self.model, self.device = model, device
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        torch.manual_seed(0)
        self.parameters: dict[str, Tensor] = {}
        self.quantized: dict[str, gemmgen.Quantized] = {}
        sides = {
            "gate_up_proj": (2 * model.width, model.hidden),
            "down_proj": (model.hidden, model.width),
        }
        for name, (n, k) in sides.items():
            shape = (k, n) if model.is_gpt_oss else (n, k)
            if model.quantized:
                self.quantized[name] = random_weights(
                    model.quantized, (model.experts, n, k), device
                )
            else:
                self.parameters[name] = nn.Parameter(self.normal(model.experts, *shape) / k**0.5)
            if model.is_gpt_oss:
                self.parameters[f"{name}_bias"] = nn.Parameter(self.normal(model.experts, n) / 10)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def projection(self, name: str) -> tuple[Any, Tensor | None]:
        """Its weights, as (experts, n, k), and its bias."""
        bias = self.parameters.get(f"{name}_bias")
        if self.quantized:
            return self.quantized[name], bias
        weight = self.parameters[name]
        return weight.mT if self.model.is_gpt_oss else weight, bias

    def batch(self, tokens: int) -> Batch:
        logits = router_logits(tokens, self.model.experts, self.device)
        chosen, ids = logits.topk(self.model.top)
        x, weights = self.normal(tokens, self.model.hidden), chosen.softmax(1).to(self.dtype)
        return Batch(x.requires_grad_(), ids, weights.requires_grad_(), logits)

    def in_float32(self, batch: Batch) -> Tensor:
        """The reference: a loop over the experts."""
        each = {name: x.float().unbind() for name, x in self.parameters.items()}
        x, weights = batch.x.float(), batch.weights.float()

        def project(rows: Tensor, name: str, expert: int) -> Tensor:
            if self.quantized:
                found = rows @ expanded(part(self.quantized[name], expert), torch.float32).T
            else:
                weight = each[name][expert]
                found = rows @ (weight if self.model.is_gpt_oss else weight.T)
            return found + each[f"{name}_bias"][expert] if self.model.is_gpt_oss else found

        result = torch.zeros_like(x)
        for expert in batch.ids.unique().tolist():
            tokens, choices = (batch.ids == expert).nonzero(as_tuple=True)
            both = project(x[tokens], "gate_up_proj", expert)
            if self.model.is_gpt_oss:
                gate, up = both[:, ::2].clamp(max=LIMIT), both[:, 1::2].clamp(-LIMIT, LIMIT)
                hidden = gate * torch.sigmoid(ALPHA * gate) * (up + 1)
            else:
                gate, up = both.chunk(2, 1)
                hidden = nn.functional.silu(gate) * up
            rows = project(hidden, "down_proj", expert) * weights[tokens, choices, None]
            result.index_add_(0, tokens, rows)
        return result

    def on_gemmgen(self, batch: Batch, may_quantize: bool = True) -> Tensor:
        (up, up_bias), (down, down_bias) = map(self.projection, ("gate_up_proj", "down_proj"))
        options = _CLAMPED if self.model.is_gpt_oss else _SWIGLU
        if may_quantize and self.model.quantized == "block-fp8":
            options = options | {"quantize": "float8_e4m3fn"}
        return gemmgen.torch.experts(
            *batch[:3], up, down, up_bias=up_bias, down_bias=down_bias, **options
        )

    def batch_invariant(self, batch: Batch) -> Tensor:
        with gemmgen.configure(batch_invariant=True):
            return self.on_gemmgen(batch)

    def contenders(self, has_backward: bool) -> dict[str, Contender]:
        """gemmgen, and what is installed. triton_kernels has no backward pass."""
        found: dict[str, Contender] = {"gemmgen": self.on_gemmgen}
        if self.model.quantized == "block-fp8":
            found["gemmgen, without quantize"] = partial(self.on_gemmgen, may_quantize=False)
        if not self.quantized and find_spec("transformers"):
            with or_left_out("transformers"):
                gemmgen.transformers.register()
                found |= {f"transformers, {x}": self._module(x) for x in ("gemmgen", "grouped_mm")}
        is_for_triton = self.model.quantized in (None, "mxfp4") and not has_backward
        if self.device == "cuda" and is_for_triton and find_spec("triton_kernels"):
            with or_left_out("triton_kernels"):
                found |= import_module("benchmarks.triton_layer").contenders(self)
        return found

    def _module(self, implementation: str) -> Contender:
        from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
        from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

        model, is_gpt_oss = self.model, self.model.is_gpt_oss
        config = (gpt_oss.GptOssConfig if is_gpt_oss else qwen3.Qwen3MoeConfig)(
            num_local_experts=model.experts,
            hidden_size=model.hidden,
            intermediate_size=model.width,
            moe_intermediate_size=model.width,
            experts_implementation=implementation,
        )
        with torch.device("meta"):
            module = (gpt_oss.GptOssExperts if is_gpt_oss else qwen3.Qwen3MoeExperts)(config)
        module.load_state_dict(self.parameters, assign=True)
        return lambda batch: module(*batch[:3])


def _clamped_swiglu(gate: Any, up: Any) -> Any:
    gate, up = np.minimum(gate, LIMIT), np.clip(up, -LIMIT, LIMIT)
    return gate / (1 + np.exp(-ALPHA * gate)) * (up + 1)


_SWIGLU: dict[str, Any] = {"activation": "swiglu"}
_CLAMPED: dict[str, Any] = {"gate": "interleaved", "epilogue": _clamped_swiglu}
