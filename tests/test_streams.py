from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.support import calls
from tests.support.places import Card
from tests.support.products import configs

pytestmark = pytest.mark.gpu
DELAY_CYCLES = 2_000_000_000


@pytest.mark.parametrize("given", ["current", "object", "handle"])
@pytest.mark.parametrize("as_lists", [False, True])
def test_a_call_joins_the_stream_and_does_not_wait(gpu, given, as_lists):
    torch, side = gpu.torch, gpu.torch.cuda.Stream()
    a, b = gpu.integers(2, 2, 64, 64)
    late, left, right = gpu.input(a), gpu.input(0 * a), gpu.input(b)

    def call():
        function, arrays = gemmgen.gemm, (left, right)
        if as_lists:
            function, arrays = gemmgen.gemm_grouped, (list(left), list(right))
        if given != "current":
            return function(*arrays, stream=side if given == "object" else side.cuda_stream)
        with torch.cuda.stream(side):
            return function(*arrays)

    call()
    left.copy_(0 * late)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CYCLES)
        left.copy_(late)
    d = call()
    assert not side.query()
    side.synchronize()
    gpu.check(torch.stack(list(d)), a @ b)


def test_a_replay_sees_new_offsets(gpu):
    a, b = gpu.input(gpu.integers(300, 33)), gpu.input(gpu.integers(3, 33, 72))
    offsets, graph = gpu.put(np.array([10, 20, 300], np.int32)), gpu.torch.cuda.CUDAGraph()
    gemmgen.gemm_ragged(a, b, offsets)
    with gpu.torch.cuda.graph(graph):
        d = gemmgen.gemm_ragged(a, b, offsets)
    for ends in ([0, 0, 0], [131, 131, 290], [1, 299, 300]):
        offsets.copy_(gpu.put(np.array(ends, np.int32)))
        graph.replay()
        gpu.check(d, gpu.get(gemmgen.gemm_ragged(a, b, offsets)))


@pytest.mark.parametrize("family", ["hopper", "staged", "tiny"])
def test_a_replay_sees_new_addresses(gpu, family):
    a, b, d = gpu.integers(3, 64, 64), gpu.integers(3, 64, 64), gpu.output((3, 64, 64))
    left = gpu.input(a, pitch=64)
    addresses, graph = gpu.put(np.array([x.data_ptr() for x in left])), gpu.torch.cuda.CUDAGraph()
    table = Pointers(addresses, "float16", (64, 64), alignment=16)
    right, out = Pointers.of(list(gpu.input(b))), Pointers.of(list(d.array))
    (config, *_) = configs(family, gemmgen.gemm_array, table, right, out=out)
    gemmgen.gemm_array(table, right, out=out, config=config)
    with gpu.torch.cuda.graph(graph):
        gemmgen.gemm_array(table, right, out=out, config=config)
    addresses.copy_(addresses.flip(0))
    graph.replay()
    d.check(a[::-1] @ b)


def test_lists_are_refused_during_capture(gpu):
    a = [gpu.input(gpu.integers(8, 8))]
    gemmgen.gemm_array(a, a)
    with gpu.torch.cuda.graph(gpu.torch.cuda.CUDAGraph()):
        a[0].neg()
        with pytest.raises(gemmgen.Error, match="being captured"):
            gemmgen.gemm_array(a, a)


def test_a_thread_with_no_context(gpu):
    a, b, d = gpu.integers(64, 64), gpu.integers(64, 64), gpu.output((64, 64))
    with ThreadPoolExecutor() as pool:
        pool.submit(gemmgen.gemm, gpu.input(a), gpu.input(b), out=d.array).result()
    d.check(a @ b)


def test_threads_make_every_kind_of_call_on_streams_of_their_own(gpu):
    def work(number):
        place = Card()
        place.random = np.random.default_rng(number)
        with gpu.torch.cuda.stream(gpu.torch.cuda.Stream()):
            for make in place.random.permutation(calls.CALLS):
                function, arrays, options, outputs = make(place)
                for _ in range(20):
                    function(*arrays, **options)
                calls.check(outputs)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_each_type_is_captured_at_any_alignment(gpu, dtype):
    a, b = gpu.numbers(dtype, 300, 33), gpu.numbers(dtype, 2, 33, 71)
    arrays = gpu.input(a, dtype, pitch=33), gpu.input(b, dtype, pitch=71)
    offsets, graph = gpu.put(np.array([10, 300], np.int32)), gpu.torch.cuda.CUDAGraph()
    gemmgen.gemm_ragged(*arrays, offsets)
    with gpu.torch.cuda.graph(graph):
        d = gemmgen.gemm_ragged(*arrays, offsets)
    offsets[0] = 131
    graph.replay()
    gpu.check(d, np.concatenate([a[:131] @ b[0], a[131:] @ b[1]]))
