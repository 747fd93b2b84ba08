"""A gate is fused only as the function that it is. Nothing here compiles a kernel."""

import math
from types import MethodType, SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2CLS, ACT2FN

from gemmgen.torch.elementwise import parts_of
from gemmgen.tracing.activations import ACTIVATIONS
from gemmgen.tracing.tracer import trace
from gemmgen.transformers.gates import fused_gate, own_gate

WIDTH, LIMIT = 6, 1.5
CALLED = None
IN_HALVES = "epilogue", "halves"
CONFIG = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], WIDTH),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], 8),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-6),
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_hidden_act": "relu2",
    "moe_latent_size": None,
    "swiglu_alpha": 1.702,
    "swiglu_limit": LIMIT,
    "swiglu_limits": [LIMIT, 0],
    "limit_after_act": True,
    "mlp_gate_softcap": 2.0,
    "mlp_up_softcap": 3.0,
}


def experts_of(family, *arguments, **changes):
    """The installed class, whatever it is called."""
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    kinds = [x for x in vars(source).values() if isinstance(x, type) and hasattr(x, "_apply_gate")]
    module = kinds[0](SimpleNamespace(**CONFIG | changes), *arguments) if kinds else None
    if not hasattr(module, "has_gate"):
        pytest.skip("in this release, the family has no choice of implementation")
    return module


def with_gate(function):
    module = experts_of("qwen3_moe")
    module._apply_gate = MethodType(function, module)
    return module


def of_halves(function):
    return with_gate(lambda self, x: function(*x.chunk(2, -1)))


def evaluated(formula, parts):
    special = {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)}
    values = []
    for step in formula.steps:
        if step.function in ("argument", "constant"):
            values.append(parts[step.number] if step.function == "argument" else step.number)
        else:
            function = special.get(step.function) or getattr(np, step.function)
            values.append(function(*(values[x] for x in step.inputs)))
    return values[formula.results[0]]


def proof_of(module, dtype=torch.float32):
    up = module.gate_up_proj if module.has_gate else module.up_proj
    return fused_gate(
        module, torch.empty(1, 8, dtype=dtype), up.mT if module.is_transposed else up, None
    )


def checked(module, dtype=torch.float32):
    """How its gate is fused, after comparing that with the gate's own results."""
    fused = proof_of(module, dtype)
    if fused is None:
        return CALLED
    x = 3 * torch.randn(200, WIDTH * (1 + module.has_gate), dtype=torch.float64)
    x[:5] = torch.tensor([0, LIMIT, -LIMIT, 30, math.nan])[:, None]
    parts = [part.numpy() for part in parts_of(x, fused.gate)]
    traced = fused.epilogue or trace(ACTIVATIONS[fused.activation], len(parts))
    expected = own_gate(module)(x).detach().numpy()
    np.testing.assert_allclose(evaluated(traced.formula, parts), expected, rtol=1e-6, atol=1e-6)
    return fused.activation or "epilogue", fused.gate


