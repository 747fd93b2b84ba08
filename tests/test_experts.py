"""`gemmgen.torch.experts`, against the same layer in float64."""

import numpy as np
import pytest

import gemmgen
from gemmgen.model.configuration import current

torch = pytest.importorskip("torch")
from torch.nn.functional import silu  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmgen.torch import experts  # noqa: E402
from gemmgen.torch.moe import passes as expert_passes  # noqa: E402
from gemmgen.torch.moe.routing import combined, route, spread  # noqa: E402

GROUPS, SIZE, WIDTH, TOP = 24, 40, 16, 3


def clamped(gate, up):
    gate = np.minimum(gate, 1.0)
    return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -1.0, 1.0) + 1)


def clamped_in_pytorch(x):
    gate, up = x[..., ::2].clamp(max=1), x[..., 1::2].clamp(-1, 1)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


KINDS = {
    "swiglu": ({"activation": "swiglu"}, lambda x: silu(x[..., :WIDTH]) * x[..., WIDTH:]),
    "clamped": ({"gate": "interleaved", "epilogue": clamped}, clamped_in_pytorch),
    "squared": ({"activation": "relu", "epilogue": np.square}, lambda x: x.relu() ** 2),
}


def layer(device, tokens, kind="swiglu", dtype=torch.float32):
    """Some choices are dropped, with a weight of NaN, and the last experts get none."""
    rows = WIDTH * (1 if kind == "squared" else 2)
    shapes = {"x": (tokens, SIZE), "weights": (tokens, TOP), "up": (GROUPS, rows, SIZE)}
    shapes |= {"down": (GROUPS, SIZE, WIDTH)}
    if kind == "clamped":
        shapes |= {"up_bias": (GROUPS, rows), "down_bias": (GROUPS, SIZE)}
    made = {x: torch.randn(y, device=device).to(dtype) / 2 for x, y in shapes.items()}
    ids = torch.randint(GROUPS - 4, (tokens, TOP), device=device)
    ids.view(-1)[1::7], ids.view(-1)[5::11] = -1, GROUPS
    made["weights"][(ids < 0) | (ids == GROUPS)] = torch.nan
    if kind == "clamped":
        made |= {name: made[name].mT.contiguous().mT for name in ("up", "down")}
    made = {name: x.requires_grad_() for name, x in made.items()} | {"ids": ids}
    if kind == "squared":
        made["up_scale"] = torch.rand(GROUPS, device=device)
        made["down_scale"] = torch.rand(GROUPS, 1, SIZE, device=device)
    return made


def reference(given, function):
    t = {name: x if name == "ids" else x.double() for name, x in given.items()}
    is_kept, ids = (t["ids"] >= 0) & (t["ids"] < GROUPS), t["ids"].clamp(0, GROUPS - 1)

    def product(rows, name):
        found = (t[name][ids] @ rows[..., None])[..., 0]
        found = found * t[f"{name}_scale"].view(GROUPS, -1)[ids] if "up_scale" in t else found
        return found + t[f"{name}_bias"][ids] if "up_bias" in t else found

    rows = product(function(product(t["x"][:, None], "up")), "down")
    return (rows * t["weights"].where(is_kept, 0)[..., None]).sum(1)


def with_gradients(result, given):
    inputs = {name: x for name, x in given.items() if x.requires_grad}
    seed = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape).bfloat16()
    found = torch.autograd.grad(result, [*inputs.values()], seed.to(result.dtype))
    return {"result": result.detach(), **dict(zip(inputs, found, strict=True))}


