import gc
import weakref

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from gemmgen.arrays.pointers import table_of


def problems(place, shapes):
    a = [place.integers(m, k) for m, n, k in shapes]
    b = [place.integers(k, n) for m, n, k in shapes]
    return a, b, [x @ y for x, y in zip(a, b, strict=True)]


def inputs(place, matrices, **layout):
    return [place.input(x, **layout) for x in matrices]


def addresses(place, arrays):
    return place.put(np.array([place.address(x) for x in arrays], np.int64))


def check_all(outputs, expected):
    for output, values in zip(outputs, expected, strict=True):
        output.check(values)


@pytest.mark.parametrize("function", [gemmgen.gemm_array, gemmgen.gemm_grouped])
def test_lists_give_a_list(place, function):
    a, b, expected = problems(place, [(70, 40, 24)] * 3)
    results = function(inputs(place, a), tuple(inputs(place, b)))
    assert isinstance(results, list)
    for result, values in zip(results, expected, strict=True):
        place.check(result, values)


@pytest.mark.parametrize("transposed", ["", "a", "b", "abd"])
@pytest.mark.parametrize("step", [1, 8])
def test_grouped_sizes_and_transposes(place, transposed, step):
    shapes = [(0, 8, 8), (8, 0, 8), (16, 24, 0), (step,) * 3, (520, 264, 328)]
    shapes += (place.random.integers(1, 200 // step, (70, 3)) * step).tolist()
    a, b, expected = problems(place, shapes)
    d = [place.output(x.shape, transposed="d" in transposed) for x in expected]
    gemmgen.gemm_grouped(
        inputs(place, a, transposed="a" in transposed),
        inputs(place, b, transposed="b" in transposed),
        out=[x.array for x in d],
    )
    check_all(d, expected)


def test_every_candidate(place):
    shapes = (place.random.integers(0, 50, (150, 3)) * 8).tolist()
    a, b, expected = problems(place, shapes)
    left, right = Pointers.of(inputs(place, a)), Pointers.of(inputs(place, b, transposed=True))
    stand_ins = [place.output(x.shape).array for x in expected]
    for config in gemmgen.plan(gemmgen.gemm_grouped, left, right, out=stand_ins).candidates():
        d = [place.output(x.shape) for x in expected]
        gemmgen.gemm_grouped(left, right, out=[x.array for x in d], config=str(config))
        check_all(d, expected)


def test_many_small_groups(anywhere):
    a, b, expected = problems(anywhere, [(36, 36, 64)] * 512)
    d = [anywhere.output((36, 36), "float16") for _ in expected]
    halves = [inputs(anywhere, x, dtype="float16") for x in (a, b)]
    gemmgen.gemm_grouped(*halves, out=Pointers.of([x.array for x in d]))
    check_all(d, expected)


@pytest.mark.parametrize("bias_form", ["shared", "rows", "list"])
def test_epilogue(anywhere, bias_form):
    widths = [24, 8, 72] if bias_form == "list" else [24] * 3
    a, b, products = problems(anywhere, list(zip([5, 70, 1], widths, [16, 0, 40], strict=True)))
    c, alpha = [anywhere.integers(*x.shape) for x in products], np.array([1.5, 2, -1])
    bias = [anywhere.integers(n) for n in widths]
    if bias_form == "shared":
        bias = bias[:1] * 3
    given = {"shared": bias[0], "rows": bias}.get(bias_form)
    d = [anywhere.output(x.shape, values=x) for x in c]
    in_place = [x.array for x in d]
    gemmgen.gemm_grouped(
        inputs(anywhere, a),
        inputs(anywhere, b),
        in_place,
        out=in_place,
        alpha=anywhere.input(alpha, "float32"),
        beta=2,
        bias=inputs(anywhere, bias) if given is None else anywhere.input(given),
        activation="relu",
    )
    terms = zip(alpha, products, c, bias, strict=True)
    check_all(d, [np.maximum(scale * x + 2 * y + z, 0) for scale, x, y, z in terms])


def test_sizes_and_offsets_for_each_problem(place):
    m, pitch, offset = np.array([3, 0, 130]), np.array([16, 24, 32], np.int32), np.array([0, 8, 16])
    a, b, expected = problems(place, [(x, 8, 16) for x in m])
    left = [place.input(x, pitch=int(y)) for x, y in zip(a, pitch, strict=True)]
    d = [place.output(x.shape) for x in expected]
    starts = addresses(place, left) - place.put(offset * np.dtype(place.dtype).itemsize)
    table = Pointers(starts, place.dtype, (m, 16), (pitch, 1), offset=offset, alignment=16)
    m[:] = pitch[:] = offset[:] = 0
    gemmgen.gemm_grouped(table, inputs(place, b), out=[x.array for x in d])
    check_all(d, expected)


def test_sizes_on_the_device_are_read_at_each_launch(card):
    a, b, expected = problems(card, [(200, 40, 16)] * 4)
    left, right = inputs(card, a, pitch=16), inputs(card, b)
    rows = card.put(np.zeros(4, np.int32))
    table = Pointers(addresses(card, left), "float16", (rows, 16), alignment=16)
    for sizes in ([200, 1, -5, 129], [0, 70, 900, 2]):
        rows[...] = card.put(np.array(sizes, np.int32))
        d = [card.output((200, 40)) for _ in a]
        gemmgen.gemm_grouped(table, right, out=[x.array for x in d])
        written = [np.arange(200)[:, None] < size for size in sizes]
        check_all(d, [np.where(x, y, np.nan) for x, y in zip(written, expected, strict=True)])


def test_a_width_on_the_device_may_end_a_row_anywhere(card):
    (a,), (b,), (expected,) = problems(card, [(20, 40, 16)])
    right, d = card.input(b, pitch=40), card.output((20, 40))
    shape = 16, card.put(np.array([13]))
    table = Pointers(addresses(card, [right]), "float16", shape, (40, 1), alignment=16)
    gemmgen.gemm_grouped([card.input(a)], table, out=[d.array])
    d.check(np.where(np.arange(40) < 13, expected, np.nan))


def test_an_empty_problems_addresses_are_not_followed(anywhere):
    null = anywhere.put(np.zeros(2, np.int64))
    factors = [
        Pointers(null, anywhere.dtype, shape, (8, 1), alignment=16) for shape in [(8, 0), (0, 8)]
    ]
    d = [anywhere.output((8, 8)) for _ in range(2)]
    gemmgen.gemm_array(*factors, out=[x.array for x in d])
    check_all(d, np.zeros((2, 8, 8)))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_misaligned_entries(anywhere, dtype):
    a, b, expected = problems(anywhere, [(64, 64, 64)] * 4)
    left, right = ([anywhere.input(x[i], dtype, shift=i) for i in range(4)] for x in (a, b))
    d = [anywhere.output((64, 64), dtype, shift=i) for i in range(4)]
    tables = [
        Pointers(addresses(anywhere, each), dtype, (64, 64), (72, 1))
        for each in (left, right, [x.array for x in d])
    ]
    gemmgen.gemm_array(*tables[:2], out=tables[2])
    check_all(d, expected)


def test_entries_in_different_layouts(anywhere):
    a, b, expected = problems(anywhere, [(20, 30, 10)] * 2)
    left = [anywhere.input(a[0]), anywhere.input(a[1], transposed=True)]
    for result, values in zip(gemmgen.gemm_array(left, inputs(anywhere, b)), expected, strict=True):
        anywhere.check(result, values)


def test_negative_pitches(anywhere):
    (a,), (b,), (expected,) = problems(anywhere, [(20, 30, 10)])
    left = anywhere.input(a[::-1], pitch=16)
    table = Pointers(addresses(anywhere, [left[-1]]), anywhere.dtype, (20, 10), (-16, 1))
    d = anywhere.output((20, 30))
    gemmgen.gemm_grouped(table, [anywhere.input(b)], out=[d.array])
    d.check(expected)


@pytest.mark.parametrize("function", [gemmgen.gemm_array, gemmgen.gemm_grouped])
def test_no_problems(function):
    assert function([], []) == []
    out = Pointers.of([])
    assert function(Pointers.of([]), [], out=out) is out


def test_pointers_keep_their_arrays_alive():
    array = np.ones((2, 2), np.float32)
    watcher, pointers = weakref.ref(array), Pointers.of([array])
    gemmgen.gemm_array(pointers, pointers, out=[np.empty_like(array)])
    del array
    gc.collect()
    assert watcher() is not None
    del pointers
    gc.collect()
    assert watcher() is None


def test_a_table_built_again_is_the_same_key_to_the_caches():
    def keys(first):
        sizes = np.arange(first, first + 100)
        table = table_of("a", Pointers(4096 * sizes, "float32", (sizes, 2)))
        return table.host_rows, table.layout.shape[0]

    before = keys(1)
    assert all(x is y for x, y in zip(before, keys(1), strict=True))
    assert all(x != y for x, y in zip(before, keys(2), strict=True))
    watchers = [weakref.ref(x) for x in before]
    del before
    gc.collect()
    assert [watcher() for watcher in watchers] == [None, None]
