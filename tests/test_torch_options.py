"""gemmgen.torch with the plain calls' further options."""

import io
import weakref
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.utils import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemmgen  # noqa: E402
from gemmgen import COLUMN, PROBLEM, ROW, api, take  # noqa: E402
from gemmgen.model.configuration import current  # noqa: E402
from gemmgen.torch import gemm, gemm_ragged  # noqa: E402
from tests.support.tensors import RAGGED, ends_on, leaves  # noqa: E402

func = torch.func


def clamped_swiglu(gate, up, limit, weight):
    g, u = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return g / (1 + np.exp(-1.702 * g)) * (u + 1) * weight


def placed(x, y, row, column, problem):
    return np.where(column <= row + problem, x * y, np.log(1 + x * x))


def reduced(x, y):
    return x, (x * y).sum(-1), (x * y).max(-2), x.max(-1), (x * x).sum(-2), x.max()


def picks(like, *values):
    return torch.tensor(values, device=like.device)


def steps(like, *shape):
    return torch.arange(1.0, 1 + prod(shape), dtype=like.dtype, device=like.device).view(shape)


class Case(NamedTuple):
    """`call` takes a module with gemm and gemm_ragged, offsets, and tensors of the `shapes`."""

    shapes: list
    call: object
    dtype: object = torch.float64


CASES = {
    "c and scales": Case(
        [(2, 3, 2), (2, 4), (3, 1)],
        lambda f, ends, a, b, c: f.gemm(
            a, b, c, alpha=steps(a, 2), beta=steps(a, 2) - 1, scale_a=steps(a, 3, 1), scale_b=0.5
        ),
    ),
    "ragged c": Case(
        [*RAGGED["m"], (9, 4)],
        lambda f, ends, a, b, c: f.gemm_ragged(
            a, b, ends, c, beta=0.5, scale_b=steps(a, 3, 1, 4), scale_d=steps(a, 3)
        ),
    ),
    "gated experts": Case(
        [*RAGGED["m"], (3, 4), (9, 1)],
        lambda f, ends, a, b, bias, weight: f.gemm_ragged(
            a, b, ends, bias=bias, gate="interleaved", epilogue=clamped_swiglu, extras=(1.0, weight)
        ),
    ),
    "outputs": Case(
        [(2, 3, 2), (2, 4), (4,)],
        lambda f, ends, a, b, y: f.gemm(
            a,
            b,
            activation="silu",
            epilogue=lambda x, y: (x * y, x + y),
            extras=[y],
            scale_d=(None, 2.0),
        ),
    ),
    **{
        f"groups of {split}{shape}": Case(
            [*RAGGED[split], shape],
            lambda f, ends, a, b, y: f.gemm_ragged(
                a, b, ends, epilogue=placed, extras=(y, ROW, COLUMN, PROBLEM)
            ),
        )
        for split, shape in [("m", (3, 1, 4)), ("n", (3, 2, 1)), ("n", (3, 1, 9))]
    },
    **{
        f"reductions of {split}": Case(
            [*RAGGED[split], (RAGGED[split][1][-1],)],
            lambda f, ends, a, b, y: f.gemm_ragged(a, b, ends, epilogue=reduced, extras=(y,)),
        )
        for split in "mn"
    },
    "batch last": Case(
        [(3, 2, 5), (2, 4, 5), (4, 5)],
        lambda f, ends, a, b, y: f.gemm(
            a, b, batch_axis=-1, epilogue=placed, extras=(y, ROW, COLUMN, PROBLEM)
        ),
    ),
    "complex": Case(
        [(3, 2), (2, 4), (3, 4), (4,)],
        lambda f, ends, a, b, c, y: f.gemm(
            a, b, c, conj_a=True, beta=2j, epilogue=lambda x, y: x * y.conj() + abs(x), extras=(y,)
        ),
        torch.complex128,
    ),
    "taken rows": Case(
        [(4, 3), (3, 3, 4), (2, 4)],
        lambda f, ends, a, b, bias: f.gemm_ragged(
            take(a, picks(a, 3, 0, -1, 3, 3, 1, 0, 1, 1)),
            b,
            ends,
            bias=take(bias, picks(a, 1, -1, 1)),
            activation="swiglu",
        ),
    ),
    "taken matrices": Case(
        [(4, 1, 3), (3, 2, 3), (2, 1, 2)],
        lambda f, ends, a, b, y: f.gemm(
            a,
            take(b, picks(a, 2, -1, 2, 0)).mT,
            epilogue=np.multiply,
            extras=(take(y, picks(a, 1, 1, -1, 0)),),
        ),
    ),
}
SOME = ["c and scales", "ragged c", "gated experts", "taken rows"]


