"""Calls of every kind, for the tests that do one thing to them all."""

from functools import partial

import numpy as np

import gemmgen
from gemmgen import COLUMN, ROW, Pointers
from tests.support.places import unset


def strided(place, dtype, batch, m, n, k, layouts=({}, {}, {})):
    a, b = place.numbers(dtype, *batch, m, k), place.numbers(dtype, *batch, k, n)
    arrays = place.input(a, dtype, **layouts[0]), place.input(b, dtype, **layouts[1])
    return arrays, place.output((*batch, m, n), dtype, **layouts[2]), a @ b


def plain(place):
    arrays, d, expected = strided(place, place.dtype, (3,), 200, 264, 136)
    return gemmgen.gemm, arrays, {"out": d.array, "alpha": 0.5}, [(d, expected / 2)]


def unaligned(place):
    layouts = {"pitch": 131, "shift": 1}, {"transposed": True, "pitch": 133}, {"pitch": 401}
    arrays, d, expected = strided(place, place.dtype, (2,), 700, 399, 129, layouts)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def long_sum(place):
    arrays, d, expected = strided(place, "float32", (), 9, 17, 60_000)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def tiny(place):
    layouts = {"pitch": 3}, {"pitch": 5}, {"pitch": 5}
    arrays, d, expected = strided(place, "float64", (2000,), 4, 5, 3, layouts)
    return gemmgen.gemm, arrays, {"out": d.array}, [(d, expected)]


def two_batch_axes(place):
    a, b = place.numbers("complex64", 3, 1, 20, 9), place.numbers("complex64", 2, 9, 30)
    arrays = place.input(a, "complex64"), place.input(b, "complex64", strides=(700, 2, 20))
    d = place.output((3, 2, 20, 30), "complex64", transposed=True)
    options = {"out": d.array, "alpha": 1 - 2j, "conj_b": True}
    return gemmgen.gemm, arrays, options, [(d, (1 - 2j) * a @ b.conj())]


def integers(place):
    a, b, c = place.integers(40, 64), place.integers(64, 48), place.integers(48)
    arrays = (
        place.input(a, "int8"),
        place.input(b, "int8", transposed=True),
        place.input(c, "int32"),
    )
    d = place.output((40, 48), "int32")
    return gemmgen.gemm, arrays, {"out": d.array, "alpha": 3, "beta": -2}, [(d, 3 * a @ b - 2 * c)]


def vector(place):
    a, b, bias = place.integers(5, 70, 40), place.integers(40), place.integers(70)
    d = place.output((5, 70))
    options = {"out": d.array, "bias": place.input(bias), "activation": "relu"}
    return (
        gemmgen.gemm,
        (place.input(a), place.input(b)),
        options,
        [(d, np.maximum(a @ b + bias, 0))],
    )


def epilogue(place):
    arrays, _, product = strided(place, place.dtype, (2,), 72, 96, 32)
    extra, scale = place.integers(72, 1), np.array([2.0, 0.5])
    d, e = place.output((2, 72, 48)), place.output((2, 72, 48), "float32")
    options = {
        "out": (d.array, e.array),
        "gate": "halves",
        "scale_a": place.input(scale, "float32"),
        "epilogue": lambda gate, up, x, i, j, y: (np.where(i > j, gate, x * y), up + 0.25),
        "extras": (place.input(extra), ROW, COLUMN, 2.0),
    }
    gate, up = np.split(product * scale[:, None, None], 2, axis=-1)
    is_below = np.arange(72)[:, None] > np.arange(48)
    return gemmgen.gemm, arrays, options, [(d, np.where(is_below, gate, 2 * extra)), (e, up + 0.25)]


