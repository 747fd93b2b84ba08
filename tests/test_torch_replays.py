"""A training step or a layer that is replayed from a script does what its own calls would."""

import gc
import weakref
from random import Random
from types import SimpleNamespace

import pytest

import gemmgen

torch = pytest.importorskip("torch")
from torch.overrides import BaseTorchFunctionMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmgen.calls import lookup  # noqa: E402
from gemmgen.torch import experts, gemm, gemm_ragged  # noqa: E402
from gemmgen.torch.warm.routines import Routine  # noqa: E402
from gemmgen.torch.warm.stand_ins import Address, StandIn, Unscripted  # noqa: E402
from tests import test_experts, test_quantized_torch  # noqa: E402
from tests.support.tensors import ends_on, leaves, with_gradients  # noqa: E402


@pytest.fixture
def replays(monkeypatch):
    """Whether each function so far was replayed, starting with no scripts."""
    found, replayed = [], Routine.replayed

    def spy(*arguments):
        found.append((results := replayed(*arguments)) is not None)
        return results

    lookup.forget_choices()
    monkeypatch.setattr(Routine, "replayed", spy)
    return found


def unscripted(function, *arguments, **options):
    with BaseTorchFunctionMode(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Routine, "replayed", lambda *arguments: None)
        return function(*arguments, **options)


def assert_same_bits(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert x.dtype == y.dtype
        assert torch.equal(x, y)
        assert all(p == q for p, q, size in zip(x.stride(), y.stride(), x.shape) if size > 1)  # noqa: B905


def warm(device, replays, *shapes):
    a, b = leaves(device, *shapes)
    for _ in range(3):
        with_gradients(gemm, a, b)
    assert replays[-2:] == [True, True]
    return a, b


FACTORS = {
    "linear": lambda new, x: (new(3, x, 24)[..., 8:], new(40, 16).T),
    "copied": lambda new, x: (new(3, x + 1, 16)[:, 1:], new(40, 16).T),
    "broadcast": lambda new, x: (new(2, 1, x, 16), new(3, 16, 40)),
    "vector": lambda new, x: (new(x), new(x, 40)),
    "ragged": lambda new, x: (new(x, 16), new(3, 40, 16).mT),
}


@pytest.mark.parametrize("kind", FACTORS)
def test_a_step_has_the_same_bits_at_old_sizes_and_at_new_ones(device, replays, kind):
    def new(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device)

    def multiply(a, b):
        if kind == "ragged":
            return gemm_ragged(a, b, ends_on(device, [3, 3, len(a) - 1]))
        return gemm(a, b, alpha=0.5)

    for size in (136, 136, 136, 138, 140, 142, 138, 144):
        factors = [x.detach().requires_grad_() for x in FACTORS[kind](new, size)]
        found = with_gradients(multiply, *factors)
        assert_same_bits(found, unscripted(with_gradients, multiply, *factors))
    assert replays[4:6] == [True, True]
    assert sum(replays[8:]) >= 6


def test_a_replayed_step_sees_what_has_changed(device, replays):
    a, b = warm(device, replays, (6, 8), (8, 4))
    shifted = torch.randn(49, dtype=a.dtype, device=device)[1:].view(6, 8).requires_grad_()
    for _ in range(3):
        for x, alpha in ((a, 1), (shifted, 1), (a, -2)):
            found = with_gradients(lambda x, y: gemm(x, y, alpha=alpha), x, b)  # noqa: B023
            expected = with_gradients(lambda x, y: alpha * x @ y, x, b)  # noqa: B023
            torch.testing.assert_close(found, expected)
        frozen = with_gradients(lambda x: gemm(x, b.detach()), a)
        torch.testing.assert_close(frozen, with_gradients(lambda x: x @ b.detach(), a))
        with torch.no_grad():
            assert not gemm(a, b).requires_grad
    with pytest.raises(gemmgen.Error, match="shape"):
        gemm(a, b[1:])
    assert gemm(a[:0], b).shape == (0, 4)


def test_a_replayed_step_keeps_autograds_rules(device, replays):
    a, b = warm(device, replays, (6, 8), (8, 4))
    assert torch.autograd.gradgradcheck(gemm, (a, b), fast_mode=True)
    with FlopCounterMode(display=False) as counter:
        with_gradients(gemm, a, b)
    assert counter.get_total_flops() == 3 * 2 * 6 * 8 * 4
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().mT.contiguous().mT, abs):
        found = with_gradients(gemm, a, b)[1:]
    torch.testing.assert_close(found, with_gradients(torch.matmul, a.abs(), b.abs())[1:])
    result = gemm(a, b)
    with torch.no_grad():
        b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    kept = weakref.ref(a)
    del a, result
    gc.collect()
    assert kept() is None


