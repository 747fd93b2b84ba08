import numpy as np
import pytest

import gemmgen
from gemmgen import PROBLEM, Placeholder, Pointers, take
from tests.support.calls import added_up, picked
from tests.support.products import configs

STACK = np.ones((4, 3, 3), np.float32)
SKEWED = np.cumsum([2, 0, 41, 1, 0, 3, 17, 0])


def pinned(words, function, *arrays, **options):
    """Makes the call with the first candidate that has those words, and is sliced only if asked."""
    names = map(str, gemmgen.plan(function, *arrays, **options).candidates())
    is_sliced = "sliced" in words
    found = (
        x for x in names if all(y in x for y in words.split()) and ("sliced" in x) == is_sliced
    )
    return function(*arrays, config=next(found), **options)


def block_sparse(place, words, dtype, m, n, k, **layout):
    """The last two products are in no segment, and one picks no block."""
    a, b, c = (place.numbers(dtype, *x) for x in [(5, m, k), (4, k, n), (len(SKEWED), m, n)])
    i, j = (place.random.integers(0, len(x), SKEWED[-1] + 2) for x in (a, b))
    i[3], d = -1, place.output(c.shape, dtype, c)
    factors = (take(place.input(x, dtype, **layout), place.put(y)) for x, y in ((a, i), (b, j)))
    pinned(words, gemmgen.gemm, *factors, d.array, out=d.array, segments=place.put(SKEWED))
    d.check(added_up(picked(a, i) @ b[j], SKEWED) + c)


@pytest.mark.parametrize("words", ["cpu-48", "cpu-tiny", "cpu-1x"])
def test_a_block_sparse_product_on_the_cpu(host, words):
    block_sparse(host, words, "float64", 1 if words == "cpu-1x" else 7, 23, 9)


def test_threads_share_a_long_segment(host):
    with gemmgen.configure(threads=3):
        block_sparse(host, "cpu- sliced", "float32", 70, 60, 150)


@pytest.mark.parametrize("words", ["staged x8-2-1x1warps sliced", "tiny sliced"])
def test_a_block_sparse_product_on_a_card(card, words):
    block_sparse(card, words, "float64", 7, 5, 11)


@pytest.mark.parametrize("words", ["hopper", "hopper sliced"])
def test_tma_runs_on_through_a_segment(hopper, words):
    block_sparse(hopper, words, "float16", 24, 40, 72)


def test_steps_that_wait_in_registers(card):
    """On AMD all do, so no configuration is named for it."""
    words = "staged-32x32" if card.target.startswith("gfx") else "staged-32x32 buffered"
    block_sparse(card, words, "float16", 9, 20, 37, pitch=37)


def test_k_may_differ_within_a_group(anywhere):
    place, shapes = anywhere, [(5, 9), (3, 3), (40, 2)]
    ends, depths = np.array([3, 3, 6], np.int32), [20, 0, 3, 0, 35, 0]
    owners = np.repeat(range(3), np.diff(ends, prepend=0))
    a = [place.integers(shapes[x][0], k) for x, k in zip(owners, depths, strict=True)]
    b = [place.integers(k, shapes[x][1]) for x, k in zip(owners, depths, strict=True)]
    d, alpha = [place.output(x, "float32") for x in shapes], np.array([2, np.inf, -1], np.float32)
    gemmgen.gemm_grouped(
        *([place.input(x, "float32") for x in each] for each in (a, b)),
        out=[x.array for x in d],
        segments=place.put(ends),
        alpha=place.put(alpha),
        epilogue=lambda x, number: x + number,
        extras=(PROBLEM,),
    )
    d[0].check(2 * (a[0] @ b[0] + a[2] @ b[2]))
    d[1].check(np.ones((3, 3)))
    d[2].check(2 - a[4] @ b[4])


