"""gemmgen.jax, against JAX's own products."""

from functools import partial

import numpy as np
import pytest

import gemmgen
from tests.support.programs import run_script

jax = pytest.importorskip("jax")
jnp = jax.numpy
SIZES = np.array([5, 0, 9, 3], np.int32)


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_the_device(request):
    device = request.param
    if device == "cuda" and jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU")
    place = jax.devices("cpu" if device == "cpu" else None)[0]
    with jax.default_device(place), jax.default_matmul_precision("highest"):
        yield


def normal(*shapes, dtype="float32"):
    random = np.random.default_rng(0)
    return [jnp.asarray(random.standard_normal(x), dtype) for x in shapes]


def assert_close(actual, expected, error=1e-4):
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x.astype(y.dtype), y, rtol=error, atol=error)


def with_gradients(function, *arrays):
    def both(*arrays):
        result, pull = jax.vjp(function, *arrays)
        weights = jnp.cos(jnp.arange(result.size)).reshape(result.shape)
        return result, pull(weights.astype(result.dtype))

    return jax.jit(function)(*arrays), jax.jit(both)(*arrays)


def check(ours, theirs, *arrays):
    assert_close(with_gradients(ours, *arrays), with_gradients(theirs, *arrays))


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 20, 6), (6, 10), (10,)],
        [(20, 6), (3, 6, 10), (3, 1, 10)],
        [(6,), (3, 6, 10), (3, 10)],
        [(3, 20, 6), (6,), (20,)],
        [(3, 0, 6), (6, 10), ()],
    ],
)
def test_gemm_broadcasts_and_has_gradients(shapes):
    def ours(a, b, bias):
        return gemmgen.jax.gemm(a, b, bias=bias, alpha=0.5)

    check(ours, lambda a, b, bias: 0.5 * (a @ b) + bias, *normal(*shapes))


@pytest.mark.parametrize("side", [0, 1])
def test_a_real_factor_beside_a_complex_one(side):
    def ours(a, b, bias):
        return gemmgen.jax.gemm(a, b, bias=bias) ** 2

    arrays = normal((20, 6), (6, 10), (10,))
    arrays[side] = jnp.exp(1j * arrays[side])
    check(ours, lambda a, b, bias: (a @ b + bias) ** 2, *arrays)


@pytest.mark.parametrize("sizes", [SIZES, SIZES.astype(np.uint8) * 2])
def test_ragged_dot_matches_with_rows_to_spare_or_too_few(sizes):
    functions = gemmgen.jax.ragged_dot, jax.lax.ragged_dot
    ours, theirs = (partial(x, group_sizes=sizes) for x in functions)
    check(ours, theirs, *normal((20, 6), (4, 6, 10)))


@pytest.mark.parametrize(
    ("activation", "gate", "expected"),
    [
        ("sigmoid", None, lambda x: 1 / (1 + jnp.exp(-x))),
        ("swiglu", None, lambda x: jax.nn.silu(x[:, :5]) * x[:, 5:]),
        ("geglu", "interleaved", lambda x: jax.nn.gelu(x[:, ::2], False) * x[:, 1::2]),
    ],
)
def test_each_group_has_a_bias_and_the_tail_stays_zero(activation, gate, expected):
    def ours(a, b, bias):
        return gemmgen.jax.ragged_dot(a, b, SIZES, bias=bias, activation=activation, gate=gate)

    def theirs(a, b, bias):
        x = jax.lax.ragged_dot(a[:17], b, SIZES) + bias[np.repeat(np.arange(4), SIZES)]
        return jnp.pad(expected(x), ((0, 3), (0, 0)))

    check(ours, theirs, *normal((20, 6), (4, 6, 10), (4, 10)))


def test_every_activation_is_the_same_function_when_differentiated():
    from gemmgen.jax.fused import _ACTIVATIONS
    from gemmgen.tracing.activations import ACTIVATIONS

    assert set(_ACTIVATIONS) == {None, *ACTIVATIONS}
    for name in ("relu", "silu", "gelu", "gelu_tanh"):
        function = partial(gemmgen.jax.gemm, activation=name)
        alone, (differentiated, _) = with_gradients(function, *normal((20, 6), (6, 10)))
        assert_close(alone, differentiated, 1e-5)


