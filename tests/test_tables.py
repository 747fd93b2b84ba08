import gc
import weakref

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers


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


def test_many_small_groups(place):
    a, b, expected = problems(place, [(36, 36, 64)] * 512)
    d = [place.output((36, 36), "float16") for _ in expected]
    halves = [inputs(place, x, dtype="float16") for x in (a, b)]
    gemmgen.gemm_grouped(*halves, out=Pointers.of([x.array for x in d]))
    check_all(d, expected)


@pytest.mark.parametrize("bias_form", ["shared", "rows", "list"])
def test_epilogue(place, bias_form):
    widths = [24, 8, 72] if bias_form == "list" else [24] * 3
    a, b, products = problems(place, list(zip([5, 70, 1], widths, [16, 0, 40], strict=True)))
    c, alpha = [place.integers(*x.shape) for x in products], np.array([1.5, 2, -1])
    bias = [place.integers(n) for n in widths]
    if bias_form == "shared":
        bias = bias[:1] * 3
    given = {"shared": bias[0], "rows": bias}.get(bias_form)
    d = [place.output(x.shape, values=x) for x in c]
    in_place = [x.array for x in d]
    gemmgen.gemm_grouped(
        inputs(place, a),
        inputs(place, b),
        in_place,
        out=in_place,
        alpha=place.input(alpha, "float32"),
        beta=2,
        bias=inputs(place, bias) if given is None else place.input(given),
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


@pytest.mark.gpu
def test_sizes_on_the_device_are_read_at_each_launch(gpu):
    a, b, expected = problems(gpu, [(200, 40, 16)] * 4)
    left, right = inputs(gpu, a, pitch=16), inputs(gpu, b)
    rows = gpu.put(np.zeros(4, np.int32))
    table = Pointers(addresses(gpu, left), "float16", (rows, 16), alignment=16)
    for sizes in ([200, 1, -5, 129], [0, 70, 900, 2]):
        rows.copy_(gpu.put(np.array(sizes, np.int32)))
        d = [gpu.output((200, 40)) for _ in a]
        gemmgen.gemm_grouped(table, right, out=[x.array for x in d])
        written = [np.arange(200)[:, None] < size for size in sizes]
        check_all(d, [np.where(x, y, np.nan) for x, y in zip(written, expected, strict=True)])


@pytest.mark.gpu
def test_a_width_on_the_device_may_end_a_row_anywhere(gpu):
    (a,), (b,), (expected,) = problems(gpu, [(20, 40, 16)])
    right, d = gpu.input(b, pitch=40), gpu.output((20, 40))
    shape = 16, gpu.put(np.array([13]))
    table = Pointers(addresses(gpu, [right]), "float16", shape, (40, 1), alignment=16)
    gemmgen.gemm_grouped([gpu.input(a)], table, out=[d.array])
    d.check(np.where(np.arange(40) < 13, expected, np.nan))


def test_an_empty_problems_addresses_are_not_followed(place):
    null = place.put(np.zeros(2, np.int64))
    factors = [
        Pointers(null, place.dtype, shape, (8, 1), alignment=16) for shape in [(8, 0), (0, 8)]
    ]
    d = [place.output((8, 8)) for _ in range(2)]
    gemmgen.gemm_array(*factors, out=[x.array for x in d])
    check_all(d, np.zeros((2, 8, 8)))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_misaligned_entries(host, dtype):
    a, b, expected = problems(host, [(64, 64, 64)] * 4)
    left, right = ([host.input(x[i], dtype, shift=i) for i in range(4)] for x in (a, b))
    d = [host.output((64, 64), dtype, shift=i) for i in range(4)]
    gemmgen.gemm_array(left, right, out=[x.array for x in d])
    check_all(d, expected)


def test_entries_in_different_layouts(host):
    a, b, expected = problems(host, [(20, 30, 10)] * 2)
    left = [host.input(a[0]), host.input(a[1], transposed=True)]
    host.check(np.array(gemmgen.gemm_array(left, inputs(host, b))), expected)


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