def listed(place, function, sizes, dtype=None, **options):
    put, output = (partial(x, dtype=dtype) for x in (place.input, place.output))
    a, b = [place.integers(m, k) for m, _, k in sizes], [place.integers(k, n) for _, n, k in sizes]
    bias, d = [place.integers(n) for _, n, _ in sizes], [output((m, n)) for m, n, _ in sizes]
    arrays = Pointers.of([put(x) for x in a]), [put(x, transposed=True) for x in b]
    options |= {"out": [x.array for x in d], "bias": [put(x) for x in bias]}
    expected = [x @ y + z for x, y, z in zip(a, b, bias, strict=True)]
    return function, arrays, options, list(zip(d, expected, strict=True))


def array(place):
    return listed(place, gemmgen.gemm_array, [(264, 136, 200)] * 5)


def grouped(place):
    return listed(
        place, gemmgen.gemm_grouped, [(300, 264, 136), (0, 8, 8), (520, 128, 72), (9, 16, 0)]
    )


def uneven(place):
    return listed(
        place, gemmgen.gemm_grouped, [(30, 21, 13), (1, 7, 33), (52, 1, 5)], max_workspace=0
    )


def ragged_rows(place):
    a, b, ends = place.integers(400, 72), place.integers(3, 72, 136), [130, 130, 390]
    d, expected = place.output((400, 136)), np.zeros((400, 136))
    expected[:130], expected[130:390] = a[:130] @ b[0], a[130:390] @ b[2]
    arrays = place.input(a), place.input(b), place.put(np.array(ends, np.int32))
    return gemmgen.gemm_ragged, arrays, {"out": d.array}, [(d, expected)]


def ragged_sums(place):
    a, b, d = place.integers(136, 300), place.integers(300, 72), place.output((2, 136, 72))
    arrays = place.input(a, transposed=True), place.input(b), place.put(np.array([77, 300]))
    expected = np.stack([a[:, :77] @ b[:77], a[:, 77:] @ b[77:]])
    return gemmgen.gemm_ragged, arrays, {"out": d.array}, [(d, expected)]


def taken(place, values, index, dtype=None, index_type=np.int32, **layout):
    """The operand, and the values that it stands for. Rows that are not picked hold NaN."""
    index = np.asarray(index, index_type)
    is_used = np.isin(np.arange(len(values)), index).reshape(-1, *[1] * (values.ndim - 1))
    source = place.input(np.where(is_used, values, unset(dtype or place.dtype)), dtype, **layout)
    return gemmgen.take(source, place.put(index)), picked(values, index)


def picked(values, index):
    return np.concatenate([values, 0 * values[:1]])[index]


def scattered(stored, index, values):
    """What a taken output's memory must then hold."""
    expected, index = stored.initial.astype(np.result_type(values, np.float64)), np.asarray(index)
    expected[index[index >= 0]] = values[index >= 0]
    return expected


def some_rows(place, rows, count):
    """Repeated ones, and -1, but not the first, which a kernel reads in place of none."""
    index = place.random.integers(1, rows, count)
    return np.where(np.arange(count) % 7 == 3, -1, index)


def taken_rows(place):
    a, rows = taken(place, place.integers(50, 72), some_rows(place, 50, 300))
    b, experts = taken(place, place.integers(5, 72, 136), [4, 1, 2], index_type=np.int64)
    scale, factors = taken(place, place.integers(9, 1), some_rows(place, 9, 300), "float32")
    order = np.where(np.arange(300) % 9 == 4, -1, place.random.permutation(310)[:300])
    d, expected = place.output((310, 136)), np.zeros((300, 136))
    expected[:130], expected[130:290] = rows[:130] @ experts[0], rows[130:290] @ experts[2]
    options = {"out": gemmgen.take(d.array, place.put(order)), "scale_a": scale}
    arrays = a, b, place.put(np.array([130, 130, 290], np.int32))
    return gemmgen.gemm_ragged, arrays, options, [(d, scattered(d, order, expected * factors))]


def taken_depths(place):
    b, rows = taken(place, place.integers(40, 72), some_rows(place, 40, 300))
    a, d = place.integers(136, 300), place.output((2, 136, 72))
    arrays = place.input(a, transposed=True), b, place.put(np.array([77, 300]))
    expected = np.stack([a[:, :77] @ rows[:77], a[:, 77:] @ rows[77:]])
    return gemmgen.gemm_ragged, arrays, {"out": d.array}, [(d, expected)]