def test_second_derivatives_and_forward_mode():
    def curvature(dot, a, b):
        gradient = jax.grad(lambda a, b: (dot(a, b, SIZES) ** 2).sum(), (0, 1))
        size = jax.grad(lambda a, b: sum((x**2).mean() for x in gradient(a, b)), (0, 1))
        return size(a, b), jax.jvp(gradient, (a, b), (a, b))

    arrays = normal((20, 6), (4, 6, 10))

    def in_pieces(a, b, sizes):
        return jnp.einsum("mk,mkn->mn", a[:17], b[np.repeat(np.arange(4), sizes)])

    assert_close(curvature(gemmgen.jax.ragged_dot, *arrays), curvature(in_pieces, *arrays), 1e-2)


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (2, 0)])
def test_vmap(axes):
    def mapped(*shapes):
        each = zip(shapes, axes, strict=True)
        return normal(*(x if i is None else (*x[:i], 3, *x[i:]) for x, i in each))

    check(jax.vmap(gemmgen.jax.gemm, axes), jax.vmap(jnp.matmul, axes), *mapped((20, 6), (6, 10)))
    ours = jax.vmap(partial(gemmgen.jax.ragged_dot, group_sizes=SIZES), axes)
    groups = np.repeat(np.arange(4), SIZES)
    theirs = jax.vmap(lambda a, b: jnp.einsum("mk,mkn->mn", a, b[groups]), axes)
    check(ours, theirs, *mapped((17, 6), (4, 6, 10)))


def test_a_float32_gradient_of_float16_factors_does_not_overflow():
    a, b = jnp.ones((20, 6), "float16"), jnp.full((6, 10), 2**-10, "float16")
    result, pull = jax.vjp(lambda a: gemmgen.jax.gemm(a, b, out_dtype=jnp.float32), a)
    assert_close(pull(jnp.full_like(result, 2**20)), jnp.full_like(a, 10 * 2**10))


def test_an_alpha_is_not_taken_for_an_earlier_one_that_equals_it():
    a, b = (abs(x) for x in normal((20, 6), (6, 10)))
    for alpha in (0.0, -0.0):
        assert (np.signbit(gemmgen.jax.gemm(a, b, alpha=alpha)) == np.signbit(alpha)).all()
    with pytest.raises(gemmgen.Error, match="it must be real"):
        gemmgen.jax.gemm(a, b, alpha=0j)


def test_a_repeated_call_is_warm(monkeypatch):
    a, b = normal((20, 6), (6, 10))
    expected = gemmgen.jax.gemm(a, b).block_until_ready()
    monkeypatch.setattr("gemmgen.api.bind", None)
    assert_close(gemmgen.jax.gemm(2 * a, b), 2 * expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rhs": np.ones((4, 7, 10), np.float32)}, r"6.*7"),
        ({"rhs": np.ones((3, 6, 10), np.float32)}, r"must be \(M, k\), \(G, k, n\) and \(G,\)"),
        ({"rhs": np.ones((4, 6, 10), np.float16)}, "float16"),
        ({"group_sizes": np.ones(4, np.float32)}, "must hold integers"),
        ({"group_sizes": [5, 0, 9, 3]}, "group_sizes is a list"),
        ({"group_offset": np.zeros(1)}, "group_offset is given"),
        ({"activation": "tan"}, "tan"),
        ({"alpha": np.ones(())}, "must be a Python number"),
        ({"precision": "BF16_BF16_F32"}, "must be a jax.lax.Precision"),
    ],
)
def test_a_wrong_argument_is_refused_while_tracing(options, message):
    given = {"rhs": np.ones((4, 6, 10), np.float32), "group_sizes": SIZES} | options
    with pytest.raises(gemmgen.Error, match=message):
        jax.eval_shape(partial(gemmgen.jax.ragged_dot, **given), *normal((20, 6)))


def test_a_jax_array_is_an_operand_of_the_plain_calls_but_no_output():
    a, b = (jnp.round(x) for x in normal((20, 6), (6, 10), dtype="bfloat16"))
    with pytest.raises(gemmgen.Error, match="read-only"):
        gemmgen.gemm(a, b, out=a @ b)
    if a.device.platform == "cpu":
        np.testing.assert_array_equal(gemmgen.gemm(a, b), np.asarray(a @ b), strict=True)


def test_a_weight_on_every_device_gets_the_sum_of_their_gradients():
    script = """
        import jax, jax.numpy as jnp, gemmgen.jax
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
        a, b = jnp.arange(120.0).reshape(20, 6), jnp.ones((6, 10))
        on_each = jax.shard_map(
            gemmgen.jax.gemm, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
        )
        print(jax.jit(jax.grad(lambda b: on_each(a, b).sum()))(b)[0, 0])
    """
    assert float(run_script(script, JAX_PLATFORMS="cpu")) == sum(range(0, 120, 6))