def assert_near(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, x in found.items():
        scale = float(expected[name].abs().max()) if x.numel() else 0
        torch.testing.assert_close(
            x.double(), expected[name].double(), rtol=0, atol=tolerance * scale, msg=name
        )


@pytest.mark.parametrize("tokens", [0, 1, 2, 150])
@pytest.mark.parametrize("kind", KINDS)
def test_the_result_and_every_gradient(device, kind, tokens):
    given, (options, function) = layer(device, tokens, kind), KINDS[kind]
    expected = with_gradients(reference(given, function), given)
    found = with_gradients(experts(**given, **options), given)
    assert_near(found, expected)
    assert all(found[name].stride() == given[name].stride() for name in ("up", "down"))
    with torch.no_grad():
        assert_near({"result": experts(**given, **options)}, {"result": expected["result"]})


def test_it_keeps_only_the_activations_input_and_the_indices(device):
    given, kept = layer(device, 100), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        experts(**given, activation="swiglu")
    own = [x for x in kept if not any(x is y for y in given.values())]
    assert sum(x.nbytes for x in own) == 100 * TOP * (2 * WIDTH + 3) * 4 + GROUPS * 4


@pytest.mark.parametrize("trained", [["x"], ["weights", "down"]])
def test_frozen_tensors_cost_no_products(device, trained):
    given = layer(device, 30)
    given = {name: x if name in trained else x.detach() for name, x in given.items()}
    with FlopCounterMode(display=False) as counter:
        found = with_gradients(experts(**given, activation="swiglu"), given)
    assert_near(found, with_gradients(reference(given, KINDS["swiglu"][1]), given))
    widths = 3 + (3 if trained == ["x"] else 2)
    assert counter.get_total_flops() == 2 * 30 * TOP * SIZE * WIDTH * widths


def test_under_autocast_the_products_are_narrow_and_the_result_is_not(device):
    given = layer(device, 60)
    with torch.autocast(device, torch.bfloat16):
        result = experts(**given, activation="swiglu")
    assert result.dtype == torch.float32
    assert torch.equal(result, result.bfloat16().float())
    expected = with_gradients(reference(given, KINDS["swiglu"][1]), given)
    assert_near(with_gradients(result, given), expected, 0.02)


def test_autocast_compiles(device):
    def run(given):
        with torch.autocast(device, torch.bfloat16):
            return experts(**given, activation="swiglu")

    given, compiled = layer(device, 60), torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_near(with_gradients(compiled(given), given), with_gradients(run(given), given), 0)


def test_compiled_and_checkpointed_layers_give_the_same_bits(device):
    def run(given):
        return experts(**given, gate="interleaved", epilogue=clamped)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (41, 70):
        given = layer(device, tokens, "clamped")
        expected = with_gradients(run(given), given)
        assert_near(with_gradients(compiled(given), given), expected, 0)
        assert_near(with_gradients(checkpoint(run, given, use_reentrant=False), given), expected, 0)


def test_its_operators_follow_pytorchs_rules(device):
    given = layer(device, 20)
    tensors = [given[x].nan_to_num().detach() for x in ("x", "ids", "weights", "up", "down")]
    tensors = [x.requires_grad_(x.is_floating_point()) for x in tensors]
    for keeps in (True, False):
        arguments = *tensors, *[None] * 8, "None,None,False,'swiglu',None,None,'0 0 0'", keeps
        assert {*torch.library.opcheck(torch.ops.gemmgen.experts, arguments).values()} == {
            "SUCCESS"
        }


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_pass_has_its_forwards_settings(device, monkeypatch, is_compiled):
    given, seen, backward = layer(device, 20), [], expert_passes.backward
    monkeypatch.setattr(
        expert_passes, "backward", lambda *x: seen.append(current()) or backward(*x)
    )

    def run():
        return experts(**given, activation="swiglu")

    run = torch.compile(run, backend="aot_eager", fullgraph=True) if is_compiled else run
    for max_sms in (50, 60):
        with gemmgen.configure(max_sms=max_sms):
            result = run()
        with_gradients(result, given)
    assert [x.max_sms for x in seen] == [50, 60]


def test_with_batch_invariant_a_token_has_the_same_bits_alone_and_among_4096(device):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    given = layer(device, 4096, dtype=dtype)
    with gemmgen.configure(batch_invariant=True):
        trained = experts(**given, activation="swiglu")
        with torch.no_grad():
            among = experts(**given, activation="swiglu")
            for token in (0, 77, 4095):
                own = {name: given[name][token : token + 1] for name in ("x", "ids", "weights")}
                assert torch.equal(experts(**given | own, activation="swiglu")[0], among[token])
    assert torch.equal(trained, among)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 700])
