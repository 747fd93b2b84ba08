"""The CPU's table of register tiles, and the exact shapes of calls that repeat."""

from itertools import product

import numpy as np
import pytest

import gemmgen
from gemmgen.calls import lookup, machines, repeats
from gemmgen.targets.chip import chip_named, runs_on_host
from tests.support.fences import fenced_on_host
from tests.support.products import configs

SMALL = "cpu-small-256x256x256"
pytestmark = pytest.mark.skipif(not runs_on_host(chip_named("x86-64-v3")), reason="no masks")


def at_the_end_of_memory(values, order):
    array = fenced_on_host(2**21)[-values.nbytes :].view(values.dtype)
    array = array.reshape(values.shape, order=order)
    array[...] = values
    return array


@pytest.mark.parametrize(
    ("target", "dtype", "order"),
    [("x86-64-v3", "float64", "C"), ("x86-64-v3", "float32", "F"), ("x86-64-v4", "float32", "C")],
)
def test_every_register_tile_in_one_table(host, monkeypatch, target, dtype, order):
    if not runs_on_host(chip_named(target)):
        pytest.skip(f"this host cannot run {target}")
    monkeypatch.setattr(machines, "host_chip", lambda: chip_named(target))
    widths = [0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 71]
    shapes = [(m, n, (m + n) % 19) for m, n in product(range(10), widths)] + [(300, 259, 3)]
    a = [host.integers(m, k).astype(dtype) for m, _, k in shapes]
    b = [host.integers(k, n).astype(dtype, order) for _, n, k in shapes]
    b[-1] = at_the_end_of_memory(b[-1], order)
    config = SMALL if order == "C" else "cpu-small-256x64x128"
    for threads in (1, 3):
        padded = [np.full((m + 1, n + 1), 7, dtype) for m, n, _ in shapes]
        d = [x[:-1, :-1] for x in padded]
        with gemmgen.configure(threads=threads):
            gemmgen.gemm_grouped(a, b, d, out=d, alpha=2, beta=-1, config=config)
        for left, right, whole in zip(a, b, padded, strict=True):
            assert np.array_equal(whole[:-1, :-1], 2 * left @ right - 7)
            assert (whole[-1] == 7).all()
            assert (whole[:, -1] == 7).all()


@pytest.mark.parametrize("count", [16, 4000, 40_001])
def test_each_problem_is_taken_once_however_many_threads_share_a_table(count):
    """The columns are of each kind: constant, of 32 bits, and of 64 with or without gaps."""
    a, b, d = np.ones((3, count, 8, 8))
    rows = np.arange(count, dtype=np.int32) % 8 + 1
    depths = np.repeat(np.arange(count) % 5, 2)[::2]

    def table(x, *shape):
        addresses = x.ctypes.data + np.arange(count) * x.strides[0]
        return gemmgen.Pointers(addresses, "float64", shape, (8, 1))

    tables = table(a, rows, depths), table(b, depths, 8), table(d, rows, 8)
    for threads in (1, 2, 7):
        with gemmgen.configure(threads=threads):
            gemmgen.gemm_grouped(*tables, out=tables[2], config=SMALL)
    is_inside = np.arange(8)[:, None] < rows[:, None, None]
    assert (d == 1 + 3 * depths[:, None, None] * is_inside).all()


@pytest.fixture
def launched(monkeypatch):
    """The kernels of calls that are not warm. A thousand problems count as a repeat."""
    kernels, bound = [], repeats.counted
    monkeypatch.setattr(repeats, "PROBLEMS_THAT_REPAY_A_COMPILE", 1000)
    monkeypatch.setattr(repeats, "_tallies", {})
    monkeypatch.setattr(repeats, "_repeated", repeats.defaultdict(list))
    monkeypatch.setattr(lookup, "_planned", {})
    monkeypatch.setattr(
        "gemmgen.calls.launch.counted", lambda x, *rest: kernels.append(x) or bound(x, *rest)
    )
    lookup.forget_choices()
    yield kernels
    lookup.forget_choices()


def test_a_shape_that_repeats_gets_its_own_kernel_with_the_same_bits(launched):
    random = np.random.default_rng(0)
    a, b, c, bias = (random.normal(size=x) for x in [(90, 13, 9), (90, 9, 5), (90, 13, 5), 5])
    results = [gemmgen.gemm(a, b, c, alpha=0.3, beta=0.7, bias=bias) for _ in range(20)]
    assert len({x.tobytes() for x in results}) == 1
    assert np.allclose(results[0], 0.3 * a @ b + 0.7 * c + bias)
    general, exact = dict.fromkeys(launched)
    gemmgen.gemm(a[:70], b[:70], c[:70], alpha=0.3, beta=0.7, bias=bias)
    assert launched[-1] == exact
    gemmgen.gemm(a[:, :12], b, c[:, :12], alpha=0.3, beta=0.7, bias=bias)
    assert launched[-1] == general


def test_nothing_compiles_for_a_shape_that_repeats_within_a_planned_range(launched):
    a, b = np.ones((90, 13, 9)), np.ones((90, 9, 5))
    gemmgen.plan(gemmgen.gemm, gemmgen.Placeholder((90, range(12, 15), 9), "float64"), b)
    for _ in range(20):
        assert (gemmgen.gemm(a, b) == 9).all()
    assert repeats._repeated
    assert len(set(launched)) == 1


@pytest.mark.parametrize(
    ("a", "b", "family"),
    [((64, 1, 32, 32), (1, 64, 32, 32), "cpu-small"), ((32, 32), (20000, 32, 32), "cpu-tiny")],
)
def test_an_exact_kernel_is_passed_over_where_it_would_prefetch_only_the_cache(a, b, family):
    arrays = (np.empty(x, np.float32) for x in (a, b))
    assert str(configs("", gemmgen.gemm, *arrays, target="x86-64-v4")[0]).startswith(family)
