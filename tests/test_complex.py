import re

import numpy as np
import pytest

import gemmgen
from tests.support.products import check_product


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_whole_epilogue(anywhere, dtype):
    a, b, c = (anywhere.numbers(dtype, 2, *x) for x in [(70, 40), (40, 75), (70, 75)])
    bias, beta = anywhere.integers(75), np.array([0, 1 - 2j])
    expected = (2 + 1j) * (a @ b) + beta[:, None, None] * c + bias
    c[0] = np.nan
    d = anywhere.output(c.shape, dtype)
    gemmgen.gemm(
        *(anywhere.input(x, dtype) for x in (a, b, c)),
        out=d.array,
        alpha=2 + 1j,
        beta=anywhere.input(beta, dtype),
        bias=anywhere.input(bias, "float32"),
    )
    d.check(expected)


@pytest.mark.parametrize(("conj_a", "conj_b"), [(True, False), (False, True), (True, True)])
def test_conjugation(anywhere, conj_a, conj_b):
    a, b = anywhere.numbers("complex64", 2, 20, 20)
    arrays = anywhere.input(a, "complex64"), anywhere.input(b, "complex64")
    expected = (a.conj() if conj_a else a) @ (b.conj() if conj_b else b)
    anywhere.check(gemmgen.gemm(*arrays, conj_a=conj_a, conj_b=conj_b), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_one_instruction_takes_both_parts_of_a_factor(hopper, transposed):
    layouts = [{"transposed": transposed}] * 3
    check_product(hopper, "staged-(32x64|64x32)x8", "complex128", (2, 37, 70, 21), layouts)


def test_real_numbers_are_their_own_conjugates(host):
    a = host.integers(5, 5)
    host.check(gemmgen.gemm(a, a, conj_a=True, conj_b=True), a @ a)


def test_only_an_alpha_of_zero_drops_the_product(anywhere):
    a, c = anywhere.numbers("complex64", 2, 9, 9)
    left, nan, given = (anywhere.input(x, "complex64") for x in (a, a * np.nan, c))
    anywhere.check(gemmgen.gemm(nan, nan, given, alpha=0j, beta=1j), 1j * c)
    anywhere.check(gemmgen.gemm(left, left, given, alpha=1j, beta=0), 1j * (a @ a))


def test_grouped_and_ragged(anywhere):
    a, b, c = (anywhere.numbers("complex128", *x) for x in [(60, 12), (2, 12, 35), (60, 35)])
    left, right, given = (anywhere.input(x, "complex128") for x in (a, b, c))
    products = [a[:7] @ b[0], a[7:50] @ b[1]]
    results = gemmgen.gemm_grouped([left[:7], left[7:50]], list(right))
    for result, expected in zip(results, products, strict=True):
        anywhere.check(result, expected)
    d = gemmgen.gemm_ragged(left, right, anywhere.put(np.array([7, 50])), given)
    anywhere.check(d, np.concatenate([*products, 0 * c[50:]]) + c)


def test_a_plan_keeps_a_complex_scalar(host):
    a = host.numbers("complex128", 6, 6)
    plan = gemmgen.plan(gemmgen.gemm, a, a, alpha=2j, conj_b=True)
    host.check(plan(a, a), 2j * (a @ a.conj()))
    with pytest.raises(gemmgen.Error, match="conj_b is False, but was planned as True"):
        plan(a, a, conj_b=False)


INFINITE = np.array([[complex(np.inf, 0), complex(1, -np.inf), complex(np.inf, np.inf), 2 + 3j]])


def check_parts(place, d, scale, expected):
    """NumPy's comparisons take all complex NaNs for one, and its products make them."""
    for part in (np.real, np.imag):
        np.testing.assert_array_equal(part(place.get(d)), scale * part(expected))


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_real_beta_scales_each_part(anywhere, dtype):
    arrays = [anywhere.input(x, dtype) for x in ([[0]], np.zeros((1, 4)), INFINITE)]
    check_parts(anywhere, gemmgen.gemm(*arrays), 1, INFINITE)
    plan = gemmgen.plan(gemmgen.gemm, *arrays, beta=1j)
    for beta in (-2, 0.5, 3 + 0j):
        check_parts(anywhere, plan(*arrays, beta=beta), beta.real, INFINITE)
    assert anywhere.get(plan(*arrays))[0, 3] == -3 + 2j


def test_one_infinite_element(anywhere):
    one, c = (anywhere.input([[x]], "complex64") for x in (1, np.inf))
    check_parts(anywhere, gemmgen.gemm(one, one, c), 1, INFINITE[:, :1])


def test_a_real_alpha_scales_each_part_of_a_product_that_overflows(anywhere):
    a, b = (anywhere.input([x, x], "complex64") for x in ([[1e30]], [[1e30, 1e30j]]))
    expected = np.array([[[complex(np.inf, 0), complex(0, np.inf)]]] * 2)
    check_parts(anywhere, gemmgen.gemm(a, b), 1, expected)
    alphas = anywhere.input([-2, -3], "complex64")
    d = gemmgen.gemm(a, b, alpha=alphas, scale_a=2, scale_b=0.5, scale_d=2)
    check_parts(anywhere, d, -1, expected)


def test_real_factors_in_an_epilogue_scale_each_part(anywhere):
    def doubled(x, real, number, row):
        return x * real, number * x, x * row, x * 2, x * (2 + 0j), x / (1 / number), x / (0.5 + 0j)

    arrays = [anywhere.input(x, "complex64") for x in ([[0]], np.zeros((1, 4)), INFINITE)]
    extras = 2.0, 2 + 0j, anywhere.input([2] * 4, "complex64")
    for d in gemmgen.gemm(*arrays, epilogue=doubled, extras=extras):
        check_parts(anywhere, d, 2, INFINITE)


@pytest.mark.parametrize(
    ("types", "shape", "family"),
    [
        (("float32", "complex64"), (2, 70, 45, 21), "cpu-48|staged-(64|128)x(32|64)x"),
        (("complex128", "float64"), (2, 37, 70, 21), "cpu-24|staged-32x64x"),
        (("float64", "complex128"), (40, 5, 6, 4), "(cpu-)?tiny"),
        (("complex64", "float32"), (3, 2, 3, 100), "cpu-1x|dots"),
    ],
)
def test_a_real_factor_meets_a_complex_one(anywhere, types, shape, family):
    batch, m, n, k = shape
    a, b = anywhere.numbers(types[0], batch, m, k), anywhere.numbers(types[1], batch, k, n)
    arrays, d = [*map(anywhere.input, (a, b), types)], anywhere.output((batch, m, n), min(types))
    options = {"out": d.array, "conj_a": True, "conj_b": True, "alpha": 1j}
    plan = gemmgen.plan(gemmgen.gemm, *arrays, **options)
    assert plan.ir("linalg").count("linalg.batch_matmul") == 2
    config = next(x for x in plan.candidates() if re.match(family, str(x)))
    gemmgen.gemm(*arrays, config=config, **options)
    d.check(1j * (a @ b).conj())


def test_waves_and_a_real_output(anywhere):
    a, b = anywhere.numbers("complex64", 2, 9, 9)
    d, e = anywhere.output((9, 9), "complex64"), anywhere.output((9, 9), "float32")

    def waves(x):
        return np.exp(x / 8), np.sin(x.real) + 2 * np.cos(x.imag)

    arrays = (anywhere.input(x, "complex64") for x in (a, b))
    gemmgen.gemm(*arrays, out=(d.array, e.array), epilogue=waves)
    for output, expected in zip((d, e), waves(a @ b), strict=True):
        output.check_near(expected, 1e-6)


def test_a_complex_exponential_keeps_numpys_special_values():
    x = np.array([[709.9 + 1.2j, np.inf, complex(-np.inf, np.inf), 1e3j, complex(np.nan, 0)]])
    ones = np.ones((1, 1), np.complex128)
    found = gemmgen.gemm(
        ones, 0 * ones.repeat(5, 1), extras=(x,), epilogue=lambda y, z: np.exp(y + z)
    )
    with np.errstate(over="ignore"):
        expected = np.exp(x)
    np.testing.assert_allclose(found.view(np.float64), expected.view(np.float64), rtol=1e-15)


def test_a_complex_value_needs_a_complex_output():
    a = np.ones((2, 2), np.complex64)
    for epilogue in (None, np.exp):
        with pytest.raises(TypeError, match="the result is complex; it must be complex64, unless"):
            gemmgen.gemm(a, a, out_dtype="float32", epilogue=epilogue)
    with pytest.raises(TypeError, match="b has type complex64"):
        gemmgen.gemm(a.real.astype(np.float64), a)
