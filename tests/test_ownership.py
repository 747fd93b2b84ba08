"""A table outlives all work that reads it, and a `Pointers.of` stands for its list."""

import copy
import gc
import multiprocessing
import pickle
import time
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from gemmgen.runtime import holds
from gemmgen.runtime.cards import card, present_cards
from tests.test_errors import refused

SLEEP = r"""extern "C" __global__ void sleep() {
  for (long long start = clock64(); clock64() - start < 1000000000;) {}
}"""


class Torch:
    def __init__(self):
        self.cuda = (torch := pytest.importorskip("torch")).cuda
        self.full = lambda value: torch.full((2, 64, 64), value, dtype=torch.half, device="cuda")
        self.addresses = lambda arrays: torch.tensor([x.data_ptr() for x in arrays], device="cuda")
        self.synchronize = self.cuda.synchronize

    def stalled_stream(self):
        with self.cuda.stream(side := self.cuda.Stream()):
            self.cuda._sleep(1_000_000_000)
        return side, side.query

    def capture(self, record):
        with self.cuda.graph(graph := self.cuda.CUDAGraph()):
            record()
        return graph.replay


class Cupy:
    def __init__(self):
        self.cupy = cupy = pytest.importorskip("cupy")
        self.full = lambda value: cupy.full((2, 64, 64), value, np.float16)
        self.addresses = lambda arrays: cupy.array([x.data.ptr for x in arrays])
        self.synchronize = cupy.cuda.Device().synchronize

    def stalled_stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as side:
            self.cupy.RawKernel(SLEEP, "sleep")((1,), (1,), ())
        return side, lambda: side.done

    def capture(self, record):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            record()
            return stream.end_capture().launch


@pytest.fixture(params=[Torch, Cupy])
def library(request):
    return request.param()


@pytest.fixture(params=["of", "raw"])
def tabled(request, library):
    if request.param == "of":
        return lambda *arrays: [Pointers.of(list(x)) for x in arrays]
    return lambda *arrays: [Pointers(library.addresses(x), "float16", (64, 64)) for x in arrays]


def multiply(tables, **options):
    gemmgen.gemm_grouped(*tables[:2], out=tables[2], **options)


@pytest.mark.gpu
def test_a_dropped_table_outlives_the_work_on_another_stream(library, tabled):
    calls = [[library.full(x) for x in (value, 1, 0)] for value in (1, 2, 3)]
    multiply(tabled(*calls.pop()))
    library.synchronize()
    side, is_done = library.stalled_stream()
    for arrays in calls:
        multiply(tabled(*arrays), stream=side)
    assert not is_done()
    library.synchronize()
    assert [(float(out.min()), float(out.max())) for *_, out in calls] == [(64, 64), (128, 128)]


