import ml_dtypes
import numpy as np
import pytest

import gemmgen


@pytest.mark.parametrize("n", [264, 261])
@pytest.mark.parametrize("transposed", ["", "c", "cd"])
def test_the_whole_epilogue(place, transposed, n):
    a, b = place.integers(3, 136, 300), place.integers(3, 300, n)
    c, bias = place.integers(3, 136, n), place.integers(n)
    d = place.output(c.shape, transposed="d" in transposed)
    gemmgen.gemm(
        place.input(a),
        place.input(b),
        place.input(c, transposed="c" in transposed),
        out=d.array,
        alpha=1.5,
        beta=-0.5,
        bias=place.input(bias),
        activation="relu",
    )
    d.check(np.maximum(1.5 * a @ b - 0.5 * c + bias, 0))


@pytest.mark.parametrize("shape", [(), (40, 1), (3, 1, 24), (3, 40, 24)])
def test_c_and_bias_broadcast(anywhere, shape):
    a, b = anywhere.integers(3, 40, 16), anywhere.integers(3, 16, 24)
    c, bias = anywhere.integers(*shape), anywhere.integers(*shape)
    d = gemmgen.gemm(
        anywhere.input(a),
        anywhere.input(b),
        anywhere.input(c, shift=1),
        bias=anywhere.input(bias, "float32"),
    )
    anywhere.check(d, a @ b + c + bias)


def test_scalars_for_each_problem(anywhere):
    a, b, c = anywhere.integers(3, 3, 16, 16)
    alpha, beta = np.array([2, 0, -1.5]), np.array([0, 3, 0.5])
    expected = alpha[:, None, None] * (a @ b) + beta[:, None, None] * c
    a[1], c[0] = np.nan, np.nan
    d = gemmgen.gemm(
        *map(anywhere.input, (a, b, c)),
        alpha=anywhere.input(alpha, "float64"),
        beta=anywhere.input(beta, "float32"),
    )
    anywhere.check(d, expected)


def test_zero_beta_ignores_c(anywhere):
    ones, nan = anywhere.input(np.ones((3, 2, 2))), anywhere.input(np.full((3, 2, 2), np.nan))
    for beta in (0, anywhere.input(0.0, "float32")):
        anywhere.check(gemmgen.gemm(ones, ones, nan, beta=beta), np.full((3, 2, 2), 2))


def test_zero_alpha_ignores_a_and_b(anywhere):
    ones, nan = anywhere.input(np.ones((3, 2, 2))), anywhere.input(np.full((3, 2, 2), np.nan))
    anywhere.check(gemmgen.gemm(nan, ones, ones, alpha=0, beta=2), np.full((3, 2, 2), 2))


@pytest.mark.parametrize("alpha", [1, np.inf])
def test_zero_k_leaves_the_rest_of_the_epilogue(anywhere, alpha):
    a, b, c, bias = (anywhere.integers(*x) for x in [(2, 9, 0), (2, 0, 8), (2, 9, 8), (8,)])
    d = gemmgen.gemm(
        *map(anywhere.input, (a, b, c)),
        alpha=alpha,
        beta=2,
        bias=anywhere.input(bias),
        activation="relu",
    )
    anywhere.check(d, np.maximum(2 * c + bias, 0))


def test_out_may_be_c(place):
    a, b, c = place.integers(2, 200, 600), place.integers(2, 600, 264), place.integers(2, 200, 264)
    d = place.output(c.shape, values=c)
    gemmgen.gemm(place.input(a), place.input(b), d.array, out=d.array)
    d.check(a @ b + c)


def test_relu_keeps_nan(anywhere):
    a, b = anywhere.integers(8, 8), anywhere.integers(8, 24)
    a[2, 3] = np.nan
    anywhere.check(
        gemmgen.gemm(anywhere.input(a), anywhere.input(b), activation="relu"), np.maximum(a @ b, 0)
    )


def test_halves_are_summed_in_float32(anywhere):
    identity = anywhere.input(np.eye(8), "bfloat16")
    c = anywhere.input(np.full((8, 8), 4096), "float32")
    anywhere.check(gemmgen.gemm(identity, identity, c, out_dtype="float32"), 4096 + np.eye(8))


def test_halves_round_once_to_even(place):
    a, b = place.integers(40, 512) * 3, place.integers(512, 40) * 5
    place.check(gemmgen.gemm(place.input(a, "bfloat16"), place.input(b, "bfloat16")), a @ b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_keep_their_extremes(anywhere, dtype):
    if anywhere.architecture == "gfx90a":
        pytest.skip("its matrix cores flush subnormal halves")
    limits = ml_dtypes.finfo(dtype)
    values = [np.nan, np.inf, -np.inf, float(limits.max), float(limits.smallest_subnormal)]
    a, b = np.array(values)[:, None], np.array([[1, 2, 0.25] * 8])
    with np.errstate(over="ignore", invalid="ignore"):
        anywhere.check(gemmgen.gemm(anywhere.input(a, dtype), anywhere.input(b, dtype)), a * b)


def test_scalars_are_run_time_values(place):
    a, b, c = place.integers(3, 16, 16)
    operands = [place.input(x) for x in (a, b, c)]
    gemmgen.gemm(*operands)
    before = gemmgen.cache_info().compiles
    for alpha, beta in [(2, 0), (0, 1), (np.float32(-1), np.array(3))]:
        place.check(gemmgen.gemm(*operands, alpha=alpha, beta=beta), alpha * a @ b + beta * c)
    assert gemmgen.cache_info().compiles == before