def counted(place):
    a, counts = place.integers(4, 150, 72), np.array([70, 0, 150, 3], np.int32)
    b, experts = taken(place, place.integers(3, 72, 136), [2, 1, -1, 2])
    bias, biases = taken(place, place.integers(3, 1, 136), [-1, 1, 1, 2])
    d, is_counted = place.output((4, 150, 136)), np.arange(150)[:, None] < counts[:, None, None]
    options = {"out": d.array, "counts": place.put(counts), "bias": bias}
    arrays = place.input(np.where(is_counted, a, np.nan)), b
    return gemmgen.gemm, arrays, options, [(d, np.where(is_counted, a @ experts + biases, np.nan))]


def added_up(products, ends):
    return np.stack([x.sum(0) for x in np.split(products, ends)[:-1]])


def block_sparse(place):
    ends = np.array([3, 3, 20], np.int32)
    (a, left), (b, right) = (
        taken(place, place.integers(4, *x), place.random.integers(-1, 4, 21))
        for x in [(24, 72), (72, 40)]
    )
    d = place.output((3, 24, 40))
    options = {"out": d.array, "segments": place.put(ends)}
    return gemmgen.gemm, (a, b), options, [(d, added_up(left @ right, ends))]


def segments_of_groups(place):
    sizes = [(9, 24, 40), (9, 24, 8), (70, 8, 16)]
    a, b = [place.integers(m, k) for m, _, k in sizes], [place.integers(k, n) for _, n, k in sizes]
    d = [place.output(x) for x in [(9, 24), (5, 16), (70, 8)]]
    arrays = [*map(place.input, a)], [*map(place.input, b)]
    options = {"out": [x.array for x in d], "segments": place.put(np.array([2, 2, 3]))}
    expected = a[0] @ b[0] + a[1] @ b[1], np.zeros((5, 16)), a[2] @ b[2]
    return gemmgen.gemm_grouped, arrays, options, list(zip(d, expected, strict=True))


def reduced(place):
    (a, b, ends), _, ((d, whole),) = ragged_rows(place)[1:]
    rows, columns, largest = (place.output(x, "float32") for x in [(400,), (3, 136), ()])
    options = {
        "out": tuple(x.array for x in (d, rows, columns, largest)),
        "epilogue": lambda x: (x, x.sum(-1), x.sum(-2), abs(x).max()),
    }
    sums = np.stack([whole[:130].sum(0), 0 * whole[0], whole[130:].sum(0)])
    outputs = [(d, whole), (rows, whole.sum(1)), (columns, sums), (largest, abs(whole).max())]
    return gemmgen.gemm_ragged, (a, b, ends), options, outputs


def reduced_groups(place):
    sizes = [(70, 24, 16), (9, 136, 8)]
    function, arrays, options, outputs = listed(place, gemmgen.gemm_grouped, sizes)
    columns, total = (
        [place.output((n,), "float32") for _, n, _ in sizes],
        place.output((), "float32"),
    )
    options["out"] = options["out"], [x.array for x in columns], total.array
    options["epilogue"] = lambda x: (x, x.max(-2), x.sum())
    maxima = [(x, whole.max(0)) for x, (_, whole) in zip(columns, outputs, strict=True)]
    return function, arrays, options, [*outputs, *maxima, (total, sum(x.sum() for _, x in outputs))]


CALLS = [plain, unaligned, long_sum, tiny, two_batch_axes, integers, vector, epilogue]
CALLS += [array, grouped, uneven, ragged_rows, ragged_sums, taken_rows, taken_depths]
CALLS += [counted, block_sparse, segments_of_groups, reduced, reduced_groups]
"""Given a place: a function, its arrays and options, and what each output must then be."""


def check(outputs):
    for stored, expected in outputs:
        stored.check(expected)
