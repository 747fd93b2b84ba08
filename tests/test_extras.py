"""Scales, extras and several outputs, in each batch mode."""

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, PROBLEM, ROW
from tests.support import references
from tests.support.products import configs, each_family

E4M3 = "float8_e4m3fn"


def places(x, row, column, problem):
    return x + row - 2 * column + 50 * problem


def powers_of_two(place, *shape):
    values = 2.0 ** place.integers(*shape)
    return values, place.input(values, "float32")


@pytest.mark.parametrize(
    "shapes", [[(), (2, 3), (1,)], [(2, 3, 24, 1), (3, 1, 40), (24, 1)], [(2, 3), (1, 1), (1, 40)]]
)
def test_scales_of_a_strided_batch(anywhere, shapes):
    a, b = anywhere.integers(2, 3, 24, 16), anywhere.integers(3, 16, 40)
    values, arrays = zip(*(powers_of_two(anywhere, *shape) for shape in shapes), strict=True)
    first, second, last = (x[..., None, None] if x.shape == (2, 3) else x for x in values)
    d = gemmgen.gemm(
        anywhere.input(a, E4M3),
        anywhere.input(b, E4M3, transposed=True),
        bias=anywhere.input(np.ones(40)),
        **dict(zip(["scale_a", "scale_b", "scale_d"], arrays, strict=True)),
    )
    anywhere.check(d, (first * second * (a @ b) + 1) * last)


def test_scales_of_experts(anywhere):
    sizes = [70, 0, 131, 9]
    a, b = anywhere.integers(215, 144), anywhere.integers(4, 144, 136)
    (rows, scale_a), (columns, scale_b), (each, scale_d) = (
        powers_of_two(anywhere, *shape) for shape in [(215, 1), (4, 1, 136), (4,)]
    )
    product, groups = references.ragged(a[:210], b, sizes)
    expected = np.pad(
        product * rows[:210] * (columns[:, 0] * each[:, None])[groups], [(0, 5), (0, 0)]
    )
    arrays = anywhere.input(a, E4M3), anywhere.input(b, E4M3, transposed=True)
    arrays += (anywhere.put(np.cumsum(sizes)),)
    options = {"scale_a": scale_a, "scale_b": scale_b, "scale_d": scale_d}
    for config in each_family(gemmgen.gemm_ragged, *arrays, **options):
        d = anywhere.output((215, 136), "bfloat16")
        gemmgen.gemm_ragged(*arrays, out=d.array, config=config, **options)
        d.check(expected)


def test_a_scale_is_ignored_with_the_product(anywhere):
    a, b = anywhere.input(np.ones((4, 0))), anywhere.input(np.ones((0, 8)))
    d = gemmgen.gemm(a, b, scale_a=np.inf, scale_b=np.nan, bias=anywhere.input(np.ones(8)))
    anywhere.check(d, np.ones((4, 8)))


@pytest.mark.parametrize("split", ["m", "n", "k"])
def test_indices_are_those_of_a_ragged_result(anywhere, split):
    sizes, ends = [24, 0, 48], anywhere.put(np.array([24, 24, 72]))
    shapes = {"m": [(72, 8), (3, 8, 72)], "n": [(3, 72, 8), (8, 72)], "k": [(72, 72)] * 2}[split]
    a, b = (anywhere.integers(*shape) for shape in shapes)
    own = anywhere.integers(3, 1, 72)
    if split == "k":
        product = np.stack([a[:, :24] @ b[:24], a[:, :0] @ b[:0], a[:, 24:] @ b[24:]])
        problems, owns = np.arange(3)[:, None, None], own
    else:
        product, groups = references.ragged(a, b, sizes, split)
        problems = groups[:, None] if split == "m" else groups
        owns = own[problems, 0, np.arange(72)]
    whole = anywhere.integers(*product.shape)
    arrays = (
        anywhere.input(a, transposed=split == "k"),
        anywhere.input(b, transposed=split == "n"),
        ends,
    )
    options = {
        "epilogue": lambda x, y, z, *indices: places(x, *indices) * y + z,
        "extras": (anywhere.input(own), anywhere.input(whole), ROW, COLUMN, PROBLEM),
    }
    expected = places(product, *np.ogrid[:72, :72], problems) * owns + whole
    for config in each_family(gemmgen.gemm_ragged, *arrays, **options):
        anywhere.check(gemmgen.gemm_ragged(*arrays, config=config, **options), expected)