@pytest.mark.gpu
def test_a_dropped_table_outlives_its_graph(library, tabled):
    own, others = ([library.full(x) for x in (value, 1, 0)] for value in (1, 2))
    multiply(tabled(*map(library.full, (1, 1, 0))))
    tables = tabled(*own)
    replay = library.capture(lambda: multiply(tables))
    tables.clear()
    gc.collect()
    tables += tabled(*others)
    library.synchronize()
    replay()
    library.synchronize()
    assert (own[2] == 64).all()
    assert (others[2] == 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("is_captured", [False, True])
def test_work_keeps_a_tables_arrays_and_then_lets_them_go(library, is_captured):
    arrays = [[library.full(1)[0] * x] for x in (1, 1, 0)]
    tables, watcher = [*map(Pointers.of, arrays)], weakref.ref(arrays[0][0])
    multiply(tables)
    library.synchronize()
    if is_captured:
        work = library.capture(lambda: multiply(tables))
    else:
        work, _ = library.stalled_stream()
        multiply(tables, stream=work)
    tables.clear()
    arrays.clear()
    holds.release()
    assert watcher() is not None
    del work
    library.synchronize()
    # The driver reports a graph's end from a thread of its own.
    for _ in range(100):
        gc.collect()
        if watcher() is None:
            break
        time.sleep(0.05)
    assert watcher() is None


@pytest.mark.gpu
def test_letting_a_table_go_spoils_no_capture(library, tabled):
    arrays = [library.full(x) for x in (1, 1, 0)]
    kept, dropped = tabled(*arrays), tabled(*map(library.full, (1, 1, 0)))
    multiply(kept)
    library.synchronize()
    arrays[2][...] = 0

    def record():
        dropped.clear()
        multiply(kept)

    holds.hold(dropped[:], card(present_cards()[0]).work_on(0))
    replay = library.capture(record)
    library.synchronize()
    replay()
    library.synchronize()
    assert (arrays[2] == 64).all()


def test_a_table_is_held_until_its_work_ends(lanes, monkeypatch):
    has_ended = []
    monkeypatch.setattr(lanes, "work_on", lambda x: holds.Work(x, lambda: bool(has_ended)))
    for stream in (0, 7):
        a = lanes.put(np.ones((8, 8), np.float16))
        watcher, table = weakref.ref(a), Pointers.of([a])
        gemmgen.gemm_array(table, table, out=[a.copy()], stream=stream)
        del a, table
        gc.collect()
        # On its own stream, the library's allocator keeps the order.
        assert (watcher() is not None) == bool(stream)
    has_ended.append(True)
    gc.collect()
    assert watcher() is None


class Model:
    """It holds its arrays whole, or as the very lists that it made its tables of."""

    def __init__(self, ones, holds_lists):
        self.a, self.out = ones(), ones() * 0
        if holds_lists:
            self.a, self.out = list(self.a), list(self.out)
        self.left, self.results = Pointers.of(list(self.a)), Pointers.of(list(self.out))

    def run(self, value):
        self.a[1][...] = value
        gemmgen.gemm_array(self.left, self.left, out=self.results)
        return float(self.out[1][3, 3])


@pytest.fixture(
    params=[
        "numpy",
        "column-major",
        "torch",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ]
)
def ones(request):
    if request.param in ("torch", "cuda"):
        device = "cuda" if request.param == "cuda" else "cpu"
        return lambda: pytest.importorskip("torch").ones(2, 4, 4, device=device)
    module = pytest.importorskip("cupy") if request.param == "cupy" else np
    return lambda: module.ones((2, 4, 4), np.float32, "F" if "column" in request.param else "C")


@pytest.mark.parametrize("holds_lists", [False, True])
def test_a_deep_copy_uses_its_own_arrays(ones, holds_lists):
    models = [Model(ones, holds_lists)]
    assert models[0].run(1) == 4
    for value in (2, 3):
        models.append(copy.deepcopy(models[-1]))
        assert models[-1].run(value) == 4 * value**2
    assert [float(x.out[1][3, 3]) for x in models] == [4, 16, 36]


@pytest.mark.parametrize(
    ("name", "holds_lists"), [("numpy", False), ("numpy", True), ("torch", True)]
)
def test_a_spawned_child_uses_the_arrays_that_it_was_sent(name, holds_lists):
    module = pytest.importorskip(name)
    model = Model(lambda: module.ones((2, 4, 4), dtype=module.float32), holds_lists)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        assert child.submit(model.run, 2).result() == 16
    # PyTorch has meanwhile moved its tensors to shared memory.
    assert model.run(3) == 36


def test_raw_addresses_are_neither_pickled_nor_deep_copied():
    a = np.ones((4, 4), np.float32)
    table = Pointers(np.array([a.ctypes.data]), "float32", (4, 4))
    for duplicate in (pickle.dumps, copy.deepcopy):
        refused(TypeError, "raw addresses cannot be pickled", duplicate, table)
    assert gemmgen.gemm_array(copy.copy(table), table, out=[a.copy()])[0][0, 0] == 4
    planned = Pointers(gemmgen.Placeholder((3,), "int64"), "float32", (4, 4))
    assert repr(pickle.loads(pickle.dumps(planned))) == repr(planned)


def test_a_module_with_a_table_and_a_plan_is_deep_copied(device):
    torch = pytest.importorskip("torch")
    layer, x = torch.nn.Linear(4, 4, device=device), torch.eye(4, device=device)
    with torch.no_grad():
        layer.table = Pointers.of([layer.weight])
        layer.plan = gemmgen.plan(gemmgen.gemm_array, [x], layer.table, out=[x.clone()])
    other = copy.deepcopy(layer)
    with torch.no_grad():
        other.weight.fill_(5)
        assert (other.plan([x], other.table, out=[x.clone()])[0] == 5).all()


@pytest.mark.parametrize(
    "move",
    [
        lambda layer: layer.share_memory(),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.clone()),
        lambda layer: layer.weight.set_(layer.weight.clone()),
        lambda layer: layer.weight.untyped_storage().resize_(4096),
        lambda layer: layer.weight.t_(),
        lambda layer: layer.double(),
    ],
)
def test_a_table_follows_a_tensor_that_moves(device, move):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(4, 4, device=device)
    with torch.no_grad():
        table = Pointers.of([layer.weight])
        move(layer)
        layer.weight.copy_(torch.arange(16).view(4, 4))
        x = torch.eye(4).to(layer.weight)
        assert torch.equal(gemmgen.gemm_array([x], table, out=[x.clone()])[0], layer.weight)
        layer.weight.untyped_storage().resize_(0)
        refused(
            TypeError, r"b\[0\] .* no dense memory", gemmgen.gemm_array, [x], table, out=[x + 1]
        )


