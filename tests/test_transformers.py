"""Small random models give what transformers' own loop over experts gives."""

import copy
import doctest
from functools import partial
from types import MethodType

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers

import gemmgen
import gemmgen.torch
import gemmgen.transformers
from tests.support.programs import run_script
from tests.test_transformers_gates import experts_of

gemmgen.transformers.register()

# All have one size, so that they share kernels.
EXPERTS, TOP, HIDDEN, WIDTH, LIMIT = 16, 2, 32, 16, 0.5
SIZES = {
    "vocab_size": 50,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": TOP,
    "initializer_range": 0.2,
    "use_cache": False,
}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS, "swiglu_limit": LIMIT},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": {
        "n_routed_experts": EXPERTS,
        "first_k_dense_replace": 0,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"], 16),
    },
    "deepseek_v4": {
        "n_routed_experts": EXPERTS,
        "swiglu_limit": LIMIT,
        "mlp_layer_types": ["moe"],
        "num_key_value_heads": 1,
        "o_groups": 2,
        **dict.fromkeys(["q_lora_rank", "o_lora_rank"], 16),
    },
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": EXPERTS,
        "top_k_experts": TOP,
        "hidden_size_per_layer_input": 0,
    },
    "nemotron_h": {
        "n_routed_experts": EXPERTS,
        "layers_block_type": ["moe"],
        "moe_shared_expert_intermediate_size": WIDTH,
    },
}
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def model_of(family, device="cpu"):
    """With the eager experts."""
    config = transformers.AutoConfig.for_model(family, **SIZES | MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, x in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(x, std=0.2)
    if hasattr(experts_in(model), "limit"):
        experts_in(model).limit = LIMIT
    return model.to(device)


def on_gemmgen(model):
    ours = copy.deepcopy(model)
    ours.set_experts_implementation("gemmgen")
    return ours


def experts_in(model):
    (found,) = (x for x in model.modules() if hasattr(x, "has_gate"))
    return found


def gradients_of(module):
    return {name: x.grad for name, x in module.named_parameters() if x.requires_grad}


def step(model, tokens):
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    return {"logits": output.logits, **gradients_of(model)}


def tokens_on(device, count=5):
    """So few that some experts get none."""
    return torch.randint(3, SIZES["vocab_size"], (1, count), device=device)


@pytest.fixture
def fused_calls(monkeypatch):
    calls, experts = [], gemmgen.torch.experts

    def counted(*arguments, **options):
        calls.append(options)
        return experts(*arguments, **options)

    monkeypatch.setattr(gemmgen.torch, "experts", counted)
    return calls


@pytest.mark.parametrize("family", MODELS)
def test_logits_and_gradients(device, family, fused_calls):
    theirs, tokens = model_of(family, device), tokens_on(device)
    ours = on_gemmgen(theirs)
    found = step(ours, tokens)
    assert_close(found, step(theirs, tokens))
    assert len(fused_calls) == 1
    idle = ~experts_in(ours).down_proj.grad.flatten(1).any(1)
    assert 0 < idle.sum() < EXPERTS - TOP
    if "swiglu_limit" in MODELS[family]:
        experts_in(theirs).limit = 100.0
        assert (theirs(tokens).logits - found["logits"]).abs().max() > 0.01


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_model_compiles_as_one_graph(device, family):
    theirs, tokens = model_of(family, device), tokens_on(device)
    ours = on_gemmgen(theirs)
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_close(step(ours, tokens), step(theirs, tokens))


def test_checkpointing(device):
    theirs, tokens = model_of("gpt_oss", device), tokens_on(device)
    ours = on_gemmgen(theirs)
    ours.gradient_checkpointing_enable()
    assert_close(step(ours, tokens), step(theirs, tokens))


def test_lora_on_the_experts(device, fused_calls):
    peft = pytest.importorskip("peft")
    adapted = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=adapted, init_lora_weights=False
    )
    theirs, tokens = peft.get_peft_model(model_of("qwen3_moe", device), config), tokens_on(device)
    found = step(on_gemmgen(theirs), tokens)
    assert_close(found, step(theirs, tokens))
    assert len(fused_calls) == 1
    assert [bool(x.any()) for name, x in found.items() if "experts" in name] == [True] * 4


def layer_of(family, device):
    """A module of experts alone. Its eager forward may not call its gate, but batched_mm does."""
    counts = dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS
    )
    module = experts_of(family, **SIZES, **counts, moe_hidden_size=HIDDEN, swiglu_limit=LIMIT)
    for x in module.parameters():
        torch.nn.init.normal_(x, std=0.2)
    module._is_expert_parallel = True
    return module.to(device)


