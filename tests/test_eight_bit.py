"""int8 and fp8, as factors and as outputs."""

import re

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from tests.support.assembler import assemble
from tests.support.places import assert_near
from tests.support.products import check_product, each_family

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
FP8 = [E4M3, E5M2, "float8_e4m3fnuz", "float8_e5m2fnuz"]
TRANSPOSED = {"transposed": True}


def every_value(dtype):
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(NUMPY_DTYPES[dtype]).astype(np.float64)


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab", "bd"])
@pytest.mark.parametrize(("dtype", "out_dtype"), [("int8", "int32"), (E4M3, "bfloat16")])
def test_every_transpose(anywhere, dtype, out_dtype, transposed):
    layouts = [{"transposed": name in transposed} for name in "abd"]
    most = 99 if hasattr(anywhere, "torch") else 1
    check_product(anywhere, "", dtype, (2, 136, 152, 300), layouts, most, out_dtype=out_dtype)


@pytest.mark.parametrize("layout", [{"pitch": 201, "shift": 3}, {"pitch": 202}, {"pitch": 204}])
@pytest.mark.parametrize("max_workspace", [0, None])
def test_unaligned_rows(card, layout, max_workspace):
    pattern = "repacked" if max_workspace is None else "staged"
    layouts = layout, layout, {"pitch": 77}
    options = {"out_dtype": "int32", "max_workspace": max_workspace}
    check_product(card, pattern, "int8", (2, 40, 75, 133), layouts, **options)


@pytest.mark.parametrize("shape", [(300, 3, 5, 7), (70, 16, 16, 16)])
@pytest.mark.parametrize(("dtype", "out_dtype"), [("int8", "int32"), (E5M2, E4M3)])
def test_tiny(anywhere, dtype, out_dtype, shape):
    _, _, n, k = shape
    layouts = {"pitch": k}, {"pitch": n}, {"pitch": n}
    check_product(anywhere, "tiny", dtype, shape, layouts, out_dtype=out_dtype)


@pytest.mark.parametrize("dtype", FP8)
def test_a_thread_with_an_odd_number_of_rows(card, dtype):
    """Its last byte is widened in half of a pair of 16-bit integers."""
    layouts = {}, TRANSPOSED, {}
    check_product(card, r"tiny.*-[357]x\d$", dtype, (4, 45, 35, 80), layouts, out_dtype="float32")


def test_hopper_gets_no_paired_integers():
    a = gemmgen.Placeholder((10**5, 7, 7), "float8_e5m2fnuz")
    ptx, _ = assemble("sm_90a", gemmgen.gemm, (a, a))
    assert "add.s16 " in ptx
    assert not re.search(r"\.[su]16x2", ptx)


@pytest.mark.parametrize("pair", [FP8[:2], FP8[1::-1], FP8[2:], FP8[:1:-1]])
def test_every_product_of_two_fp8_values(anywhere, pair):
    a, b = every_value(pair[0])[:, None], every_value(pair[1])[None]
    arrays = anywhere.input(a, pair[0]), anywhere.input(b, pair[1], strides=(1, 16))
    for config in each_family(gemmgen.gemm, *arrays, out_dtype="float32"):
        with np.errstate(invalid="ignore"):
            anywhere.check(gemmgen.gemm(*arrays, out_dtype="float32", config=config), a * b)


@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
def test_the_fp8_instructions_of_newer_cards(lanes, target):
    lanes.target = target
    a, b = lanes.integers(40, 70), lanes.integers(70, 48)
    arrays = lanes.input(a, E4M3), lanes.input(b, E5M2)
    results = gemmgen.gemm(*arrays, epilogue=lambda x: (x * 9, x), out_dtype=(E4M3, E5M2))
    lanes.check(results[0], a @ b * 9)
    lanes.check(results[1], a @ b)


