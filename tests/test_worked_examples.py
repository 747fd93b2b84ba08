"""Examples from the libraries that gemmgen replaces. All are column-major."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.support.places import MARGIN, Card, Stored


def column_major(place, values, pitch=None, fill=np.nan):
    pitch = pitch or values.shape[-2]
    return Stored(place, values, place.dtype, fill, transposed=True, pitch=pitch)


@pytest.mark.parametrize("offset", [0, MARGIN])
def test_hipblaslt_pointer_arrays(place, offset):
    a, b, c = place.integers(4, 128, 96), place.integers(4, 96, 64), place.integers(4, 128, 64)
    stored = [[column_major(place, x) for x in batch] for batch in (a, b, c)]
    d = [place.output((128, 64), transposed=True, pitch=128) for _ in range(4)]

    def pointers(batch):
        starts = np.array([place.address(x.memory if offset else x.array) for x in batch])
        shape = tuple(batch[0].array.shape)
        return Pointers(
            place.put(starts), place.dtype, shape, (1, shape[0]), offset=offset, alignment=16
        )

    gemmgen.gemm_array(*map(pointers, stored), out=pointers(d), alpha=1.5, beta=-0.5)
    for output, expected in zip(d, 1.5 * a @ b - 0.5 * c, strict=True):
        output.check(expected)


def test_cutlass_interleaved_batch(place):
    batch, m, n, k = 17, 520, 219, 129
    a, b, c = place.integers(batch, m, k), place.integers(batch, k, n), place.integers(batch, m, n)
    left = column_major(place, a).array
    right = place.input(b, strides=(k, 1, k * batch))
    if isinstance(place, Card):
        with pytest.raises(
            gemmgen.Error, match=r"b has rows that are known to start on .* 2 bytes"
        ):
            gemmgen.gemm(left, right)
        right = place.input(b, strides=(136, 1, 136 * batch))

    d = place.output(c.shape, values=c, transposed=True, pitch=m)
    gemmgen.gemm(left, right, d.array, out=d.array, beta=2)
    d.check(a @ b + 2 * c)

    d = place.output(c.shape, values=c, transposed=True, pitch=m)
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
        d = [place.output((512, 512), transposed=True, pitch=x) for x in ldc]
        gemmgen.gemm_grouped(
            [column_major(place, x, pitch).array for x, pitch in zip(a, lda, strict=True)],
            [column_major(place, x, pitch).array for x, pitch in zip(b, ldb, strict=True)],
            out=[x.array for x in d],
        )
        for output, expected in zip(d, a @ b, strict=True):
            output.check(expected)
    assert gemmgen.cache_info().compiles <= before + 1
