"""Examples from the libraries that gemmgen replaces. Most are column-major float32."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.support.places import MARGIN, Stored
from tests.support.products import configs


def column_major(place, values, pitch=None, fill=np.nan):
    pitch = pitch or values.shape[-2]
    return Stored(place, values, "float32", fill, transposed=True, pitch=pitch)


@pytest.mark.parametrize("offset", [0, MARGIN])
def test_hipblaslt_pointer_arrays(place, offset):
    a, b, c = place.integers(4, 128, 96), place.integers(4, 96, 64), place.integers(4, 128, 64)
    stored = [[column_major(place, x) for x in batch] for batch in (a, b, c)]
    d = [place.output((128, 64), "float32", transposed=True, pitch=128) for _ in range(4)]

    def pointers(batch):
        starts = np.array([place.address(x.memory if offset else x.array) for x in batch])
        shape = tuple(batch[0].array.shape)
        return Pointers(place.put(starts), "float32", shape, (1, shape[0]), offset=offset)

    gemmgen.gemm_array(*map(pointers, stored), out=pointers(d), alpha=1.5, beta=-0.5)
    for output, expected in zip(d, 1.5 * a @ b - 0.5 * c, strict=True):
        output.check(expected)


def test_cutlass_interleaved_batch(place):
    batch, m, n, k = 17, 520, 219, 129
    a, b, c = place.integers(batch, m, k), place.integers(batch, k, n), place.integers(batch, m, n)
    left = column_major(place, a).array
    right = place.input(b, "float32", strides=(k, 1, k * batch))

    d = place.output(c.shape, "float32", values=c, transposed=True, pitch=m)
    gemmgen.gemm(left, right, d.array, out=d.array, beta=2)
    d.check(a @ b + 2 * c)

    d = place.output(c.shape, "float32", values=c, transposed=True, pitch=m)
    order = place.random.permutation(batch).tolist()
    left, right, out = (Pointers.of([x[i] for i in order]) for x in (left, right, d.array))
    gemmgen.gemm_array(left, right, out, out=out, beta=2)
    d.check(a @ b + 2 * c)


def test_one_launch_for_pitches_known_at_run_time(place):
    a, b = place.integers(2, 7, 512, 512)
    pitches = [1024, 2048, 8192, 4096, 640, 1536, 512]
    before = gemmgen.cache_info().compiles
    for _ in range(2):
        lda, ldb, ldc = (place.random.permutation(pitches).tolist() for _ in range(3))
        d = [place.output((512, 512), "float32", transposed=True, pitch=x) for x in ldc]
        gemmgen.gemm_grouped(
            [column_major(place, x, pitch).array for x, pitch in zip(a, lda, strict=True)],
            [column_major(place, x, pitch).array for x, pitch in zip(b, ldb, strict=True)],
            out=[x.array for x in d],
        )
        for output, expected in zip(d, a @ b, strict=True):
            output.check(expected)
    assert gemmgen.cache_info().compiles <= before + 1


@pytest.mark.parametrize("batch", ["first", "last", "innermost"])
def test_kokkos_batched_gemm(place, batch):
    """No transpose, a transpose and a conjugate transpose on each side."""
    counts, size = (600, 4) if batch == "innermost" else (2400,), 5
    strides = {"first": (25, 5, 1), "last": (1, 2400 * 5, 2400), "innermost": (100, 1, 20, 4)}[
        batch
    ]
    a, b = place.numbers("complex128", 2, *counts, size, size)
    left, right = (place.input(x, "complex128", strides=strides) for x in (a, b))
    forms = {"N": lambda x: x, "T": lambda x: x.mT, "C": lambda x: x.mT.conj()}
    for on_a, on_b in ["NN", "TC", "CT", "NT", "CC"]:
        d = place.output(a.shape, "complex128", strides=strides)
        arrays = left if on_a == "N" else left.mT, right if on_b == "N" else right.mT
        assert configs("tiny", gemmgen.gemm, *arrays, out=d.array)
        gemmgen.gemm(*arrays, out=d.array, conj_a=on_a == "C", conj_b=on_b == "C")
        d.check(forms[on_a](a) @ forms[on_b](b))
