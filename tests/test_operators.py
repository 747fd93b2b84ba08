"""The products of gemmgen.torch and their gradients, against PyTorch's own."""

from functools import partial

import pytest

import gemmgen
from tests.support.programs import run_script

torch = pytest.importorskip("torch")

from gemmgen.torch import gemm, gemm_ragged, grouped_mm  # noqa: E402
from tests.support.tensors import (  # noqa: E402
    ACTIVATIONS,
    RAGGED,
    by_groups,
    ends_on,
    leaves,
    with_gradients,
)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_and_its_gradients_are_pytorchs(device, activation):
    inputs = leaves(device, (2, 5, 3), (2, 3, 6), (6,))
    torch.testing.assert_close(
        with_gradients(
            lambda a, b, x: gemm(a, b, bias=x, activation=activation, alpha=1.5), *inputs
        ),
        with_gradients(lambda a, b, x: ACTIVATIONS[activation](1.5 * a @ b + x), *inputs),
    )


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 2), (2, 4), (2, 3, 1)], {"activation": "swiglu", "gate": "interleaved"}),
        ([(2, 1, 3, 2), (3, 2, 2), (3, 2)], {}),
        ([(2,), (3, 2, 4), (4,)], {"activation": "relu"}),
        ([(3, 3, 2), (2,), (3,)], {}),
        ([(3,), (3,), ()], {"activation": "silu"}),
        ([(0, 2), (2, 3), (3,)], {"activation": "silu"}),
    ],
)
def test_gradcheck_of_broadcasts_and_vectors(device, shapes, options):
    assert torch.autograd.gradcheck(
        lambda a, b, x: gemm(a, b, bias=x, **options), leaves(device, *shapes)
    )


