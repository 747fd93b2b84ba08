"""The types that scales and extras may have, and what is said of those that nothing may."""

import re

import numpy as np
import pytest

import gemmgen
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.plans.planned import bind_in_order
from tests.support.c_bundle import CBundle
from tests.support.products import configs, each_family
from tests.support.programs import command, output_of

LARGE = 2**40


def masked(x, mask, counts):
    return np.where(mask, x, -1) + 2 * mask + ~mask * 5 + (counts >> 40) + (counts & 3)


def masked_call(place, dtype, m=24, n=40, k=32):
    """Its arrays, its options and its result, with each scale in another type."""
    a, b, mask = place.integers(2, m, k), place.integers(2, k, n), place.integers(2, m, n) > 0
    counts = place.integers(m, n).astype(np.int64) * LARGE + 1
    rows, columns = 2.0 ** place.integers(m, 1), 2.0 ** place.integers(1, n)
    options = {
        "scale_a": place.input(rows, "bfloat16"),
        "scale_b": place.input(columns, "float64" if dtype == "float64" else "float16"),
        "scale_d": place.input([0.5, 2], "float8_e4m3fn"),
        "epilogue": masked,
        "extras": (place.put(mask), place.put(counts)),
    }
    expected = masked(rows * columns * (a @ b), mask, counts) * [[[0.5]], [[2]]]
    return (place.input(a, dtype), place.input(b, dtype)), options, expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_scales_of_any_float_and_extras_of_bools_and_int64(anywhere, dtype):
    arrays, options, expected = masked_call(anywhere, dtype)
    for config in each_family(gemmgen.gemm, *arrays, **options):
        anywhere.check(gemmgen.gemm(*arrays, config=config, **options), expected)


@pytest.mark.gpu
def test_hopper_reads_them_too(gpu):
    arrays, options, expected = masked_call(gpu, "bfloat16", 300, 264, 128)
    for config in configs("hopper", gemmgen.gemm, *arrays, **options):
        gpu.check(gemmgen.gemm(*arrays, config=config, **options), expected)


def test_a_float64_scale_keeps_its_bits(anywhere):
    scale, a = np.full((3, 1), 1 + 2.0**-40), anywhere.input(np.eye(3), "float64")
    anywhere.check(gemmgen.gemm(a, a, scale_a=anywhere.put(scale)), scale * np.eye(3))


def test_lists_of_them_and_ragged_groups(anywhere):
    a, b, mask = anywhere.integers(30, 16), anywhere.integers(16, 24), anywhere.integers(30, 24) > 0
    counts = np.arange(24) * LARGE
    left, right = anywhere.input(a, "int8"), anywhere.input(b, "int8")
    given, row = anywhere.put(mask), anywhere.put(counts)
    expected = masked(a.astype(int) @ b.astype(int), mask, counts)
    extras = [given[:7], given[7:]], [row, row]
    results = gemmgen.gemm_grouped(
        [left[:7], left[7:]], [right] * 2, epilogue=masked, extras=extras
    )
    anywhere.check(results[0], expected[:7])
    anywhere.check(results[1], expected[7:])
    ends = anywhere.put(np.array([30]))
    d = gemmgen.gemm_ragged(left, right[None], ends, epilogue=masked, extras=(given, row))
    anywhere.check(d, expected)


def test_a_lone_bool_is_a_condition_too(host):
    a = np.ones((2, 2), np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, a, epilogue=masked, extras=(np.True_, np.int64(LARGE)))
    host.check(plan(a, a), masked(a @ a, np.True_, LARGE))
    for flag in (False, np.False_, np.array(False)):
        host.check(plan(a, a, extras=(flag, 2)), masked(a @ a, np.False_, 2))


def test_they_pass_through_the_log_and_a_bundle(host, tmp_path, monkeypatch, no_bundles):
    arrays, options, expected = masked_call(host, "float64")
    monkeypatch.setenv("GEMMGEN_LOG", str(tmp_path / "calls.log"))
    gemmgen.gemm(*arrays, **options)
    output = output_of(
        command("bench --verify -i 1 --json --target cpu --from", tmp_path / "calls.log")
    )
    assert '"fault":null' in output
    gemmgen.build([gemmgen.plan(gemmgen.gemm, *arrays, **options)], tmp_path / "kernels")
    host.check(gemmgen.load(tmp_path / "kernels")["gemm_0"](*arrays, **options), expected)
    d = np.empty_like(expected)
    bundle = CBundle(tmp_path / "kernels", host)
    assert bundle.call("gemm_0", gemmgen.gemm, *arrays, out=d, **options) == 0
    host.check(d, expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int32", "object"])
def test_a_refused_factor_names_only_types_that_can_be_multiplied(dtype):
    a = np.ones((2, 2), dtype)
    with pytest.raises(
        TypeError, match=f"a has type {dtype}, which gemmgen cannot multiply"
    ) as caught:
        gemmgen.gemm(a, a)
    named = advised(caught.value)
    assert "int8" in named
    for a in (np.ones((2, 2), NUMPY_DTYPES[x]) for x in named):
        bind_in_order("strided", (a, a), {}, dry=True)


@pytest.mark.parametrize("factors", ["float16", "complex128", "int8"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "complex128", "int64"])
@pytest.mark.parametrize("name", ["b", "c", "out", "bias", "alpha", "scale_a", "extras"])
def test_no_refusal_names_a_type_that_it_would_refuse(name, dtype, factors):
    def bind(given):
        array = np.ones((2, 2, 2) if name in ("b", "c", "out", "extras") else 2, given)
        a = np.ones((2, 2, 2), factors)
        options = {"b": a, name: (array,) if name == "extras" else array}
        options |= {"epilogue": lambda x, y: x + y} if name == "extras" else {}
        options |= {"out_dtype": "float32"} if (name, factors) == ("scale_a", "int8") else {}
        bind_in_order("strided", (a,), options, dry=True)

    try:
        bind(dtype)
    except gemmgen.Error as error:
        for each in advised(error):
            bind(NUMPY_DTYPES[each])


def advised(error):
    advice = re.split("it must be|; convert|; pass|; leave|the types are", str(error))[-1]
    return [x for x in re.findall(r"\w+", advice) if x in NUMPY_DTYPES]
