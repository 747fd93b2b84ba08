"""Quantized operands in gemmgen.torch, beside PyTorch on the values that they stand for."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Quantized, take

torch = pytest.importorskip("torch")
from torch.nn.functional import silu  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmgen.torch import experts, gemm, gemm_ragged  # noqa: E402
from tests.support.quantized import ACTIVATIONS, FORMATS  # noqa: E402
from tests.support.quantized_tensors import straight_through, weights  # noqa: E402
from tests.test_experts import assert_near, clamped, clamped_in_pytorch, with_gradients  # noqa: E402

GROUPS, SIZE, WIDTH, TOP = 8, 160, 192, 2
FP8 = "float8_e4m3fn"
INT4 = {"element": "uint4", "zeros": 8}
SWIGLU = {"activation": "swiglu"}
CLAMPED = {"gate": "interleaved", "epilogue": clamped}


def normal(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def layer(device, form, tokens, *terms, dtype=torch.float32):
    """The arguments of `experts`, and the weights' values. Some choices are dropped."""
    (up, of_up), (down, of_down) = (
        weights(device, form, GROUPS, *x) for x in ((2 * WIDTH, SIZE), (SIZE, WIDTH))
    )
    ids = torch.randint(GROUPS - 1, (tokens, TOP), device=device)
    ids.view(-1)[3::7], ids.view(-1)[5::11] = -1, GROUPS
    x = (torch.randn(tokens, SIZE, device=device) / 64).to(dtype).requires_grad_()
    given = {"x": x, "ids": ids, "weights": normal(device, tokens, TOP), "up": up, "down": down}
    if "biases" in terms:
        given["up_bias"] = normal(device, GROUPS, 2 * WIDTH, dtype=dtype)
        given["down_bias"] = normal(device, GROUPS, SIZE, dtype=dtype)
    if "scales" in terms:
        given["up_scale"] = torch.rand(GROUPS, device=device)
        given["down_scale"] = torch.rand(GROUPS, 1, SIZE, device=device) / 1000
    return given, {"up": of_up, "down": of_down}


def reference(given, values, options):
    is_kept, ids = (given["ids"] >= 0) & (given["ids"] < GROUPS), given["ids"].clamp(0, GROUPS - 1)

    def product(rows, name):
        rows = straight_through(rows) if "quantize" in options else rows
        every = torch.einsum("gnk,tjk->tjgn", values[name], rows)
        found = every.take_along_dim(ids[..., None, None], 2)[:, :, 0]
        if "up_scale" in given:
            found = found * given[f"{name}_scale"].view(GROUPS, -1)[ids]
        return found + given[f"{name}_bias"].double()[ids] if "up_bias" in given else found

    both = product(given["x"].double()[:, None].expand(-1, TOP, -1), "up")
    gate, up = both.chunk(2, -1)
    rows = product(clamped_in_pytorch(both) if "gate" in options else silu(gate) * up, "down")
    return (rows * given["weights"].where(is_kept, 0)[..., None]).sum(1)


def tensors_of(given):
    return {name: x for name, x in given.items() if not isinstance(x, Quantized)}


def step(run, given):
    return with_gradients(run(given), tensors_of(given))


def assert_near_on_the_whole(found, expected, tolerance):
    """An element that is near a tie may round to fp8 the other way."""
    for name, x in expected.items():
        assert (found[name] - x).norm() <= tolerance * x.norm(), name


def check_layer(device, form, options, *terms, dtype=torch.float32, tolerance=1e-5, counts=(1, 40)):
    """One token is not sorted."""
    check = assert_near_on_the_whole if "quantize" in options else assert_near
    for tokens in counts:
        given, values = layer(device, form, tokens, *terms, dtype=dtype)
        expected = step(lambda x, values=values: reference(x, values, options), given)
        if tokens > 1:
            check(step(lambda x: experts(**x, **options), given), expected, tolerance)
        with torch.no_grad():
            inferred = experts(**given, **options)
        assert inferred.dtype == dtype
        check({"result": inferred}, {"result": expected["result"]}, tolerance)


def test_gpt_oss_in_mxfp4(device):
    check_layer(device, "mxfp4", CLAMPED, "biases")


def test_nvfp4_with_its_second_scales(device):
    check_layer(
        device, "nvfp4", SWIGLU, "scales", dtype=torch.float16, tolerance=0.004, counts=[40]
    )