def test_complex_and_second_derivatives(device):
    inputs = leaves(device, (2, 3, 2), (2, 2), (2,), dtype=torch.complex128)

    def product(a, b, bias):
        return gemm(a, b, bias=bias, alpha=1 - 2j)

    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs)
    for activation in ("relu", "swiglu"):
        activated = partial(gemm_ragged, offsets=ends_on(device), activation=activation)
        assert torch.autograd.gradgradcheck(activated, leaves(device, *RAGGED["m"]))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_result_may_be_changed_in_place(device, activation):
    inputs = leaves(device, (5, 3), (3, 6))
    torch.testing.assert_close(
        with_gradients(lambda a, b: gemm(a, b, activation=activation).mul_(3), *inputs),
        with_gradients(lambda a, b: 3 * ACTIVATIONS[activation](a @ b), *inputs),
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        with_gradients(lambda a, b: gemm(a, b, activation="relu").sub_(1), *inputs)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("split", RAGGED)
def test_gradcheck_of_ragged_batches(device, split, is_shared):
    shapes = RAGGED[split]
    inputs = leaves(device, *shapes, (*[3] * (not is_shared), shapes[1][-1]))
    activation = None if is_shared else "silu" if split == "n" else "swiglu"
    assert torch.autograd.gradcheck(
        lambda a, b, x: gemm_ragged(a, b, ends_on(device), bias=x, activation=activation), inputs
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts_ignore_rows_past_the_last_offset(device, dtype):
    ends, inputs = [100, 100, 290], leaves(device, (300, 64), (3, 96, 64), (3, 96), dtype=dtype)
    with torch.no_grad():
        inputs[0][290:] = torch.nan
    ours = with_gradients(
        lambda a, w, x: gemm_ragged(a, w.mT, ends_on(device, ends), bias=x, activation="swiglu"),
        *inputs,
    )
    exact = with_gradients(
        lambda a, w, x: by_groups(a, w.mT, ends, x, "swiglu"), *(x.double() for x in inputs)
    )
    for actual, expected in zip(ours, exact, strict=True):
        assert actual.dtype == dtype
        assert actual.is_contiguous()
        assert (actual - expected).abs().max() <= 8 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_compiles(device, dynamic):
    def layer(x, up, down):
        hidden = gemm_ragged(x, up.mT, ends, activation="swiglu", out_dtype=torch.float32)
        return gemm(hidden + 1, down, activation="gelu", alpha=0.5)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled, ends = (
        torch.compile(layer, fullgraph=True, dynamic=dynamic, backend=backend),
        ends_on(device),
    )
    for rows in (9, 14):
        inputs = leaves(device, (rows, 8), (3, 12, 8), (6, 5), dtype=torch.float32)
        torch.testing.assert_close(
            with_gradients(compiled, *inputs), with_gradients(layer, *inputs)
        )


@pytest.mark.gpu
def test_a_training_step_is_replayed_with_new_offsets():
    inputs = leaves("cuda", (300, 33), (3, 33, 70), (3, 70), dtype=torch.bfloat16)
    ends, graph = ends_on("cuda", [10, 20, 300]), torch.cuda.CUDAGraph()
    step = partial(
        with_gradients,
        lambda a, b, x: gemm_ragged(a, b, ends, bias=x, activation="swiglu"),
        *inputs,
    )
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph):
        captured = step()
    for values in ([0, 0, 0], [131, 131, 290]):
        ends.copy_(ends_on("cuda", values))
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


def test_autocast_lowers_the_factors_as_for_matmul(device):
    a, b, bias = leaves(device, (9, 3), (3, 3, 4), (4,), dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        results = gemm(a, b, bias=bias, activation="silu"), gemm_ragged(a, b, ends_on(device))
        assert gemm(a.double(), b.double()).dtype == torch.float64
    low = a.bfloat16(), b.bfloat16()
    expected = gemm(*low, bias=bias, activation="silu"), gemm_ragged(*low, ends_on(device))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    sum(x.sum() for x in results).backward()
    assert a.grad.dtype == b.grad.dtype == bias.grad.dtype == torch.float32


@pytest.mark.parametrize("split", [*RAGGED, None])
def test_grouped_mm_is_pytorchs(device, split):
    shapes = {"m": [(48, 16), (3, 16, 32)], "n": [(3, 16, 32), (32, 48)], "k": [(16, 48), (48, 32)]}
    a, b = (
        x.round()
        for x in leaves(
            device, *shapes.get(split, [(3, 16, 32), (3, 32, 16)]), dtype=torch.bfloat16
        )
    )
    offsets = split and ends_on(device, [16, 16, 48])
    ours, theirs = (
        with_gradients(partial(f, offs=offsets), a, b) for f in (grouped_mm, torch._grouped_mm)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_grouped_mm_takes_any_alignment_type_and_number_of_groups(device):
    ends = list(range(1, 1501))
    a, b, bias = leaves(device, (1500, 3), (1500, 3, 5), (1500, 5))
    torch.testing.assert_close(
        grouped_mm(a, b, ends_on(device, ends), bias), by_groups(a, b, ends, bias)
    )
    torch.testing.assert_close(grouped_mm(a[:, None], b, bias=bias), a[:, None] @ b + bias[:, None])


def test_a_gradient_that_cannot_be_given_is_an_error(device):
    a, b, alpha = leaves(device, (4, 4), (4, 4), (), dtype=torch.float16)
    with pytest.raises(gemmgen.Error, match="alpha requires a gradient"):
        gemm(a, b, alpha=alpha)
    with pytest.raises(gemmgen.Error, match="only types of 16 bits or more"):
        gemm(a, b, out_dtype="float8_e4m3fn")
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(a.detach(), b.detach())
        with pytest.raises(gemmgen.Error, match="forward-mode"):
            gemmgen.gemm(dual, b.detach())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gemm(a, a[:3], activation="silu"), "k is 4 in a and 3 in b"),
        (lambda a: gemm(a, a[:, :3], activation="swiglu"), "even number of columns"),
        (lambda a: gemm(a, a, activation="mish"), "activation is 'mish'"),
        (lambda a: gemm(a, [1.0]), "b is a list"),
        (lambda a: gemm_ragged(a, a[None], ends_on("cpu"), activation="silu"), "1 groups"),
        (lambda a: grouped_mm(a, a), "offs is None"),
    ],
)
def test_wrong_arguments_are_named(call, message, trains):
    with pytest.raises(gemmgen.Error, match=message):
        call(torch.ones(4, 4, requires_grad=trains))


def test_pytorch_is_imported_only_when_asked_for():
    script = """
        import sys, gemmgen
        print("torch" in sys.modules, gemmgen.torch.gemm.__name__, "torch" in sys.modules)
    """
    assert run_script(script) == "False gemm True"
