"""The activations, and each function that an epilogue may call, against NumPy."""

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, ROW
from tests.support import references
from tests.support.places import assert_near, assert_same

SPECIAL = [0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, 2.5, -1.5, 1e-30, -1e-30, 1e30, -1e30]


def applied(place, values, dtype, **options):
    """Each result, for a product that is the values themselves."""
    a, b = place.input([[1]], dtype), place.input(values[None], dtype)
    results = gemmgen.gemm(a, b, **options)
    return [place.get(x)[0] for x in (results if isinstance(results, tuple) else [results])]


def points(dtype, reach):
    random = np.random.default_rng(0)
    small = random.choice([-1, 1], 500) * 10 ** random.uniform(-8, 1, 500)
    return np.concatenate([SPECIAL, np.linspace(-reach, reach, 1001), small]).astype(dtype)


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "sigmoid"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations(place, dtype, name):
    x = points(dtype, 30)
    with np.errstate(all="ignore"):
        expected = getattr(references, name)(x.astype(np.float64))
    # Far out, a function is so steep that rounding its argument shows; and the reference cancels.
    error = np.finfo(dtype).eps * np.where(x < -1, abs(x).clip(0, 30), 0)
    assert_near(*applied(place, x, dtype, activation=name), expected, error)


def test_a_logistic_quotient_has_the_whole_range(anywhere):
    x = np.linspace(-100, 88.7, 500, dtype=np.float32)
    results = applied(anywhere, x, "float32", epilogue=lambda x: np.exp(x) / (1 + np.exp(x)))
    np.testing.assert_allclose(*results, references.sigmoid(x.astype(np.float64)), 1e-5, 1e-44)


def test_gelu_keeps_its_small_values(anywhere):
    x = np.linspace(-12, -3, 40, dtype=np.float32)
    (actual,) = applied(anywhere, x, "float32", activation="gelu")
    np.testing.assert_allclose(actual, references.gelu(x.astype(np.float64)), rtol=3e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_over_their_range(anywhere, dtype):
    def functions(x, erf=lambda x: x.apply("erf", x)):
        return np.exp(x), np.log(x), np.sqrt(x), np.tanh(x), erf(x), np.log1p(x), np.expm1(x)

    limits = np.finfo(dtype)
    extremes = [limits.max, limits.smallest_normal, limits.smallest_subnormal * 3]
    x = np.concatenate([points(dtype, -1.1 * np.log(limits.smallest_subnormal)), extremes])
    with np.errstate(all="ignore"):
        expected = [y.astype(dtype) for y in functions(x.astype(np.float64), references.erf)]
    for actual, wanted in zip(
        applied(anywhere, x, dtype, epilogue=functions), expected, strict=True
    ):
        tiny = 2 * limits.smallest_subnormal
        np.testing.assert_allclose(actual, wanted, rtol=5 * limits.eps, atol=tiny)


def test_exact_functions_are_numpys_own(anywhere):
    def functions(x):
        alias = y = x * 1
        y += 1
        return (
            *(x / 3, -x, abs(x), x**2, np.clip(x, -1, 2), x.clip(max=1), np.clip(0, x, None)),
            *(np.maximum(x, 0.25), np.minimum(1, x), np.floor(x), np.ceil(x), np.round(x)),
            *(np.sign(x), np.isnan(x), np.isfinite(x), x != 1, (x >= 1) | ~(x > -2), alias),
            *(np.where(x, 2, np.zeros_like(x)), (x > 0) + (x > 1), (x > 0) * 2 - 1, np.float32(3)),
        )

    x = np.concatenate([SPECIAL, np.arange(-40, 40) / 4]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = np.broadcast_arrays(*functions(x))
    for actual, wanted in zip(
        applied(anywhere, x, "float32", epilogue=functions), expected, strict=True
    ):
        assert_same(actual, wanted)


def test_powers(host):
    def powers(x):
        return x**0, x**1, x**3, x**4.0, x**-2, x**0.5, x**1.5, 2**x, np.square(x), 1 / np.sqrt(x)

    x = np.array([-2, -0.5, 0, 0.3, 1, 7, np.nan])
    with np.errstate(all="ignore"):
        for actual, wanted in zip(
            applied(host, x, "float64", epilogue=powers), powers(x), strict=True
        ):
            assert_near(actual, wanted)


def test_integers_are_numpys_own(anywhere):
    def functions(x, row, column):
        i, j = row - 9, column - 5
        wide = (row + 2**30) * 2**20 + column
        return (
            *(x + i // j, i % j, i << j, i >> j, i & j | ~j ^ 3, abs(i) - np.maximum(i, j), i**3),
            *(wide % 1000, wide > 2**50 + 7, i / 4),
        )

    zeros = (
        anywhere.input(np.zeros((20, 8)), "float32"),
        anywhere.input(np.zeros((8, 12)), "float32"),
    )
    results = gemmgen.gemm(*zeros, epilogue=functions, extras=(ROW, COLUMN))
    with np.errstate(all="ignore"):
        for actual, wanted in zip(results, functions(0, *np.mgrid[:20, :12]), strict=True):
            anywhere.check(actual, wanted)


def test_complex_epilogues(anywhere):
    def functions(x, y, z):
        return x / y + 2j * x.conj(), abs(x * 1e30), np.where(x.real > x.imag, z - x, y.imag)

    a, b = anywhere.numbers("complex", 20, 8), anywhere.numbers("complex", 8, 12)
    y = anywhere.numbers("complex", 12) + 0.5
    results = gemmgen.gemm(
        anywhere.input(a, "complex64"),
        anywhere.input(b, "complex64"),
        scale_a=2,
        epilogue=functions,
        extras=(anywhere.input(y, "complex64"), 1 - 2j),
    )
    for actual, wanted in zip(results, functions(2 * a @ b, y, 1 - 2j), strict=True):
        assert_near(anywhere.get(actual), wanted, 1e-4)


def test_scipys_functions_by_name(host):
    special = pytest.importorskip("scipy.special")

    def functions(x):
        return special.erf(x), special.erfc(x), special.expit(x)

    x = points("float64", 3)
    for actual, wanted in zip(
        applied(host, x, "float64", epilogue=functions), functions(x), strict=True
    ):
        assert_near(actual, wanted, 1e-15)