@pytest.mark.parametrize("function", [gemmgen.gemm_array, gemmgen.gemm_grouped])
def test_lists(anywhere, function):
    sizes = [(24, 40)] * 3 if function is gemmgen.gemm_array else [(24, 40), (1, 8), (70, 136)]
    a, b = (
        [anywhere.integers(m, 16) for m, _ in sizes],
        [anywhere.integers(16, n) for _, n in sizes],
    )
    rows = [powers_of_two(anywhere, m, 1) for m, _ in sizes]
    whole, columns = ([anywhere.integers(*x[i:]) for x in sizes] for i in (0, 1))
    singles, each = anywhere.integers(3), anywhere.integers(3, 1, 1)

    def listed(values):
        return [anywhere.input(x) for x in values]

    def epilogue(x, whole, columns, single, each, *indices):
        return places(x, *indices) + whole * columns, x * single + each

    extras = gemmgen.Pointers.of(listed(whole)), listed(columns), listed(singles)
    options = {
        "scale_a": gemmgen.Pointers.of([array for _, array in rows]),
        "epilogue": epilogue,
        "extras": (*extras, anywhere.input(each), ROW, COLUMN, PROBLEM),
        "out_dtype": (None, "float32"),
    }
    for config in each_family(function, listed(a), listed(b), **options):
        results = function(listed(a), listed(b), config=config, check=True, **options)
        for i, (m, n) in enumerate(sizes):
            given = whole[i], columns[i], singles[i], each[i], *np.ogrid[:m, :n], i
            for actual, wanted in zip(
                results, epilogue(rows[i][0] * (a[i] @ b[i]), *given), strict=True
            ):
                anywhere.check(actual[i], wanted)


@pytest.mark.parametrize("transposed", [False, True])
def test_outputs_of_their_own_types_and_layouts(anywhere, transposed):
    """Past the last offset, the first has C and the others zeros."""
    sizes, dtypes = [70, 67], ["bfloat16", "float32", E4M3]
    a, b, c = anywhere.integers(140, 16), anywhere.integers(2, 16, 144), anywhere.integers(140, 144)
    x = np.pad(references.ragged(a[:137], b, sizes)[0] + c[:137], [(0, 3), (0, 0)])
    arrays = anywhere.input(a, "bfloat16"), anywhere.input(b, "bfloat16")
    arrays += (anywhere.put(np.cumsum(sizes)),)
    options = {"epilogue": lambda x: (x, x * x, -x), "scale_d": (None, 0.5, 4)}

    def outputs():
        first = anywhere.output(c.shape, dtypes[0], values=c)
        return [first, *(anywhere.output(c.shape, y, transposed=transposed) for y in dtypes[1:])]

    out = tuple(y.array for y in outputs())
    for config in each_family(gemmgen.gemm_ragged, *arrays, out[0], out=out, **options):
        stored = outputs()
        out = tuple(y.array for y in stored)
        gemmgen.gemm_ragged(*arrays, out[0], out=out, config=config, **options)
        for d, expected in zip(
            stored, [np.vstack([x[:137], c[137:]]), x * x / 2, -4 * x], strict=True
        ):
            d.check(expected)


@pytest.mark.parametrize("batch_axis", [0, -1])
def test_tiny(anywhere, batch_axis):
    """An extra broadcasts against the result as it is returned."""
    a, b, whole = anywhere.integers(3, 70, 4, 4)
    each = anywhere.integers(70, 1, 1)

    def moved(x):
        return np.moveaxis(x, 0, batch_axis)

    def given(x):
        return anywhere.put(np.ascontiguousarray(moved(x), anywhere.dtype))

    def epilogue(x, whole, each, *indices):
        return places(x, *indices), x * each + whole

    options = {
        "epilogue": epilogue,
        "extras": (
            given(whole),
            given(each)[0, 0] if batch_axis else given(each),
            ROW,
            COLUMN,
            PROBLEM,
        ),
        "batch_axis": batch_axis,
    }
    problems, *indices = np.ogrid[:70, :4, :4]
    for config in configs("tiny", gemmgen.gemm, given(a), given(b), **options)[:2]:
        results = gemmgen.gemm(given(a), given(b), config=config, **options)
        for actual, wanted in zip(
            results, epilogue(a @ b, whole, each, *indices, problems), strict=True
        ):
            anywhere.check(actual, moved(wanted))


def test_an_activation_comes_before_the_epilogue_and_scale_d_after(host):
    a, b = host.integers(2, 8, 8).astype(np.float32)
    (d,) = gemmgen.gemm(a, b, activation="relu", epilogue=lambda x: (1 - x,), scale_d=(3,))
    host.check(d, (1 - np.maximum(a @ b, 0)) * 3)