def prepared(device, name):
    """The function, which returns one flat tensor, and its inputs."""
    shapes, call, dtype = CASES[name]
    ends = ends_on(device)

    def function(*inputs):
        results = call(gemmgen.torch, ends, *inputs)
        each = results if isinstance(results, tuple) else [results]
        # The maximum of nothing is infinite.
        return torch.cat([x.flatten().where(x.flatten() != -torch.inf, 0) for x in each])

    return function, leaves(device, *shapes, dtype=dtype)


def step(function, inputs):
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, result.detach().cos())


@pytest.mark.parametrize("name", CASES)
def test_results_are_the_plain_calls_and_gradients_are_theirs(device, name):
    (function, inputs), call = prepared(device, name), CASES[name].call
    found = call(gemmgen.torch, ends_on(device), *inputs)
    with torch.no_grad():
        expected = call(gemmgen, ends_on(device), *inputs)
        torch.testing.assert_close(call(gemmgen.torch, ends_on(device), *inputs), expected)
    torch.testing.assert_close(found, expected, check_stride=True)
    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("name", ["ragged c", "gated experts", "taken matrices"])
def test_forward_mode_and_second_derivatives(device, name):
    function, inputs = prepared(device, name)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("name", SOME)
def test_vmap_and_gradients_for_each_sample(device, name):
    function, inputs = prepared(device, name)
    gradients = func.grad(lambda *x: function(*x).sin().sum(), tuple(range(len(inputs))))
    *shared, last = (x.detach() for x in inputs)
    samples, axes = torch.stack([last, last + 1]), (*[None] * len(shared), 0)
    expected = [step(function, [*inputs[:-1], x.clone().requires_grad_()]) for x in samples]
    torch.testing.assert_close(
        [
            func.vmap(function, axes)(*shared, samples),
            *func.vmap(gradients, axes)(*shared, samples),
        ],
        [torch.stack(x) for x in zip(*expected, strict=True)],
    )


def test_a_vectorized_jacobian_of_several_outputs(device):
    function, inputs = prepared(device, "outputs")
    jacobian = partial(torch.autograd.functional.jacobian, function, tuple(inputs))
    torch.testing.assert_close(jacobian(vectorize=True), jacobian())


@pytest.mark.parametrize("name", CASES)
def test_a_whole_graph_compiles(device, name):
    function, inputs = prepared(device, name)
    backend = "inductor" if device == "cuda" and name != "complex" else "aot_eager"
    compiled = torch.compile(
        function, fullgraph=True, backend=backend, dynamic="groups" not in name
    )
    torch.testing.assert_close(step(compiled, inputs), step(function, inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["gated experts", "outputs"])
def test_exported_and_traced_programs_keep_the_options(device, name):
    function, inputs = prepared(device, name)
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, *x: function(*x)})()
    torch.export.save(torch.export.export(module, tuple(inputs)), file := io.BytesIO())
    for traced in (torch.export.load(file).module(), torch.jit.trace(function, inputs)):
        torch.testing.assert_close(step(traced, inputs), step(function, inputs))


@pytest.mark.parametrize("name", ["ragged c", "gated experts", "taken rows"])
@pytest.mark.usefixtures("no_scripts")
def test_a_checkpoints_policy_saves_the_product_and_flops_are_counted(device, name, monkeypatch):
    (function, inputs), products, call = prepared(device, name), [], api.gemm_ragged
    saved = [torch.ops.gemmgen.gemm_ragged.default]
    policy = partial(checkpoint.create_selective_checkpoint_contexts, saved)
    checkpointed = partial(checkpoint.checkpoint, function, use_reentrant=False, context_fn=policy)
    monkeypatch.setattr(api, "gemm_ragged", lambda *x, **y: products.append(1) or call(*x, **y))
    expected, count = step(function, inputs), len(products)
    torch.testing.assert_close(step(checkpointed, inputs), expected)
    assert len(products) == 2 * count
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    assert counter.get_total_flops() == 2 * 9 * 3 * 4