def test_results_are_made_for_each_segment(host):
    a, b, ends = host.integers(4, 2, 5), host.integers(4, 5, 3), np.array([1, 1, 4])
    expected = added_up(a @ b, ends)
    np.testing.assert_array_equal(gemmgen.gemm(a, b, segments=ends), expected)
    last = gemmgen.gemm(*(np.moveaxis(x, 0, -1) for x in (a, b)), segments=ends, batch_axis=-1)
    np.testing.assert_array_equal(np.moveaxis(last, -1, 0), expected)
    np.testing.assert_array_equal(gemmgen.gemm_array([*a], [*b], segments=ends), expected)
    made = gemmgen.gemm_grouped([a[0, :1], *a[1:]], [*b], segments=ends[1:])
    np.testing.assert_array_equal(np.vstack(made), np.vstack([expected[0, :1], expected[2]]))
    nothing = np.zeros(0, np.int64)
    empty = gemmgen.gemm(take(a, nothing), take(b, nothing), expected, segments=0 * ends)
    np.testing.assert_array_equal(empty, expected)


def test_a_card_clamps_segments_unless_they_are_checked(card):
    a, b, d = card.integers(4, 8, 8), card.integers(4, 8, 8), card.output((3, 8, 8))
    arrays = [Pointers.of(list(card.input(x))) for x in (a, b)]
    options = {"out": list(d.array), "segments": card.put(np.array([-3, 2, 2**40]))}
    gemmgen.gemm_array(*arrays, **options)
    d.check(added_up(a @ b, [0, 2, 4]))
    with pytest.raises(ValueError, match=r"segments\[0\] is -3"):
        gemmgen.gemm_array(*arrays, **options, check=True)


def test_the_host_refuses_wrong_ends_also_in_a_warm_call():
    ends, out = np.array([0, 0]), np.zeros_like(STACK[:2])
    gemmgen.gemm(STACK, STACK, out=out, segments=ends)
    ends[:] = 3, 5
    with pytest.raises(ValueError, match=r"segments\[1\] is 5, but there are 4 products"):
        gemmgen.gemm(STACK, STACK, out=out, segments=ends)
    assert not out.any()


UNEQUAL = [STACK[0], STACK[0, :2]], [*STACK[:2]]
MANY = np.broadcast_to(np.float32(0), (2**21, 1, 2**12))


@pytest.mark.parametrize(
    ("function", "arrays", "options", "message"),
    [
        (gemmgen.gemm, (STACK[0], STACK[0]), {}, "they need one batch axis"),
        (gemmgen.gemm, (STACK, STACK), {"out": 0 * STACK}, r"the product has shape \(2, 3, 3\)"),
        (gemmgen.gemm, (STACK, STACK), {"segments": np.array(4)}, "it must be 1-D"),
        (gemmgen.gemm, (STACK, STACK), {"counts": np.ones(4, int), "out": 0 * STACK}, "only one"),
        (gemmgen.gemm, (MANY, MANY.mT), {}, r"must be under 2\*\*33"),
        (gemmgen.gemm_ragged, (STACK[0], STACK[:1], np.array([3])), {}, "does not take"),
        (gemmgen.gemm_array, ([*STACK], [*STACK]), {"out": [*0 * STACK]}, "there are 2 problems"),
        (gemmgen.gemm_array, ([], []), {}, "it needs one at least"),
        (gemmgen.gemm_grouped, UNEQUAL, {"segments": np.array([2])}, "m is 3 in product 0, but 2"),
        (gemmgen.gemm_grouped, UNEQUAL, {"segments": np.array([0, 1])}, "segment 0 is empty"),
    ],
)
def test_what_is_refused(function, arrays, options, message):
    with pytest.raises(gemmgen.Error, match=message):
        function(*arrays, **{"segments": np.array([1, 4])} | options)


def test_large_blocks_on_the_cpu_are_not_read_again_for_each_block_of_registers():
    def default(side):
        blocks, ends = (
            Placeholder(*x) for x in [((9000, side, side), "float32"), ((300,), "int32")]
        )
        return str(configs("", gemmgen.gemm, blocks, blocks, segments=ends, target="x86-64-v4")[0])

    assert "tiny" in default(20)
    assert "tiny" not in default(60)
