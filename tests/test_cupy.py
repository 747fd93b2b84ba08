import numpy as np
import pytest

import gemmgen
from tests.support import calls
from tests.support.places import Host
from tests.test_quantize import check_quantized

pytestmark = pytest.mark.gpu
cupy = pytest.importorskip("cupy")

SLEEP = r"""extern "C" __global__ void sleep() {
  for (long long start = clock64(); clock64() - start < 1000000000;) {}
}"""


class Cupy(Host):
    dtype = "float16"

    def put(self, values):
        return cupy.array(values)

    def get(self, array):
        return array.get()

    def strided(self, memory, shape, strides, offset):
        in_bytes = [x * memory.itemsize for x in strides]
        return cupy.ndarray(shape, memory.dtype, memory.data + offset * memory.itemsize, in_bytes)

    def address(self, array):
        return array.data.ptr


@pytest.fixture
def place():
    return Cupy()


@pytest.mark.parametrize("make", calls.CALLS)
def test_each_kind_of_call_cold_and_warm(place, make):
    for _ in range(2):
        function, arrays, options, outputs = make(place)
        function(*arrays, check=make is calls.ragged_rows, **options)
        calls.check(outputs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_results_come_from_cupys_pool(place, dtype):
    a, b = place.integers(2, 2, 64, 64)
    arrays, pool = (place.input(a, dtype), place.input(b, dtype)), cupy.get_default_memory_pool()
    before = pool.used_bytes()
    results = [gemmgen.gemm(*arrays) for _ in range(2)]
    assert pool.used_bytes() - before == 2 * results[0].nbytes
    place.check(results[1], a @ b)


@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("as_lists", [False, True])
def test_a_call_joins_the_stream_and_does_not_wait(place, is_given, as_lists):
    side, (a, b) = cupy.cuda.Stream(non_blocking=True), place.integers(2, 2, 64, 64)
    late, left, right = place.put(a), place.put(0 * a), place.put(b)

    def call():
        function, arrays = gemmgen.gemm, (left, right)
        if as_lists:
            function, arrays = gemmgen.gemm_grouped, (list(left), list(right))
        if is_given:
            return function(*arrays, stream=side)
        with side:
            return function(*arrays)

    call()
    cupy.cuda.Device().synchronize()
    with side:
        cupy.RawKernel(SLEEP, "sleep")((1,), (1,), ())
        left[...] = late
    d = call()
    assert not side.done
    side.synchronize()
    place.check(cupy.stack(list(d)), a @ b)


def test_a_graph_owns_its_scratch(place):
    function, arrays, options, outputs = calls.long_sum(place)
    size = gemmgen.plan(function, *arrays, **options).workspace_bytes
    assert size
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        function(*arrays, **options)
        options["out"][...] = np.nan
        stream.begin_capture()
        function(*arrays, **options)
        graph = stream.end_capture()
        bystanders = [cupy.full(size, 7, np.int8) for _ in range(3)]
        for _ in range(2):
            graph.launch()
        stream.synchronize()
    assert all((x == 7).all() for x in bystanders)
    calls.check(outputs)


def test_elements_that_are_not_aligned_are_refused():
    floats = cupy.ones(33, np.float32)
    a, shifted = (x.view(np.complex64).reshape(4, 4) for x in (floats[:-1], floats[1:]))
    gemmgen.gemm(a, a)
    with pytest.raises(ValueError, match="b has complex64 elements that do not start on multiples"):
        gemmgen.gemm(a, shifted)


@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_quantizing_and_back_in_a_graph(place, block):
    """CuPy holds fp8 only as a view of bytes."""
    values, stream = place.integers(150, 200), cupy.cuda.Stream(non_blocking=True)
    with stream:
        x = cupy.zeros(values.shape, np.float32)
        gemmgen.quantize(x, block).dequantize("float32")
        stream.begin_capture()
        found = gemmgen.quantize(x, block)
        again = found.dequantize("float32")
        graph = stream.end_capture()
        x.set(values.astype(np.float32))
        graph.launch()
        stream.synchronize()
    codes = found.values.view(np.uint8).get().view(found.values.dtype)
    same = gemmgen.Quantized(codes, found.scales.get(), block)
    check_quantized(Host(), same, values)
    place.check(again, same.dequantize("float32"))