def test_quantize_rounds_the_input_of_both_products(device):
    # Not rounding at all is off by 0.04.
    check_layer(device, "block-fp8", SWIGLU | {"quantize": FP8}, tolerance=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
def test_a_layer_in_each_format(form):
    torch.manual_seed(0)
    check_layer(
        "cuda",
        form,
        SWIGLU,
        "biases",
        "scales",
        dtype=torch.bfloat16,
        tolerance=0.03,
        counts=(0, 1, 40),
    )


def test_no_step_makes_anything_as_large_as_the_weights():
    given, _ = layer("cpu", "nvfp4", 40, "scales", dtype=torch.float16)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        step(lambda x: experts(**x, **SWIGLU), given)
    sizes = [x.self_cpu_memory_usage for x in profile.events()]
    assert 40 * TOP * WIDTH < max(sizes) < given["down"].values.nbytes * 2


@pytest.mark.parametrize(
    ("form", "options", "terms"),
    [("mxfp4", CLAMPED, ["biases"]), ("block-fp8", SWIGLU | {"quantize": FP8}, [])],
    ids=["mxfp4", "quantize"],
)
def test_compiled_and_checkpointed_layers_give_the_same_bits(device, form, options, terms):
    def run(given):
        return experts(**given, **options)

    whole = compiled(run, dynamic=True)
    for tokens in (40, 44):
        given, _ = layer(device, form, tokens, *terms)
        with FlopCounterMode(display=False) as counter:
            expected = step(run, given)
        assert counter.get_total_flops() == 2 * tokens * TOP * SIZE * WIDTH * 6
        assert_near(step(whole, given), expected, 0)
        assert_near(step(lambda x: checkpoint(run, x, use_reentrant=False), given), expected, 0)


def test_autocast_lowers_the_tokens_and_leaves_the_weights(device):
    given, _ = layer(device, "nvfp4", 40, "scales", dtype=torch.float16)
    with torch.autocast(device, torch.float16):
        found = experts(**given | {"x": given["x"].float()}, **SWIGLU)
    assert found.dtype == torch.float32
    assert torch.equal(found, experts(**given, **SWIGLU).float())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    ("form", "options"), [("mxfp4", CLAMPED), ("block-fp8", SWIGLU | {"quantize": FP8})]
)
def test_a_graph_sees_new_tokens(form, options, tokens):
    given, later = (layer("cuda", form, tokens, dtype=torch.bfloat16)[0] for _ in range(2))

    def both():
        with torch.no_grad():
            inferred = experts(**given, **options)
        return step(lambda x: experts(**x, **options), given) | {"alone": inferred}

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        both()
    with torch.cuda.graph(graph, stream=side):
        found = both()
    with torch.no_grad():
        for name, x in tensors_of(given).items():
            x.copy_(later[name])
    graph.replay()
    assert_near(found, both(), 0)


def with_trained_scales(x):
    return x.with_parts(x.values, x.scales.clone().requires_grad_(), x.zeros)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("int4", lambda t: {"up": with_trained_scales(t["up"])}, "a part of up requires a grad"),
        ("int4", lambda t: {"x": t["x"].double()}, "up is Quantized, which x of type float64"),
        ("int4", lambda t: {"up": t["up"].mT}, r"up has shape \(8, 160, 384\)"),
        ("int4", lambda t: {"up": t["up"].values}, "up has type torch.uint8; .* or Quantized"),
        ("int4", lambda t: {"up_bias": t["up"]}, "up_bias is a Quantized; it must be a tensor"),
        ("int4", lambda t: {"quantize": FP8}, "quantize is given, but up has uint4 elements"),
        ("mxfp8", lambda t: {"quantize": FP8}, r"up has blocks of \(1, 32\); .* along k is 128"),
        ("block-fp8", lambda t: {"quantize": "int8"}, "quantize is 'int8'"),
        (
            "block-fp8",
            lambda t: {"quantize": FP8, "down": torch.ones(t["down"].shape)},
            "down is not Quantized",
        ),
    ],
)
def test_what_a_layer_refuses(form, change, message):
    given, _ = layer("cpu", form, 3)
    with pytest.raises(gemmgen.Error, match=message):
        experts(**given | SWIGLU | change(given))


