"""Models with FP8Experts give what they do once transformers has dequantized them."""

from types import MethodType

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from transformers.integrations import finegrained_fp8

from tests.test_transformers import (
    MODELS,
    SIZES,
    experts_in,
    fused_calls,  # noqa: F401
    normalizing_gate,
    on_gemmgen,
    tokens_on,
)

HIDDEN = 128
GPU = pytest.mark.gpu


def models(device, family, width=128, expert_dtype="fp8", **scheme):
    """One whose experts are quantized, with random codes, and the same with theirs dequantized."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": width, "moe_intermediate_size": width}
    config = transformers.AutoConfig.for_model(family, **SIZES | MODELS[family] | sizes)
    config.initializer_range = 0.05
    theirs = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    ours = on_gemmgen(theirs)
    # transformers 5.17 reads this from the model's configuration, and 5.27 from the scheme's.
    ours.config.expert_dtype = expert_dtype
    scheme = transformers.FineGrainedFP8Config(expert_dtype=expert_dtype, **scheme)
    # Its other quantized layers would need kernels from the Hub.
    others = [name for name, x in ours.named_modules() if isinstance(x, torch.nn.Linear)]
    finegrained_fp8.replace_with_fp8_linear(ours, [f"{x}$" for x in others], scheme)
    module = experts_in(ours).to_empty(device="cpu")
    assert isinstance(module, finegrained_fp8.FP8Experts)
    for name in ("gate_up_proj", "down_proj"):
        codes, scales = getattr(module, name).data, getattr(module, f"{name}_scale_inv").data
        is_packed = codes.dtype == torch.int8
        codes.copy_(torch.randint_like(codes, -128, 128) if is_packed else torch.randn(codes.shape))
        scales.copy_(torch.rand(scales.shape) / 8 + 0.02)
        expanded = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        getattr(experts_in(theirs), name).data.copy_(expanded)
    return ours.to(device), theirs.to(device)


def step(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    trained = ("embed_tokens.weight", "gate.weight")
    found = {name: x.grad for name, x in model.named_parameters() if name.endswith(trained)}
    assert len(found) == 2
    return {"logits": output.logits, **found}


def check(ours, theirs, tokens, tolerance=1e-4):
    found = step(ours, tokens)
    for name, expected in step(theirs, tokens).items():
        assert (found[name] - expected).norm() < tolerance * expected.norm(), name
    assert all(x.grad is None for name, x in experts_in(ours).named_parameters() if "proj" in name)


def test_a_dynamic_scheme_quantizes_the_tokens(device, fused_calls):  # noqa: F811
    ours, theirs = models(device, "qwen3_moe")
    check(ours, theirs, tokens_on("cpu").to(device), 0.1)
    assert [x["quantize"] for x in fused_calls] == ["float8_e4m3fn"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_deepseek_v4s_fp4_and_its_clamped_gate(device, is_compiled, fused_calls):  # noqa: F811
    ours, theirs = models(device, "deepseek_v4", expert_dtype="fp4", scale_fmt="ue8m0")
    if is_compiled:
        experts_in(ours).compile(fullgraph=True, backend="aot_eager")
    check(ours, theirs, tokens_on(device))
    assert [x["epilogue"] is not None for x in fused_calls] == [True]


@pytest.mark.parametrize(
    "scheme",
    [
        pytest.param({}, marks=GPU),
        {"width": 48, "scale_fmt": "ue8m0"},
        pytest.param({"weight_block_size": None}, marks=GPU),
    ],
    ids=["blocks", "narrower-than-a-block", "one-scale-for-each"],
)
def test_a_static_scheme_leaves_the_tokens_as_they_are(device, scheme):
    ours, theirs = models(device, "qwen3_moe", activation_scheme="static", **scheme)
    tokens = tokens_on(device)
    with torch.no_grad():
        torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_gate_that_must_be_called(device, fused_calls):  # noqa: F811
    both = models(device, "deepseek_v4", expert_dtype="fp4", scale_fmt="ue8m0")
    for module in map(experts_in, both):
        module.gain, module._apply_gate = 2.0, MethodType(normalizing_gate, module)
    both[1].set_experts_implementation("batched_mm")
    check(*both, tokens_on(device))
    assert not fused_calls
