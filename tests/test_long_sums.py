"""Sums of int8 that pass 32 bits."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from tests.support.assembler import assemble, spilled_bytes
from tests.support.c_bundle import CBundle
from tests.support.products import configs

K, SUM = 131073, 2147500032
FLOAT = {"out_dtype": "float32"}


def factors(place, m, n, k=K):
    """Contiguous along k, as the fastest kernels want. The first sum is the largest of all."""
    a, b = (place.random.integers(-128, -126, (x, k), np.int8) for x in (m, n))
    a[0] = b[0] = -128
    arrays = place.input(a, "int8"), place.input(b.T, "int8", transposed=True)
    return arrays, a.astype(float) @ b.T.astype(float)


def test_a_sum_does_not_wrap_on_its_way_to_a_float(anywhere):
    a = anywhere.put(np.full((1, K), -128, np.int8))
    anywhere.check(gemmgen.gemm(a, a.T, **FLOAT), [[SUM]])


@pytest.mark.parametrize("pattern", ["^(?!.*sliced)", "sliced"])
def test_whole_tiles_and_slices(anywhere, pattern):
    arrays, expected = factors(anywhere, 17, 19)
    options = {"epilogue": lambda x: (x, x >> 8, x), "out_dtype": ("float32", "int32", "int8")}
    found = configs(pattern, gemmgen.gemm, *arrays, **options)
    for config in found if hasattr(anywhere, "torch") else found[:1]:
        results = gemmgen.gemm(*arrays, config=config, **options)
        for result, wanted in zip(results, (expected, expected // 256, expected), strict=True):
            anywhere.check(result, wanted)


def test_an_int32_output_wraps(host):
    a = np.full((1, K), -128, np.int8)
    host.check(gemmgen.gemm(a, a.T), [[SUM - 2**32]])


def test_a_huge_integer_alpha_does_not_wrap_either(host):
    a = np.full((1, 8), -128, np.int8)
    host.check(gemmgen.gemm(a, a.T, alpha=2**50, **FLOAT), [[2.0**67]])


def test_one_long_group_among_short_ones(anywhere):
    (a, b), expected = factors(anywhere, 2, 3)
    short = anywhere.get(a)[:, :5].astype(float) @ anywhere.get(b)[:5]
    d = gemmgen.gemm_ragged(a, b, anywhere.put(np.array([0, K, K])), **FLOAT)
    anywhere.check(d, [0 * short, expected, 0 * short])
    results = gemmgen.gemm_grouped([a[:, :5], a], [b[:5], b], **FLOAT)
    anywhere.check(results[0], short)
    anywhere.check(results[1], expected)


def test_a_k_that_only_the_device_knows(card):
    a, d = card.put(np.full(K, -128, np.int8)), card.put(np.zeros((1, 1), np.float32))
    k, start, out = (card.put(np.array([x])) for x in (K, card.address(a), card.address(d)))
    left, right = Pointers(start, "int8", (1, k), (0, 1)), Pointers(start, "int8", (k, 1), (1, 0))
    gemmgen.gemm_grouped(left, right, out=Pointers(out, "float32", (1, 1)))
    card.check(d, [[SUM]])


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_90a", "gfx942"])
def test_only_a_k_that_may_be_long_takes_wide_sums(target):
    def kinds(function, *arrays, **options):
        return {"wide" in str(x) for x in configs("", function, *arrays, target=target, **options)}

    for k, is_wide in [(K - 2, False), (K - 1, True)]:
        a, b = Placeholder((256, k), "int8"), Placeholder((k, 256), "int8", (1, k))
        assert kinds(gemmgen.gemm, a, b, **FLOAT) == {is_wide}
        assert kinds(gemmgen.gemm, a, b) == {False}
        column = Placeholder((4,), "int64")
        a = Pointers(column, "int8", (64, column), max_shape=(64, k))
        b, d = Pointers(column, "int8", (column, 64)), Pointers(column, "float32", (64, 64))
        assert kinds(gemmgen.gemm_grouped, a, b, out=d) == {is_wide}


def test_a_plan_over_ranges(place):
    target = place.architecture.replace("sm_90", "sm_90a")
    k = range(K - 17, K + 1)
    planned = Placeholder((8, k), "int8"), Placeholder((k, 8), "int8")
    plan = gemmgen.plan(gemmgen.gemm, *planned, target=target, **FLOAT)
    for k in (K - 2, K - 1, K):
        a, b = (place.put(np.full(shape, -128, np.int8)) for shape in [(8, k), (k, 8)])
        place.check(plan(a, b), np.full((8, 8), k * 2**14))


def test_a_bundle_that_was_built_for_a_short_k(place, tmp_path, no_bundles, uninstall):
    (a, b), expected = factors(place, 8, 8)
    short = {"strided": (a[:, :64], b[:64]), "grouped": ([a[:, :64]], [b[:64]])}
    functions = {"strided": gemmgen.gemm, "grouped": gemmgen.gemm_grouped}
    plans = {name: gemmgen.plan(functions[name], *x, **FLOAT) for name, x in short.items()}
    gemmgen.build(plans, tmp_path / "kernels")
    bundle, d = CBundle(tmp_path / "kernels", place), place.output((8, 8), "float32")
    assert bundle.call("strided", gemmgen.gemm, a, b, out=d.array) == 0
    d.check(expected)
    d.reset()
    assert bundle.call("grouped", gemmgen.gemm_grouped, [a], [b], out=[d.array]) == 0
    d.check(expected)
    uninstall()
    gemmgen.load(tmp_path / "kernels")
    place.check(gemmgen.gemm(a, b, **FLOAT), expected)
    place.check(gemmgen.gemm_grouped([a], [b], **FLOAT)[0], expected)


def test_an_edit_of_the_initial_sum_keeps_all_its_bits(anywhere):
    arrays, expected = factors(anywhere, 17, 19, 200)
    plan, fill = gemmgen.plan(gemmgen.gemm, *arrays, **FLOAT), "%zeros = linalg.fill ins(%zero"
    start = f"%start = arith.constant {2**33} : i64\n" + fill.replace("(%zero", "(%start")
    anywhere.check(plan.with_ir(plan.ir().replace(fill, start))(*arrays), expected + 2**33)


def test_narrowed_sums_of_an_interleaved_gate_are_still_woven():
    a, b = Placeholder((256, 256), "int8"), Placeholder((256, 256), "int8", (1, 256))
    options = {"activation": "swiglu", "gate": "interleaved", "out_dtype": "float16"}
    (config, *_) = configs("hopper", gemmgen.gemm, a, b, target="sm_90a", **options)
    plan = gemmgen.plan(gemmgen.gemm, a, b, target="sm_90a", config=config, **options)
    assert "wgmma" in plan.ir("target")


def test_wide_sums_fit_in_registers():
    arrays = Placeholder((4096, 2 * K), "int8"), Placeholder((2 * K, 4096), "int8")
    assert spilled_bytes(assemble("sm_90a", gemmgen.gemm, arrays, **FLOAT)[1]) == 0
