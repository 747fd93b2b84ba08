"""Operands that gemmgen knows only through DLPack."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers, take


class Foreign:
    def __init__(self, array):
        self.array, self.streams = array, []

    def __dlpack__(self, **options):
        self.streams.append(options["stream"])
        return self.array.__dlpack__(**options)


class Shaped(Foreign):
    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: f"library.{self.array.dtype}")


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


A = np.arange(60, dtype=np.float32).reshape(10, 6)
B = np.arange(48, dtype=np.float32).reshape(6, 8) % 5


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
def test_a_new_result_is_numpys(kind):
    for a in (A, A[::-1], A[3:]):
        found = gemmgen.gemm(kind(a), kind(B), alpha=kind(np.array(2, np.float32)))
        np.testing.assert_array_equal(found, 2 * a @ B, strict=True)


def test_out_is_written_in_place_and_returned():
    whole = np.zeros((10, 9), np.float32)
    out = Foreign(whole[:, 1:])
    assert gemmgen.gemm(A, B, out=out) is out
    np.testing.assert_array_equal(whole, np.pad(A @ B, ((0, 0), (1, 0))))
    with pytest.raises(gemmgen.Error, match="overlap"):
        gemmgen.gemm(whole[:, :6], B, out=out)


def test_what_is_read_only_or_cannot_say_is_not_written():
    memory = np.zeros((10, 8), np.float32)
    locked = memory[:]
    locked.flags.writeable = False
    for out in (Foreign(locked), Unversioned(memory)):
        with pytest.raises(gemmgen.Error, match="read-only"):
            gemmgen.gemm(A, B, out=out)
    assert not memory.any()


def test_memory_that_only_the_capsule_owns_lives_through_the_call_and_no_longer():
    made = []

    class Lazy:
        def __dlpack__(self, **options):
            array = np.ones((2**16, 6), np.float32)
            made.append(weakref.ref(array))
            return array.__dlpack__(**options)

    assert (gemmgen.gemm(Lazy(), B) == B.sum(0)).all()
    gc.collect()
    assert [x() for x in made] == [None]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantize_takes_an_object_with_no_shape_and_does_not_keep_it(dtype):
    x = np.array([[254, -100], [127, 3]], dtype)
    rows, watcher = gemmgen.quantize(Foreign(x), (1, 32), "int8"), weakref.ref(x)
    assert (rows.values.tolist(), rows.scales.tolist()) == ([[127, -50], [127, 3]], [[2], [1]])
    del x
    gc.collect()
    assert watcher() is None


def test_offsets_indices_and_lists():
    rows, ends = np.array([9, 0, 4]), np.array([3, 7, 1])[::-2]
    experts = Foreign(np.stack([B, -B]))
    found = gemmgen.gemm_ragged(take(Shaped(A), Shaped(rows)), experts, Foreign(ends))
    np.testing.assert_array_equal(found, A[rows] @ B * [[1], [-1], [-1]])
    with pytest.raises(gemmgen.Error, match="offsets"):
        gemmgen.gemm_ragged(A, experts, Foreign(ends[::-1]))
    with pytest.raises(gemmgen.Error, match="a Foreign has no shape or dtype"):
        take(Foreign(A), rows)
    found = gemmgen.gemm_grouped([Foreign(A), A[:2]], [B, Foreign(B)])
    np.testing.assert_array_equal(np.vstack(found), np.vstack([A, A[:2]]) @ B)


@pytest.mark.parametrize("left", [[A], Pointers.of([A])])
def test_no_call_is_warm_since_that_would_skip_the_order_of_streams(left, monkeypatch):
    right, out, launches = Pointers.of([Foreign(B)]), Pointers.of([A @ B]), []
    monkeypatch.setattr("gemmgen.api.launch", lambda *given: launches.append(given))
    for _ in range(4):
        gemmgen.gemm_grouped(left, right, out=out)
    assert len(launches) == 4


def test_a_copy_of_pointers_follows_the_copied_objects():
    out = Foreign(np.zeros((10, 8), np.float32))
    other, table = pickle.loads(pickle.dumps((out, Pointers.of([out]))))
    gemmgen.gemm_grouped([A], [B], out=table)
    np.testing.assert_array_equal(other.array, A @ B)
    assert not out.array.any()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "complex64"])
def test_types_that_numpy_cannot_export(name):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(2, 3).to(getattr(torch, name))
    assert gemmgen.arrays.libraries.view("a", Foreign(tensor)).layout.dtype == name


def test_a_failed_export_names_its_cause():
    class Broken:
        def __dlpack__(self, **options):
            return 5

    for a, message in [
        (Foreign(A.astype(">f4")), "a is a Foreign whose __dlpack__ failed: .*byte order"),
        (Foreign(A.astype(np.int16)), "a has type int16"),
        (Broken(), "no unused capsule"),
    ]:
        with pytest.raises(gemmgen.Error, match=message):
            gemmgen.gemm(a, B)


@pytest.mark.gpu
def test_on_a_card_the_call_follows_the_producer_and_needs_out():
    torch = pytest.importorskip("torch")
    a, b, d = (torch.zeros(x, device="cuda") for x in [(10, 6), (6, 8), (10, 8)])
    with pytest.raises(gemmgen.Error, match="needs out"):
        gemmgen.gemm(Foreign(a), b)
    stream = torch.cuda.Stream()
    for value in (1, 2, 3):
        torch.cuda._sleep(10**8)
        a.fill_(value), b.fill_(1)
        gemmgen.gemm(Foreign(a), given := Foreign(b), out=Foreign(d), stream=stream)
        stream.synchronize()
        assert given.streams[-1] == stream.cuda_stream
        assert (d == 6 * value).all()
