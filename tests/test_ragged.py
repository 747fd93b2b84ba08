from itertools import pairwise

import numpy as np
import pytest

import gemmgen

SIZES = [162, 0, 577, 46, 0, 1, 83]


def offsets(place, ends, dtype=np.int32):
    return place.put(np.array(ends, dtype))


def operands(place, split, groups, total, others=(72, 136)):
    x, y = others
    shapes = {
        "m": [(total, x), (groups, x, y)],
        "n": [(groups, y, x), (x, total)],
        "k": [(x, total), (total, y)],
    }
    return [place.integers(*shape) for shape in shapes[split]]


def product(split, a, b, ends):
    ranges = [slice(*pair) for pair in pairwise([0, *ends])]
    if split == "k":
        return np.array([a[:, cut] @ b[cut] for cut in ranges])
    if split == "n":
        return product("m", b.T, a.mT, ends).T
    result = np.zeros((len(a), b.shape[-1]))
    for cut, weights in zip(ranges, b, strict=True):
        result[cut] = a[cut] @ weights
    return result


def run(place, split, a, b, ends, transposed=None, **options):
    """Unless told otherwise, no factor is contiguous along the axis that is cut."""
    transposed = {"m": "", "n": "b", "k": "a"}[split] if transposed is None else transposed
    shape = (len(ends),) * (split == "k") + (a.shape[-2], b.shape[-1])
    d = place.output(shape, transposed="d" in transposed)
    left, right = (
        place.input(a, transposed="a" in transposed),
        place.input(b, transposed="b" in transposed),
    )
    gemmgen.gemm_ragged(left, right, offsets(place, ends), out=d.array, **options)
    return d


@pytest.mark.parametrize(
    ("split", "transposed"),
    [("m", ""), ("m", "b"), ("m", "bd"), ("n", "b"), ("n", "abd"), ("k", "a"), ("k", "ad")],
)
def test_each_split(place, split, transposed):
    ends = np.cumsum(SIZES)
    a, b = operands(place, split, len(ends), ends[-1] + 19)
    run(place, split, a, b, ends, transposed).check(product(split, a, b, ends))


@pytest.mark.parametrize(("split", "transposed"), [("m", "a"), ("n", ""), ("k", "b")])
def test_factors_contiguous_along_the_split(anywhere, split, transposed):
    ends = np.cumsum(SIZES)
    a, b = operands(anywhere, split, len(ends), ends[-1])
    run(anywhere, split, a, b, ends, transposed).check(product(split, a, b, ends))


@pytest.mark.parametrize(("split", "transposed"), [("m", "b"), ("k", "a")])
def test_every_candidate(place, split, transposed):
    ends = np.cumsum(place.random.integers(0, 300, 70))
    a, b = operands(place, split, len(ends), ends[-1], (200, 520))
    expected = product(split, a, b, ends)
    left, right = place.input(a, transposed=split == "k"), place.input(b, transposed=split == "m")
    for config in gemmgen.plan(gemmgen.gemm_ragged, left, right, offsets(place, ends)).candidates():
        run(place, split, a, b, ends, transposed, config=config).check(expected)


@pytest.mark.parametrize("split", ["m", "k"])
@pytest.mark.parametrize("sizes", [[162, 0, 2577, 446, 0, 83], [0] * 6, [0, 64] * 150], ids=len)
def test_empty_groups(anywhere, split, sizes):
    ends = np.cumsum(sizes)
    a, b = operands(anywhere, split, len(ends), ends[-1], (16, 24))
    expected = product(split, a, b, ends)
    run(anywhere, split, a, b, ends).check(expected)
    c = anywhere.integers(*expected.shape)
    run(anywhere, split, a, b, ends, c=anywhere.input(c)).check(expected + c)


def test_no_groups(anywhere):
    run(anywhere, "m", anywhere.integers(9, 8), anywhere.integers(0, 8, 8), []).check(
        np.zeros((9, 8))
    )


def test_input_past_the_last_offset_has_no_effect(anywhere):
    a, b, ends = anywhere.integers(16, 8), anywhere.integers(3, 8, 8), [3, 3, 7]
    a[7:] = np.nan
    expected = product("m", a, b, ends)
    assert np.isfinite(expected).all()
    run(anywhere, "m", a, b, ends).check(expected)
    run(anywhere, "k", a.T, a, ends).check(product("k", a.T, a, ends))


@pytest.mark.parametrize("in_place", [False, True])
def test_output_past_the_last_offset_is_c_with_no_epilogue(anywhere, in_place):
    a, b, c, ends = (
        anywhere.integers(16, 8),
        anywhere.integers(3, 8, 8),
        anywhere.integers(16, 8),
        [3, 3, 7],
    )
    expected = np.maximum(product("m", a, b, ends) + 2 * c + 1, 0)
    expected[7:] = c[7:]
    d = anywhere.output(c.shape, values=c if in_place else np.nan)
    gemmgen.gemm_ragged(
        anywhere.input(a),
        anywhere.input(b),
        offsets(anywhere, ends),
        d.array if in_place else anywhere.input(c),
        out=d.array,
        beta=2,
        bias=anywhere.input(np.ones(8)),
        activation="relu",
    )
    d.check(expected)


def test_a_neighbours_nan_stays_there(anywhere):
    a, b = operands(anywhere, "k", 2, 16, (8, 8))
    a[:, 5:], b[5:] = np.nan, np.nan
    expected = product("k", a, b, [5, 16])
    assert np.isfinite(expected[0]).all()
    run(anywhere, "k", a, b, [5, 16]).check(expected)


@pytest.mark.parametrize("as_list", [False, True])
def test_bias_for_each_expert(anywhere, as_list):
    bias = np.broadcast_to(10.0 * np.arange(3)[:, None], (3, 8))
    given = [anywhere.input(x) for x in bias] if as_list else anywhere.input(bias)
    d = run(anywhere, "m", np.ones((5, 8)), np.ones((3, 8, 8)), [2, 2, 5], bias=given)
    d.check(np.broadcast_to(np.array([8, 8, 28, 28, 28])[:, None], (5, 8)))


def test_a_cards_offsets_are_clamped(card):
    given = [-4, 10, 3, *[12] * 40, 5, 2**40, 20]
    clamped = np.maximum.accumulate(np.clip(given, 0, 30))
    a, b = operands(card, "m", len(given), 30, (8, 8))
    d = gemmgen.gemm_ragged(card.input(a), card.input(b), offsets(card, given, np.int64))
    card.check(d, product("m", a, b, clamped))


@pytest.mark.gpu
def test_offsets_past_32_bits(gpu):
    torch = gpu.torch
    weights = torch.empty((64, 4096, 14336), dtype=torch.bfloat16, device="cuda")
    a, b = gpu.integers(1, 4096), gpu.integers(4096, 14336)
    weights[-1] = gpu.input(b, "bfloat16")
    d = gemmgen.gemm_ragged(gpu.input(a, "bfloat16"), weights, offsets(gpu, [0] * 63 + [1]))
    gpu.check(d, a @ b)


def test_unsigned_offsets_are_told_which_types_to_have():
    a, b = np.ones((4, 4), np.float32), np.ones((2, 4, 4), np.float32)
    with pytest.raises(TypeError, match=r"offsets has type uint32, .* to int32 or int64$"):
        gemmgen.gemm_ragged(a, b, np.array([2, 4], np.uint32))