@pytest.mark.gpu
def test_a_moved_column_of_raw_addresses_is_refused(gpu):
    a, d = gpu.input(np.ones((8, 8)), pitch=8), gpu.output((8, 8))
    addresses = gpu.put(np.array([a.data_ptr()]))
    table = Pointers(addresses, "float16", (8, 8))
    addresses.resize_(4096)
    refused(
        ValueError, "a's addresses has other memory", gemmgen.gemm_array, table, [a], out=[d.array]
    )
    d.check_untouched()


@pytest.mark.parametrize("is_inferring", [False, True])
def test_one_slice_of_a_tensor_is_watched_for_all(is_inferring):
    torch = pytest.importorskip("torch")
    with torch.inference_mode(is_inferring):
        a, out = torch.ones(50, 4, 4), torch.ones(50, 4, 4)
        left, results = Pointers.of(list(a)), Pointers.of(list(out))
        assert [len(x.representatives) for x in left._watches] == [1]
        a.share_memory_()[0] = 2
        out.share_memory_()
        gemmgen.gemm_array(left, left, out=results)
        assert out[:2, 0, 0].tolist() == [16, 4]
    if not is_inferring:
        loss = (out[0] * a.requires_grad_()).sum()
        refused(ValueError, "requires a gradient", gemmgen.gemm_array, left, left, out=results)
        with torch.no_grad():
            gemmgen.gemm_array(left, left, out=results)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_autograd_sees_a_write_through_a_table(device):
    torch = pytest.importorskip("torch")
    saved, x = (torch.ones(4, 4, device=device) for _ in range(2))
    out = Pointers.of([saved])
    for _ in range(2):
        loss = (saved * x.clone().requires_grad_()).sum()
        gemmgen.gemm_array([x], [x], out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_table_never_loses_a_gradient(device):
    torch = pytest.importorskip("torch")
    weight, x, out = (torch.ones(4, 4, device=device) for _ in range(3))
    frozen = Pointers.of([weight])
    weight.requires_grad_()
    with torch.no_grad():
        tabled = Pointers.of([weight])
    for table in (frozen, tabled):
        with torch.no_grad():
            assert gemmgen.gemm_array([x], table, out=[out])[0][0, 0] == 4
        refused(
            ValueError, r"b\[0\] requires a gradient", gemmgen.gemm_array, [x], table, out=[out]
        )