@pytest.mark.parametrize("n", [16, 1])
def test_narrowing_rounds_to_even_and_saturates(anywhere, n):
    """At every value of each type, at every tie, and just beside each."""
    values = [np.unique(x[np.isfinite(x)]) for x in map(every_value, [*FP8, "int8"])]
    ties = np.concatenate([(x[1:] + x[:-1]) / 2 for x in values]).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(x)) for x in (-np.inf, np.inf)]
    x = np.concatenate([*values, ties, *beside, [np.nan, np.inf, -np.inf, 1e9, -1e9, -1e-20]])
    x = np.resize(x, (-(-len(x) // n), n)).astype(np.float32)
    a, b = (anywhere.input(np.zeros(shape), "float16") for shape in [(len(x), 8), (8, n)])
    results = gemmgen.gemm(
        a, b, bias=anywhere.input(x, "float32"), epilogue=lambda x: (x,) * 4, out_dtype=tuple(FP8)
    )
    a, b = anywhere.input(np.zeros((len(x), 8)), "int8"), anywhere.input(np.zeros((8, n)), "int8")
    results += (gemmgen.gemm(a, b, bias=anywhere.input(x, "float32"), out_dtype="int8"),)
    for result in results:
        anywhere.check(result, x)


def test_a_long_fp8_sum_stays_accurate(anywhere):
    """With one sign, so that truncated sums would drift: unpromoted, by several percent."""
    anywhere.target = "sm_89"
    arrays = [
        anywhere.input(anywhere.random.uniform(0.5, 2, shape), E4M3, transposed=shape[1] == 24)
        for shape in [(16, 32768), (32768, 24)]
    ]
    a, b = (anywhere.get(x).astype(np.float64) for x in arrays)
    for config in each_family(gemmgen.gemm, *arrays, out_dtype="float32", max_workspace=0):
        d = gemmgen.gemm(*arrays, out_dtype="float32", config=config)
        assert_near(anywhere.get(d), a @ b, 2**-10 * (a @ b))


def test_int8_is_exact_past_what_float32_holds(anywhere):
    a, b = anywhere.random.integers(120, 128, (20, 3000)), np.full((3000, 24), -128)
    b[::3] = anywhere.random.integers(-128, -100, (1000, 24))
    c, bias = anywhere.random.integers(-(2**26), 2**26, (2, 20, 24))
    arrays = anywhere.input(a, "int8"), anywhere.input(b, "int8", **TRANSPOSED)
    arrays += (anywhere.input(c, "int32"),)
    options = {"alpha": 3, "beta": -2.0, "bias": anywhere.input(bias, "int32")}
    for config in each_family(gemmgen.gemm, *arrays, **options):
        d = gemmgen.gemm(*arrays, config=config, **options)
        assert anywhere.get(d).dtype == np.int32
        anywhere.check(d, 3 * a @ b - 2 * c + bias)


def test_integers_are_rounded_once(anywhere):
    """Through float32 the first would become a tie, and round down."""
    x = np.array([2**25 + 2**17 + 1, -(2**25 + 2**17 + 1), 2**25 + 2**17, 200, -200, 7])
    a, b = anywhere.input(np.zeros((1, 8)), "int8"), anywhere.input(np.zeros((8, 6)), "int8")
    halves, bytes_, shifted = gemmgen.gemm(
        a,
        b,
        bias=anywhere.input(x, "int32"),
        epilogue=lambda x: (x, x, np.maximum(x, 0) >> 1),
        out_dtype=(ml_dtypes.bfloat16, "int8", None),
    )
    anywhere.check(halves, [[2**25 + 2**18, -(2**25 + 2**18), 2**25, 200, -200, 7]])
    anywhere.check(bytes_, [[127, -128, 127, 127, -128, 7]])
    anywhere.check(shifted, [np.maximum(x, 0) >> 1])


def test_requantizing_int8(anywhere):
    a, b = anywhere.random.integers(-128, 128, (2, 48, 48))
    rows, columns = 2.0 ** anywhere.integers(48, 1), 2.0 ** (anywhere.integers(1, 48) - 8)
    c, bias = anywhere.integers(48, 48), anywhere.integers(48)
    arrays = anywhere.input(a, "int8"), anywhere.input(b, "int8", **TRANSPOSED)
    arrays += (anywhere.input(c, "int8"),)
    options = {
        "scale_a": anywhere.input(rows, "float32"),
        "scale_b": anywhere.input(columns, "float32"),
        "bias": anywhere.input(bias, "int32"),
        "activation": "relu",
        "scale_d": 0.5,
        "out_dtype": "int8",
    }
    expected = np.maximum(rows * columns * (a @ b) + c + bias, 0) / 2
    for config in each_family(gemmgen.gemm, *arrays, **options):
        anywhere.check(gemmgen.gemm(*arrays, config=config, **options), expected)


def test_integers_do_not_wrap_on_the_way_to_a_float(anywhere):
    a = anywhere.input(np.full((8, 8), 127), "int8")
    d = gemmgen.gemm(a, a, alpha=-(10**6), out_dtype="float32")
    anywhere.check(d, np.full((8, 8), -(10**6) * 8 * 127**2))


def test_a_plan_of_integers_takes_a_fraction(host):
    a = host.input(np.ones((8, 8)), "int8")
    plan = gemmgen.plan(gemmgen.gemm, a, a, out_dtype="float32")
    host.check(plan(a, a, alpha=0.25), np.full((8, 8), 2))