FAMILIES = {
    **dict.fromkeys(["qwen3_moe", "mixtral", "deepseek_v3", "beam"], ("swiglu", "halves")),
    "gpt_oss": ("epilogue", "interleaved"),
    **dict.fromkeys(["minimax_m3_vl", "openai_privacy_filter", "deepseek_v4"], IN_HALVES),
    **dict.fromkeys(["glm5_next", "hy_v4", "hy_v4_vl", "inkling2", "inkling2_loop"], IN_HALVES),
    **dict.fromkeys(["gemma4", "diffusion_gemma"], IN_HALVES),
    **dict.fromkeys(["nemotron_h", "ergo"], ("epilogue", None)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_gate_is_fused(family, dtype):
    assert checked(experts_of(family), dtype) == FAMILIES[family]


@pytest.mark.parametrize("limit", [LIMIT, math.inf])
@pytest.mark.parametrize("family", ["step3p7", "bailing_hybrid"])
def test_a_limit_for_each_layer(family, limit):
    module = experts_of(family, 0)
    module.limit = limit
    assert checked(module) == IN_HALVES


def test_a_layer_without_a_limit():
    assert checked(experts_of("bailing_hybrid", 1)) == ("swiglu", "halves")


@pytest.mark.parametrize("name", ACT2CLS)
def test_each_activation(name):
    called = {"hardswish", "mish", "prelu", "sqrtsoftplus", "xielu"}
    plain = {"gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}.get(name, name)
    gated = {"silu": "swiglu", "gelu": "geglu"}.get(plain, "epilogue"), "halves"
    ungated = plain if plain in ACTIVATIONS else "epilogue", None
    modules = (
        experts_of("qwen3_moe", hidden_act=name),
        experts_of("nemotron_h", mlp_hidden_act=name),
    )
    found = [checked(x) for x in modules]
    assert found == ([CALLED] * 2 if name in called else [gated, ungated])


silu = functional.silu


def by_shape(self, x):
    return silu(x[:, : x.shape[-1] // 2]) * x[:, x.size(1) // 2 :]


SPLITS = {
    "by shape": (by_shape, ("swiglu", "halves")),
    "split": (lambda self, x: torch.mul(*x.split(WIDTH, dim=-1)), IN_HALVES),
    "torch.split": (lambda self, x: torch.sub(*torch.split(x, [WIDTH] * 2, 1)), IN_HALVES),
    "torch.chunk": (lambda self, x: torch.add(*torch.chunk(x.float(), 2, dim=1)), IN_HALVES),
    "alternating": (lambda self, x: x[..., 1::2] * silu(x[..., 0::2]), ("swiglu", "interleaved")),
    "up first": (lambda self, x: silu(x[..., 1::2]) * x[..., ::2], ("epilogue", "interleaved")),
    "reflected": (lambda self, x: (1 - x[:, :WIDTH]) * (2 / (3 + x[:, WIDTH:] ** 2)), IN_HALVES),
    "one half": (lambda self, x: silu(x[..., WIDTH:]), IN_HALVES),
    "two ways": (lambda self, x: silu(x[..., :WIDTH]) * x[..., ::2], CALLED),
    "off centre": (lambda self, x: silu(x[..., 1 : WIDTH + 1]) * x[..., WIDTH:], CALLED),
    "rows": (lambda self, x: torch.mul(*x.chunk(2)), CALLED),
    "some rows": (lambda self, x: x[:1, :WIDTH] * x[:, WIDTH:], CALLED),
    "quarters": (lambda self, x: torch.mul(*x[:, :WIDTH].chunk(2, -1)), CALLED),
    "no split": (lambda self, x: silu(x), CALLED),
}


@pytest.mark.parametrize("name", SPLITS)
def test_the_columns_are_those_that_the_gate_takes(name):
    function, expected = SPLITS[name]
    assert checked(with_gate(function)) == expected


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scales):
        return x * 1 if scales else x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def without_gradient(gate, up):
    with torch.no_grad():
        activated = silu(gate)
    return activated * up


def in_place(gate, up):
    silu(gate, True)
    return gate * up


def forgiving(gate, up):
    try:
        return gate.softmax(-1) * up
    except Exception:
        return gate * up


SCALE = torch.ones(())
UNPROVABLE = {
    "a tensor": lambda gate, up: SCALE * gate * up,
    "a tensor as a limit": lambda gate, up: gate.clamp(max=SCALE) * up,
    "a reduction": lambda gate, up: gate / gate.norm(dim=-1, keepdim=True) * up,
    "the rows": lambda gate, up: gate * up / gate.shape[0],
    "the length": lambda gate, up: gate * up / len(gate),
    "the shape": lambda gate, up: gate if gate.shape == (1, WIDTH) else up,
    "the data": lambda gate, up: gate if gate.max() > 100 else up,
    "the device": lambda gate, up: gate if gate.is_cuda else up,
    "dropout": lambda gate, up: functional.dropout(gate) * up,
    "a narrow type": lambda gate, up: gate.to(torch.bfloat16).float() * up,
    "detach": lambda gate, up: gate.detach() * up,
    "no_grad": without_gradient,
    "its own gradient": lambda gate, up: Reversed.apply(gate, True) * up,
    "only its own gradient": lambda gate, up: Reversed.apply(gate, False) * up,
    "in place": in_place,
    "a keyword": lambda gate, up: torch.add(gate, up, alpha=2),
    "a root": lambda gate, up: gate**0.5 * up,
    "a negative zero": lambda gate, up: gate * -0.0 * up,
    "an except": forgiving,
}


@pytest.mark.parametrize("name", UNPROVABLE)
def test_what_cannot_be_proved_is_called(name):
    assert proof_of(of_halves(UNPROVABLE[name])) is CALLED


def test_a_gate_that_keeps_a_value_is_called():
    kept = []
    assert proof_of(of_halves(lambda gate, up: kept.append(gate) or gate * up)) is CALLED


def test_a_gate_that_failed_is_not_tried_again_until_it_is_replaced():
    tries = []
    module = of_halves(lambda gate, up: tries.append(1) or gate.softmax(-1))
    assert [proof_of(module), proof_of(module), tries] == [CALLED, CALLED, [1]]
    del module._apply_gate
    assert checked(module) == ("swiglu", "halves")


def test_the_type_is_that_of_the_product():
    assert proof_of(experts_of("beam"), torch.float64) is CALLED
    module = of_halves(lambda gate, up: (silu(gate) if up.dtype == torch.bfloat16 else gate) * up)
    assert proof_of(module).activation is None
    with torch.autocast("cpu"):
        assert proof_of(module).activation == "swiglu"


def test_a_hook_sees_no_stand_in():
    module, seen = experts_of("inkling2"), []
    for register in (
        module.act_fn.register_forward_pre_hook,
        module.act_fn.up_softcap.register_forward_hook,
        module.act_fn.up_softcap.register_full_backward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *arguments: seen.append(arguments)):
            assert proof_of(module) is CALLED
        assert checked(module) == IN_HALVES
    assert not seen


def test_every_change_is_seen(monkeypatch):
    module = experts_of("deepseek_v4")
    proofs = [proof_of(module)]
    for owner, name, value in [
        (module, "limit", 0.5),
        (type(module.act_fn), "forward", lambda self, x: x.tanh()),
        (module, "act_fn", ACT2FN["gelu"]),
        (type(module), "_apply_gate", lambda self, x: x[:, ::2] * self.config.swiglu_limit),
        (module.config, "swiglu_limit", 4),
    ]:
        monkeypatch.setattr(owner, name, value)
        assert checked(module)
        assert proof_of(module) not in proofs
        proofs.append(proof_of(module))


def traced(fused):
    """Compiled code has a function in place of the trace."""
    if fused is None or fused.activation:
        return fused
    return fused._replace(epilogue=trace(fused.epilogue, 2 if fused.gate else 1))


def compiled_proof(backend="eager", **options):
    """A function that gives the proof which its compiled code holds."""
    torch.compiler.reset()
    compiled = torch.compile(
        lambda module, x: (proof_of(module), x + 1),
        fullgraph=True,
        backend=backend,
        **options,
    )
    return lambda module: traced(compiled(module, torch.zeros(3))[0])


@pytest.mark.parametrize("family", ["beam", "gpt_oss", "gemma4", "inkling2", "nemotron_h"])
def test_a_compiled_call_has_the_same_proof(family):
    module = experts_of(family)
    assert compiled_proof()(module) == proof_of(module) is not CALLED


@pytest.mark.parametrize("name", SPLITS)
def test_a_compiled_call_takes_the_same_columns(name):
    module = with_gate(SPLITS[name][0])
    assert compiled_proof()(module) == proof_of(module)


@pytest.mark.parametrize("name", UNPROVABLE)
def test_a_compiled_call_proves_no_more(name):
    assert compiled_proof()(of_halves(UNPROVABLE[name])) is CALLED


def test_one_graph_holds_layers_whose_gates_differ():
    modules = [experts_of("deepseek_v4", swiglu_limit=x) for x in (1.0, 2.0)]
    torch.compiler.reset()
    both = torch.compile(
        lambda x: ([*map(proof_of, modules)], x + 1), fullgraph=True, backend="eager"
    )
    assert [*map(traced, both(torch.zeros(3))[0])] == [*map(proof_of, modules)]


def test_layers_share_compiled_code_until_their_gates_differ():
    graphs = []
    proof = compiled_proof(lambda graph, inputs: graphs.append(graph) or graph, dynamic=True)
    module = experts_of("deepseek_v4")
    assert proof(experts_of("deepseek_v4")) == proof_of(module)
    count = len(graphs)
    assert proof(module) == proof_of(module)
    assert len(graphs) == count
    for name, value in [("limit", 1.0), ("limit", 2.0), ("limit", 3.0), ("act_fn", nn.Tanh())]:
        setattr(module, name, value)
        assert proof(module) == proof_of(module)
