import numpy as np
import pytest

import gemmgen


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab", "abd", "d"])
@pytest.mark.parametrize("which", ["dtype", "other_dtype"])
def test_every_transpose(place, which, transposed):
    dtype = getattr(place, which)
    a, b = place.integers(3, 136, 333), place.integers(3, 333, 280)
    d = place.output((3, 136, 280), dtype, transposed="d" in transposed)
    left = place.input(a, dtype, transposed="a" in transposed)
    right = place.input(b, dtype, transposed="b" in transposed)
    assert gemmgen.gemm(left, right, out=d.array) is d.array
    d.check(a @ b)


@pytest.mark.parametrize(("transposed", "n"), [("b", 536), ("a", 536), ("b", 531)])
def test_every_candidate(place, transposed, n):
    """Enough tiles that each worker takes several, with an edge along every axis."""
    a, b = place.integers(41, 601, 300), place.integers(41, 300, n)
    left = place.input(a, transposed="a" in transposed)
    right = place.input(b, transposed="b" in transposed)
    expected = a @ b
    candidates = gemmgen.plan(
        gemmgen.gemm, left, right, out=place.output(expected.shape).array
    ).candidates()
    assert len(candidates) > 1
    for config in candidates:
        d = place.output(expected.shape)
        gemmgen.gemm(left, right, out=d.array, config=config)
        d.check(expected)


def test_sizes_around_every_edge(place):
    sizes = [1, 2, 5, 6, 7, 8, 15, 16, 17, 63, 64, 65, 127, 129, 257]
    for m, n, k in [(2, 4, 3), (1, 1, 1), *place.random.choice(sizes, (40, 3)).tolist()]:
        a, b, d = place.integers(2, m, k), place.integers(2, k, n), place.output((2, m, n))
        gemmgen.gemm(place.input(a), place.input(b), out=d.array)
        d.check(a @ b)


def test_padding_after_odd_n_is_untouched(place):
    a, b = place.integers(70, 129), place.integers(129, 219)
    d = place.output((70, 219), "float16", pitch=240)
    gemmgen.gemm(place.input(a, "float16"), place.input(b, "float16"), out=d.array)
    d.check(a @ b)


def test_output_at_any_alignment(place):
    a, b = place.integers(2, 70, 64), place.integers(2, 64, 72)
    d = place.output((2, 70, 72), pitch=73, shift=1)
    gemmgen.gemm(place.input(a), place.input(b), out=d.array)
    d.check(a @ b)


@pytest.mark.parametrize(
    ("in_a", "in_b"),
    [
        ((24, 16), (16, 8)),
        ((16,), (16, 8)),
        ((3, 24, 16), (16,)),
        ((16,), (16,)),
        ((24, 16), (3, 16, 8)),
        ((2, 3, 24, 16), (2, 3, 16, 8)),
        ((2, 1, 3, 24, 16), (1, 16, 8)),
    ],
)
def test_ranks_follow_matmul(place, in_a, in_b):
    a, b = place.integers(*in_a), place.integers(*in_b)
    place.check(gemmgen.gemm(place.input(a), place.input(b)), a @ b)


def test_stride_zero(place):
    ones = place.input(np.ones((1, 32, 32)))
    place.check(gemmgen.gemm(ones, place.input(np.ones((32, 32, 32)))), np.full((32, 32, 32), 32))
    a, b = np.broadcast_to(place.integers(32), (40, 32)), place.integers(32, 8)
    place.check(gemmgen.gemm(place.input(a, strides=(0, 1)), place.input(b)), a @ b)


@pytest.mark.parametrize("batch", [65535, 65536, 65537])
def test_batches_past_the_grid_limits(place, batch):
    a = np.broadcast_to(np.arange(batch)[:, None, None] % 251, (batch, 16, 8))
    d = gemmgen.gemm(place.input(a, pitch=8), place.input(np.ones((batch, 8, 16)), pitch=16))
    place.check(d, np.broadcast_to(8 * a[..., :1], (batch, 16, 16)))


@pytest.mark.parametrize("shape", [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_products_succeed(place, shape):
    batch, m, n = shape
    a, b = place.integers(batch, m, 8), place.integers(batch, 8, n)
    place.check(gemmgen.gemm(place.input(a), place.input(b)), a @ b)


def test_float32_is_strict(anywhere):
    a, b = (anywhere.input(x, "float32") for x in (np.eye(128), np.full((128, 128), 2049)))
    anywhere.check(gemmgen.gemm(a, b), np.full((128, 128), 2049))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [8, 300])
def test_subnormal_numbers_are_kept(place, dtype, size):
    tiny = np.full((size, size), 3 * np.finfo(dtype).smallest_subnormal, dtype)
    d = gemmgen.gemm(place.put(np.eye(size, dtype=dtype)), place.put(tiny))
    assert (place.get(d).view(np.uint8) == tiny.view(np.uint8)).all()


@pytest.mark.parametrize("where", ["host", "lanes"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_negative_and_non_unit_strides(request, where, dtype):
    """PyTorch has no negative strides."""
    place = request.getfixturevalue(where)
    a, b = (place.put(place.integers(*x).astype(dtype)) for x in [(3, 40, 70), (3, 35, 90)])
    for left, right in [
        (a[::-1, ::-1, ::2], b[:, ::-1, ::-3]),
        (a[:, ::-1, :35], b[::-1, ::-1, :30]),
    ]:
        memory = place.put(np.full((3, 40, 90), -77, dtype))
        out = memory[:, ::-1, ::3]
        gemmgen.gemm(left, right, out=out)
        place.check(out, left @ right)
        assert (np.delete(memory, np.s_[::3], axis=2) == -77).all()


def test_elements_at_any_byte(host):
    records = np.zeros((3, 20), [("tag", "u1"), ("row", "f4", 20)])
    a, b, out = records["row"]
    a[...], b[...] = host.integers(2, 20, 20)
    gemmgen.gemm(a, b, out=out)
    host.check(out, a @ b)
    assert not records["tag"].any()


def test_the_same_bits_on_every_run(place):
    a, b = (place.input(place.random.standard_normal((5, 520, 520))) for _ in range(2))
    place.check(gemmgen.gemm(a, b), place.get(gemmgen.gemm(a, b)))