def test_lora_trains_over_a_frozen_four_bit_weight(device):
    frozen, values = weights(device, "int4-zeros", 48, SIZE)
    x, target = torch.randn(30, SIZE, device=device) / 32, torch.randn(30, 48, device=device)
    start = torch.randn(4, SIZE, device=device), torch.randn(SIZE, 4, device=device) / 10

    def trained(multiply):
        """The adapter comes before the weight, so its gradient passes through that."""
        shrink, grow = adapter = [y.clone().requires_grad_() for y in start]
        optimizer, losses = torch.optim.SGD(adapter, 1e-4), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append((multiply(x + x @ shrink.T @ grow.T) - target).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
        return {"shrink": shrink.detach() - start[0], "grow": grow.detach() - start[1]}

    expected = trained(lambda y: y @ values.T.float())
    assert_near(trained(lambda y: gemm(y, frozen.T)), expected, 1e-3)


@pytest.mark.parametrize("case", ["gated", "left", "shared", "ragged"])
def test_the_other_factor_gets_its_gradient(device, case):
    stack, values = weights(device, "int4-zeros", 3, 48, SIZE)
    one = stack.with_parts(*(part[0] for part in stack.parts))
    given = {"x": normal(device, 20, SIZE), "bias": normal(device, 48)}
    rows, picks, ends = (torch.tensor(y, device=device) for y in ([3, 3, 0, 19, 7], [2, 0], [2, 5]))
    ours, theirs = {
        "gated": (
            lambda x, bias: gemm(x, one.T, bias=bias, alpha=0.125, activation="swiglu"),
            lambda x, bias: silu((y := x @ values[0].T / 8 + bias)[:, :24]) * y[:, 24:],
        ),
        "left": (
            lambda x, bias: gemm(take(one, rows), x.T) + bias[0],
            lambda x, bias: values[0][rows] @ x.T + bias[0],
        ),
        "shared": (
            lambda x, bias: gemm(x, stack.mT) + bias,
            lambda x, bias: x @ values.mT + bias,
        ),
        "ragged": (
            lambda x, bias: gemm_ragged(take(x, rows), take(stack, picks).mT, ends, bias=bias),
            lambda x, bias: (
                torch.cat([x[rows[:2]] @ values[2].T, x[rows[2:]] @ values[0].T]) + bias
            ),
        ),
    }[case]
    found = with_gradients(ours(**given), given)
    assert_near(found, with_gradients(theirs(*(y.double() for y in given.values())), given))
    assert_near(with_gradients(compiled(ours)(**given), given), found, 1e-6)


def test_what_a_product_refuses():
    frozen, x = weights("cpu", "int4", 48, SIZE)[0], normal("cpu", 5, SIZE)
    a, b = weights("cpu", ACTIVATIONS, 5, SIZE)[0], weights("cpu", "block-fp8", 48, SIZE)[0]
    of_numpy = Quantized(frozen.values.numpy(), np.ones((48, 1), np.float32), (1, None), **INT4)
    for call, message in [
        (lambda: gemm(x, with_trained_scales(frozen).T), "a part of b requires a gradient"),
        (lambda: gemm(a, b.T, bias=normal("cpu", 48)), "only types of 16 bits or more have one"),
        (lambda: gemm(x, x.T, frozen), "c is Quantized, which only a factor can be"),
        (lambda: gemm(x, of_numpy.T), "b.values is a ndarray; it must be a tensor"),
        (lambda: gemm(x, frozen), "k is 160 in a and 48 in b"),
    ]:
        with pytest.raises(gemmgen.Error, match=message):
            call()


def test_compiled_code_makes_and_multiplies_quantized_operands(device):
    block_fp8, int4 = (weights(device, x, 2 * WIDTH, SIZE)[0] for x in ("block-fp8", "int4"))

    def run(x, rows, codes, scales):
        tokens = take(gemmgen.quantize(x, (1, 128)), rows)
        out = Quantized(
            x.new_empty(len(rows), WIDTH, dtype=torch.float8_e4m3fn),
            x.new_empty(len(rows), 2),
            (1, 128),
        )
        hidden = gemmgen.gemm(tokens, block_fp8.T, out=out, activation="swiglu")
        other = gemmgen.gemm(x, Quantized(codes, scales, (1, 128), **INT4).mT)
        return hidden, gemm(tokens, block_fp8.T), other

    whole = compiled(run, dynamic=True)
    for count in (9, 12):
        given = (
            torch.randn(count, SIZE, device=device),
            torch.randint(9, (count + 1,), device=device),
        )
        (hidden, *found), (own, *expected) = (f(*given, *int4.parts[:2]) for f in (whole, run))
        assert hidden.block == (1, 128)
        assert torch.equal(hidden.dequantize("float32"), own.dequantize("float32"))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