def test_a_graph_sees_new_tokens_and_choices(tokens):
    given, later = (layer("cuda", tokens, dtype=torch.bfloat16) for _ in range(2))

    def step():
        with torch.no_grad():
            inferred = experts(**given, activation="swiglu")
        return with_gradients(experts(**given, activation="swiglu"), given) | {"alone": inferred}

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        found = step()
    with torch.no_grad():
        for name, x in given.items():
            x.copy_(later[name])
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(found, again, 0)
    del found["alone"]
    assert_near(found, with_gradients(reference(given, KINDS["swiglu"][1]), given), 0.02)


def test_spreading_and_combining_are_each_others_gradients(device):
    ids = torch.tensor([[1, 0], [2, -1], [0, 0]], device=device)
    x, routes = torch.randn(3, 5, device=device, requires_grad=True), route(ids, 2)
    rows = spread(x, routes)
    assert torch.equal(rows, torch.cat([x[[0, 2, 2, 0]], 0 * x[:2]]))
    (gradient,) = torch.autograd.grad(combined(rows, routes).sum(), x)
    assert gradient[:, 0].tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"x": t["x"][None]}, r"x has shape \(1, 9, 40\); it must be 2-D"),
        (lambda t: {"weights": t["weights"][:, :2]}, r"weights has shape .* must be \(9, 3\)"),
        (lambda t: {"activation": "relu"}, r"up has shape .* no gate, it must be \(24, 16, 40\)"),
        (lambda t: {"down_bias": t["x"][0]}, r"down_bias has shape \(40,\)"),
        (lambda t: {"up": t["up"].half()}, "up has type torch.float16, but x has"),
        (lambda t: {"ids": t["weights"]}, "ids has type torch.float32; it must be int32 or int64"),
        (lambda t: {"down": None}, "down is a NoneType; it must be a tensor"),
        (lambda t: {"up_scale": t["up"][:, 0, 0]}, "up_scale requires a gradient"),
        (lambda t: {"ids": t["ids"].clamp(min=GROUPS + 1)}, r"ids\[0, 0\] is 25; it must be"),
        (lambda t: {"epilogue": lambda x: x.sum(-1)}, "returns a tuple or a reduction"),
        (lambda t: {"gate": "left"}, "gate is 'left'"),
    ],
)
def test_what_is_refused(change, message):
    given = layer("cpu", 9)
    with pytest.raises(gemmgen.Error, match=message):
        experts(**given | {"activation": "swiglu"} | change(given))


def test_torch_func_gives_gradients_for_each_sample():
    given, (options, function) = layer("cpu", 6), KINDS["swiglu"]
    shared = {name: given[name].detach() for name in ("up", "down")}
    samples = {name: given[name].detach().unflatten(0, (3, 2)) for name in ("x", "ids", "weights")}

    def gradients(run, samples):
        of_one = torch.func.grad(lambda shared, sample: run(shared | sample).square().sum())
        return torch.func.vmap(of_one, (None, 0))(shared, samples)

    expected = gradients(lambda x: reference(x, function), samples)
    assert_near(gradients(lambda x: experts(**x, **options), samples), expected)
    none = gradients(
        lambda x: experts(**x, **options), {name: x[:0] for name, x in samples.items()}
    )
    assert none["up"].shape == (0, *shared["up"].shape)


def test_a_residual_can_be_added_in_place():
    given, (options, function) = layer("cpu", 9), KINDS["swiglu"]
    expected = with_gradients(reference(given, function) + given["x"], given)
    assert_near(with_gradients(experts(**given, **options).add_(given["x"]), given), expected)


def test_no_derivative_is_lost_silently():
    given = layer("cpu", 9)
    result = experts(**given, activation="swiglu")
    (first,) = torch.autograd.grad(result.sum(), given["x"], create_graph=True)
    with pytest.raises(gemmgen.Error, match="no second derivative"):
        first.sum().backward()
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        dual = torch.autograd.forward_ad.make_dual(given["x"].detach(), given["x"].detach())
        with pytest.raises(gemmgen.Error, match="forward-mode"):
            experts(**given | {"x": dual}, activation="swiglu")

    def total(x):
        return experts(**given | {"x": x}, activation="swiglu").sum()

    with pytest.raises(gemmgen.Error, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(total)(x).sum())(given["x"])
    with pytest.raises(gemmgen.Error, match="forward-mode"):
        torch.func.hessian(total)(given["x"])