def test_no_gathered_copy_and_no_unread_value_is_kept(device):
    a, b, residual = leaves(device, (4, 3), (3, 4), (50, 4))
    index, sizes = torch.arange(50, device=device) % 5 - 1, []
    given = 2 * residual
    watcher = weakref.ref(given.untyped_storage())
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.shape) or x, lambda x: x
    ):
        result = gemm(take(a, index), b, epilogue=np.add, extras=(given,))
    del given
    assert watcher() is None
    assert set(sizes) == {a.shape, b.shape, index.shape}
    expected = (a[index] * (index[:, None] >= 0)) @ b + 2 * residual
    torch.testing.assert_close(
        *(step(lambda *_, y=x: y, (a, b, residual)) for x in (result, expected))
    )


def test_rows_past_the_last_offset_and_untaken_sides_poison_no_gradient(device):
    function, inputs = prepared(device, "gated experts")
    with torch.no_grad():
        inputs[0][:3] *= 1e4
        inputs[0][7:], inputs[3][7:] = torch.nan, torch.nan
    assert all(x.isfinite().all() for x in step(function, inputs))


def test_autocast_lowers_c_too_and_each_gradient_has_its_operands_type(device):
    inputs = a, b, c, y = leaves(device, (9, 3), (3, 4), (9, 4), (4,), dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result = gemm(a, b, c, epilogue=np.multiply, extras=(y,))
    assert result.dtype == torch.bfloat16
    found, expected = (torch.autograd.grad(x.sum(), inputs) for x in (result, (a @ b + c) * y))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.1)


def test_a_backward_pass_has_its_forwards_settings_and_options(device, monkeypatch):
    inputs, seen, call = leaves(device, (5, 3), (3, 4)), [], api.gemm

    def watched(*arrays, **options):
        seen.append((current().threads, options.get("max_workspace")))
        return call(*arrays, **options)

    with gemmgen.configure(threads=1):
        result = gemm(*inputs, activation="silu", max_workspace=0)
    monkeypatch.setattr(api, "gemm", watched)
    result.sum().backward()
    assert seen == [(1, None), (1, 0), (1, 0)]
    assert current().threads == 0


@pytest.mark.parametrize("options", [{}, {"max_workspace": 0}])
@pytest.mark.usefixtures("no_scripts")
def test_a_compiled_backward_pass_has_its_forwards_settings(device, monkeypatch, options):
    inputs, seen, call = leaves(device, (5, 3), (3, 4)), [], api.gemm

    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(a, b):
        return gemm(a, b, activation="silu", **options)

    monkeypatch.setattr(api, "gemm", lambda *x, **y: seen.append(current()) or call(*x, **y))
    for forward, backward in [(1, 0), (0, 1), (1, 2)]:
        seen.clear()
        with gemmgen.configure(threads=forward):
            result = layer(*inputs)
        with gemmgen.configure(threads=backward):
            result.sum().backward()
        assert [x.threads for x in seen] == [forward] * 4


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: gemm(a, a, out=a), "out is given, which only the plain calls take"),
        (lambda a: gemm(a, a, stream=0), "stream is given"),
        (lambda a: gemm(a, a, counts=a), "counts is given"),
        (lambda a: gemm(a, a, scale=2), "scale is not an option"),
        (lambda a: gemm(a, a, a, beta=a[0, 0]), "beta requires a gradient"),
        (lambda a: gemm(a, a, scale_a=a[:, :1]), "scale_a requires a gradient"),
        (lambda a: gemm(a, a, scale_d=take(a[:, :1], picks(a, 0))), "scale_d requires a gradient"),
        (lambda a: gemm(a, a, scale_b=np.ones(1)), "scale_b is a ndarray"),
        (lambda a: gemm(a, a, beta=2), "beta is 2, but c is None"),
        (lambda a: gemm(a, a, extras=(a,)), "epilogue is None"),
        (lambda a: gemm(a, a, epilogue=np.add, extras=(a[0, :3],)), r"extras\[0\] has shape"),
        (lambda a: gemm(a, a, epilogue=lambda x: (x, x), out_dtype="float32"), "tuple of 2"),
        (lambda a: gemm(a, a, batch_axis=-1), "it must be 3-D"),
        (lambda a: gemm(a, a, compute="fast"), "compute is 'fast'"),
        (lambda a: gemm_ragged(a, a, picks(a, 4), batch_axis=-1), "only gemm"),
    ],
)
def test_wrong_options_are_named(call, message, place):
    with pytest.raises(gemmgen.Error, match=message):
        call(torch.ones(4, 4, device=place, requires_grad=True))