def routed(device):
    """Some choices are another rank's, as are all of the first token's."""
    weights, ids = torch.rand(5, EXPERTS, device=device).topk(TOP)
    ids[0], ids[3, 1] = EXPERTS, EXPERTS
    return torch.randn(5, HIDDEN, device=device), ids, weights.masked_fill(ids == EXPERTS, 0)


def layer_step(module, implementation, x, ids, weights, call=None):
    module.config._experts_implementation = implementation
    module.zero_grad()
    x, weights, before = x.clone().requires_grad_(), weights.clone().requires_grad_(), ids.clone()
    result = (module if call is None else call)(x, ids, weights)
    result.backward(torch.arange(result.numel()).view_as(result).to(result).cos())
    assert ids.equal(before)
    return {"result": result, "x": x.grad, "weights": weights.grad, **gradients_of(module)}


def expected_of(module, x, ids, weights):
    expected = layer_step(module, "batched_mm", x, ids, weights)
    # transformers 5.17 gives the weights of other ranks' choices a gradient.
    expected["weights"][ids == EXPERTS] = 0
    return expected


def check_layer(module, device, call=None):
    inputs = routed(device)
    found = layer_step(module, "gemmgen", *inputs, call)
    assert_close(found, expected_of(module, *inputs))
    assert not found["result"][0].any()


@pytest.mark.parametrize("family", ["aria", "ergo", "muse_spark", "openai_privacy_filter"])
def test_the_other_flags_with_choices_on_another_rank(device, family):
    check_layer(layer_of(family, device), device)


def test_biases_without_a_gate(device):
    module = layer_of("nemotron_h", device)
    module.has_bias = True
    for name, size in (("up_proj_bias", WIDTH), ("down_proj_bias", HIDDEN)):
        setattr(module, name, torch.nn.Parameter(torch.randn(EXPERTS, size, device=device)))
    check_layer(module, device)


def normalizing_gate(self, both):
    """It makes NaN of a constant row."""
    gate, up = both.chunk(2, -1)
    return gate / gate.std(-1, keepdim=True) * self.gain * up


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "muse_spark"])
def test_a_gate_that_must_be_called(device, family, compiled, fused_calls):
    module = layer_of(family, device)
    module.gain = torch.nn.Parameter(torch.randn(WIDTH, device=device))
    module._apply_gate = MethodType(normalizing_gate, module)
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else None
    check_layer(module, device, call)
    assert not fused_calls


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_is_fused(device, strict):
    module, inputs = layer_of("gpt_oss", device), routed(device)
    module.config._experts_implementation = "gemmgen"
    exported = torch.export.export(module, inputs, strict=strict)
    assert "gemmgen.experts" in str(exported.graph)
    assert_close(exported.module()(*inputs), expected_of(module, *inputs)["result"])


def test_a_hook_on_the_activation_sees_its_values(device):
    module, seen = layer_of("qwen3_moe", device), []
    module.act_fn.register_forward_hook(lambda _, inputs, result: seen.append(result.shape))
    check_layer(module, device)
    assert seen == [(5 * TOP, WIDTH)] * 2


@pytest.mark.parametrize("family", ["qwen3_moe", "muse_spark"])
def test_autocast(device, family):
    module, (x, ids, weights) = layer_of(family, device), routed(device)
    inputs = x, ids, weights.bfloat16()
    lowered = torch.autocast(device, torch.bfloat16)(module)
    found = layer_step(module, "gemmgen", *inputs, lowered)
    for name, expected in expected_of(module, *inputs).items():
        assert found[name].dtype == expected.dtype
        assert 0 < (found[name] - expected).norm() < 0.03 * expected.norm(), name


def test_narrow_weights_without_scales_are_refused():
    cast = layer_of("qwen3_moe", "cpu").to(torch.float8_e4m3fn)
    cast.config._experts_implementation = "gemmgen"
    with pytest.raises(gemmgen.Error, match=r"Experts has quantized .* no gate_up_proj_scale_inv"):
        cast(*routed("cpu"))


def test_the_example_in_its_help_runs():
    (example,) = doctest.DocTestFinder().find(gemmgen.transformers.register)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def test_without_transformers_the_error_says_what_to_install():
    script = """
        import sys, gemmgen
        assert not {"torch", "transformers"} & set(sys.modules)
        sys.modules["transformers"] = None
        import gemmgen.transformers
        try:
            gemmgen.transformers.register()
        except gemmgen.Error as error:
            print(error)
    """
    assert "install gemmgen[transformers]" in run_script(script)