def test_a_step_under_autocast_is_replayed_in_the_lower_type(device, replays):
    a, b = leaves(device, (6, 8), (8, 4), dtype=torch.float32)
    for dtype in (torch.bfloat16,) * 3 + (torch.float16,):
        with torch.autocast(device, dtype):
            found, expected = gemm(a, b), unscripted(gemm, a, b)
            with pytest.raises(gemmgen.Error, match="shape"):
                gemm(a, b[1:])
            assert torch.is_autocast_enabled(device)
        assert found.dtype == dtype
        assert_same_bits([found], [expected])
        assert_same_bits(*(torch.autograd.grad(x.sum(), (a, b)) for x in (found, expected)))
    assert any(replays)


def test_a_replay_checks_offsets_and_ids_on_the_host(replays):
    (a, b), given = leaves("cpu", (9, 16), (3, 16, 40)), test_experts.layer("cpu", 1)
    with torch.no_grad():
        for _ in range(3):
            gemm_ragged(a, b, ends_on("cpu"))
            experts(**given, activation="swiglu")
        assert replays[-2:] == [True, True]
        with pytest.raises(gemmgen.Error, match=r"offsets\[2\] is 10"):
            gemm_ragged(a, b, ends_on("cpu", [3, 3, 10]))
        given["ids"][0, 2] = -2
        with pytest.raises(gemmgen.Error, match=r"ids\[0, 2\] is -2"):
            experts(**given, activation="swiglu")


@pytest.mark.parametrize("kind", [*test_experts.KINDS, "quantized"])
@torch.no_grad()
def test_a_layer_has_the_same_bits_for_old_and_new_numbers_of_tokens(device, replays, kind):
    if kind == "quantized":
        given = test_quantized_torch.layer(device, "block-fp8", 44)[0]
        options = {"activation": "swiglu", "quantize": "float8_e4m3fn"}
    else:
        given, options = test_experts.layer(device, 152, kind), test_experts.KINDS[kind][0]
    most = len(given["x"])
    for tokens in (1, 1, 1, *range(most - 3, most + 1)):
        own = given | {name: given[name][:tokens] for name in ("x", "ids", "weights")}
        assert_same_bits([experts(**own, **options)], [unscripted(experts, **own, **options)])
    assert replays[2]
    assert any(replays[4:])
    with pytest.raises(gemmgen.Error, match="weights has shape"):
        experts(**own | {"weights": own["weights"][1:]}, **options)


@torch.no_grad()
def test_a_replayed_layer_sees_a_changed_closure(device, replays):
    given, results = test_experts.layer(device, 1), []
    for factor in (1.0, 1.0, 1.0, 2.0):
        results.append(experts(**given, activation="swiglu", epilogue=lambda x: x * factor))  # noqa: B023
    assert replays[2]
    torch.testing.assert_close(results[3], 2 * results[2])


def test_a_stand_in_has_the_views_of_a_tensor():
    draw, owner, refused = Random(0), SimpleNamespace(device=torch.device("cpu")), 0
    views = [
        lambda x: x.mT,
        lambda x: x[..., None, :],
        lambda x: x[x.shape[0] // 2 :],
        lambda x: x[..., : (x.shape[-1] + 1) // 2],
        lambda x: x.expand(2, *[-1] * x.dim()),
        lambda x: x.expand(*x.shape[:-1], 3),
        lambda x: x[None].squeeze(1),
        lambda x: x.view(x.shape[0], 4),
        lambda x: x.view(-1, x.shape[-1]),
        lambda x: x.view(x.shape[0], 1, -1),
        lambda x: x.view(2 - x.numel() % 2, -1),
    ]
    for _ in range(500):
        real = torch.empty([draw.choice([1, 2, 3, 4]) for _ in range(3)])
        own = StandIn(owner, real.dtype, Address(0, 0), real.shape, real.stride())
        for view in draw.choices(views, k=4):
            try:
                real = view(real)
            except RuntimeError:
                refused += 1
                with pytest.raises(Unscripted):
                    view(own)
                break
            own = view(own)
            assert (own.shape, own.address.offset) == (real.shape, 4 * real.storage_offset())
            each = zip(own.shape, own.stride(), real.stride(), strict=True)
            assert all(x == y for size, x, y in each if size > 1)
    assert 20 < refused < 450
