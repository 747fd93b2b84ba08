"""A small output with a long k, whose sum is shared among workers."""

import numpy as np
import pytest

import gemmgen
from tests.support import calls
from tests.support.products import check_product, configs


@pytest.fixture(autouse=True)
def _enough_threads(monkeypatch):
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "5")


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_slices_are_exact(anywhere, dtype):
    check_product(anywhere, "sliced", dtype, (2, 33, 20, 9001))


@pytest.mark.parametrize("slices", [9, 37, 150])
def test_lanes_share_many_slices(card, monkeypatch, slices):
    """Each count leaves some lanes with a slice fewer than others."""
    monkeypatch.setattr(card, "multiprocessors", 150, raising=False)
    shape, limit = (1, 9, 7, 140 * slices), slices * 32 * 32 * 4
    check_product(card, "32x32x(8|16).*sliced", "float32", shape, max_workspace=limit)


def test_the_epilogue_and_an_edited_start_apply_once(anywhere):
    a, b, c = (anywhere.integers(*x) for x in [(20, 9001), (9001, 24), (20, 24)])
    arrays = [anywhere.input(x, "float32") for x in (a, b, c)]
    plan = gemmgen.plan(gemmgen.gemm, *arrays, config=configs("sliced", gemmgen.gemm, *arrays)[0])
    fill = "%zeros = linalg.fill ins("
    text = plan.ir().replace(fill + "%zero", f"%five = arith.constant 5.0 : f32\n{fill}%five")
    anywhere.check(plan.with_ir(text)(*arrays, alpha=2), 2 * (a @ b + 5) + c)
    anywhere.check(plan(*arrays, alpha=0), c)


def test_groups_along_k(anywhere):
    a, b = anywhere.integers(20, 12000), anywhere.integers(12000, 24)
    arrays = *(anywhere.input(x, "float32") for x in (a, b)), anywhere.put(np.array([3, 11990]))
    d = gemmgen.gemm_ragged(*arrays, config=configs("sliced", gemmgen.gemm_ragged, *arrays)[0])
    anywhere.check(d, [a[:, :3] @ b[:3], a[:, 3:11990] @ b[3:11990]])


@pytest.mark.parametrize("deep", [0, 33, 69])
def test_one_long_sum_among_short_ones(anywhere, deep):
    """More problems than a warp scans at once. Two are cut, and the rest are finished at once."""
    sizes = [(1 + i % 5, 3, i % 4 * 9) for i in range(70)]
    sizes[deep], sizes[40], sizes[41] = (35, 40, 9001), (7, 9, 1500), (0, 9, 5000)
    function, arrays, options, outputs = calls.listed(
        anywhere, gemmgen.gemm_grouped, sizes, "float32"
    )
    config = configs("(cpu-48|32x32x(8|16)).*sliced", function, *arrays, **options)[0]
    function(*arrays, **options, config=config)
    calls.check(outputs)


def test_a_slices_depth_keeps_the_sums_inside_any_workspace(card):
    """The workspace ends at a fence. Tiles are too few for its places, as many, and too many."""
    for places, count in [(2, 1), (3, 2), (7, 3), (7, 7), (9, 14)]:
        sizes = [(9, 5, 140 + 900 * (i % 3 == 0) + 50 * i) for i in range(count)]
        call = calls.listed(card, gemmgen.gemm_grouped, sizes, "float32")
        function, arrays, options, outputs = call
        options["max_workspace"] = places * 32 * 32 * 4
        config = configs("32x32x(8|16).*sliced", function, *arrays, **options)[0]
        function(*arrays, **options, config=config)
        calls.check(outputs)


def test_few_ragged_rows_with_a_long_sum(anywhere):
    a, b, c = anywhere.integers(12, 9500), anywhere.integers(3, 9500, 24), anywhere.integers(12, 24)
    arrays = (
        anywhere.input(a),
        anywhere.input(b),
        anywhere.put(np.array([4, 4, 9])),
        anywhere.input(c),
    )
    config = configs("(cpu|staged).*sliced", gemmgen.gemm_ragged, *arrays)[0]
    product = np.concatenate([a[:4] @ b[0], a[4:9] @ b[2], np.zeros((3, 24))])
    anywhere.check(gemmgen.gemm_ragged(*arrays, config=config), product + c)
    anywhere.check(gemmgen.gemm_ragged(*arrays, config=config, alpha=0), c)


def test_hopper_slices_groups_along_k_and_applies_the_epilogue_once(hopper):
    a, b, c = (hopper.integers(*x) for x in [(20, 6000), (6000, 24), (2, 20, 24)])
    offsets = hopper.put(np.array([3, 5990]))
    arrays = hopper.input(a, transposed=True), hopper.input(b), offsets, hopper.input(c)
    config = configs("hopper.*sliced", gemmgen.gemm_ragged, *arrays)[0]
    d = gemmgen.gemm_ragged(*arrays, config=config)
    hopper.check(d, c + np.stack([a[:, :3] @ b[:3], a[:, 3:5990] @ b[3:5990]]))


def test_hopper_cuts_only_the_deep_tiles_of_a_table(hopper):
    sizes = [(16, 8, 72), (40, 24, 3000), (0, 8, 8), *[(8, 16, 8 * i) for i in range(6)]]
    function, arrays, options, outputs = calls.listed(hopper, gemmgen.gemm_grouped, sizes)
    function(*arrays, **options, config=configs("hopper.*sliced", function, *arrays, **options)[0])
    calls.check(outputs)


def test_the_sum_is_shared_with_the_same_bits_on_every_run(place):
    a, b = (place.random.standard_normal(x, np.float32) for x in [(33, 903168), (903168, 33)])
    arrays = place.put(a), place.put(b)
    free = gemmgen.plan(gemmgen.gemm, *arrays)
    assert "sliced" in str(free.config)
    for limit in (None, free.workspace_bytes // 2, 0):
        plan = gemmgen.plan(gemmgen.gemm, *arrays, max_workspace=limit)
        assert limit is None or plan.workspace_bytes <= limit
        first = place.get(plan(*arrays))
        np.testing.assert_allclose(
            first, a.astype(np.float64) @ b, atol=0.5 if limit == 0 else 0.05
        )
        place.check(plan(*arrays), first)


@pytest.mark.gpu
def test_a_row_of_more_bytes_than_32_bits_count(gpu):
    a = gpu.torch.zeros(2**29 + 5, device="cuda")
    a[[0, 1, 2**28, -1]] = 2
    assert gemmgen.gemm(a, a).item() == 16
