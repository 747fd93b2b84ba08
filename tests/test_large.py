"""Offsets that 32 bits cannot hold, and sizes past every limit of a grid."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.support.places import Card
from tests.support.products import configs
from tests.test_ragged import product

LARGEST = 2**31 - 1
FAR, FAR_STEPS = 2**25 + 4096, 72
"""So many steps of so many elements pass 2^31 elements and 4 GiB."""


class Arena:
    """Operands lie side by side in its far rows. The host never touches the pages between."""

    def __init__(self, place):
        self._place, self._used = place, 0
        self._memory = zeros(place, FAR * FAR_STEPS, place.dtype)

    def put(self, values, far_axis):
        moved = np.ascontiguousarray(np.moveaxis(values, far_axis, 0), self._place.dtype)
        strides = [x // moved.itemsize for x in moved.strides[1:]]
        near = self._place.strided(self._memory, moved.shape, (FAR, *strides), self._used)
        near[...] = self._place.put(moved)
        strides.insert(far_axis, FAR)
        array = self._place.strided(self._memory, values.shape, strides, self._used)
        self._used += (moved[0].size | 63) + 1
        return array


def zeros(place, size, dtype):
    if isinstance(place, Card):
        return place.torch.zeros(size, dtype=getattr(place.torch, dtype), device="cuda")
    return np.zeros(size, dtype).view(type(place.put(np.zeros(0))))


@pytest.fixture(autouse=True)
def _with_the_cards_memory_returned(request):
    yield
    if request.node.get_closest_marker("gpu"):
        pytest.importorskip("torch").cuda.empty_cache()


def first_of_each_kind(function, *arrays, **options):
    """By family, and for hopper by storer and by whether its tile is elastic."""
    found = configs("", function, *arrays, **options)
    kinds = [(type(x), getattr(x, "storer", ""), getattr(x, "elastic", "")) for x in found]
    return [found[kinds.index(kind)] for kind in dict.fromkeys(kinds)]


def check_each_kind(place, function, arrays, d, expected, given=lambda x: x):
    for config in first_of_each_kind(function, *arrays, out=given(d)):
        d[...] = np.nan
        function(*arrays, out=given(d), config=config)
        place.check(d, expected)


@pytest.mark.parametrize("far_axis", [0, 1, 2], ids=["batch", "rows", "columns"])
def test_far_strides(anywhere, far_axis):
    shape = (FAR_STEPS, 8, 8) if far_axis == 0 else (2, FAR_STEPS, FAR_STEPS)
    arena, values = Arena(anywhere), anywhere.integers(4, *shape)
    *arrays, d = (arena.put(x, far_axis) for x in values)
    expected = values[0] @ values[1] + values[2]
    check_each_kind(anywhere, gemmgen.gemm, arrays, d, expected)
    if far_axis == 1:
        check_each_kind(anywhere, gemmgen.gemm_grouped, list(map(list, arrays)), d, expected, list)


@pytest.mark.parametrize("split", ["m", "k"])
def test_a_group_that_starts_far_away(anywhere, split):
    arena, ends = Arena(anywhere), [0] * (FAR_STEPS - 3) + [3, FAR_STEPS - 5, FAR_STEPS]
    a = anywhere.integers(FAR_STEPS, 16)
    b = anywhere.integers(*((FAR_STEPS, 16, 24) if split == "m" else (FAR_STEPS, 24)))
    left = arena.put(a, 0)
    a, left = (a, left) if split == "m" else (a.T, left.T)
    expected = product(split, a, b, ends)
    arrays = left, arena.put(b, 0), anywhere.put(np.array(ends))
    check_each_kind(anywhere, gemmgen.gemm_ragged, arrays, arena.put(expected, 0), expected)


@pytest.mark.parametrize("axis", ["m", "n", "k", "batch"])
def test_the_largest_size(place, axis):
    marks, values = [0, 2**16, 2**30 + 1, LARGEST - 1], np.array([1, 2, 3, 4], np.int8)
    long, three = zeros(place, LARGEST, "int8"), place.put(np.full((1, 1), 3, np.int8))
    long[marks] = place.put(values)
    if axis == "k":
        return place.check(gemmgen.gemm(long[None], long[:, None]), [[30]])
    d, shape = zeros(place, LARGEST, "int8"), {"m": (-1, 1), "n": (1, -1)}.get(axis, (-1, 1, 1))
    d[...] = 101
    factors = (three, long.reshape(shape)) if axis == "n" else (long.reshape(shape), three)
    gemmgen.gemm(*factors, out=d.reshape(shape))
    place.check(d[marks], 3 * values)
    d[marks] = 0
    return place.check(d.any(), False)


@pytest.mark.parametrize("axis", ["m", "n"])
def test_more_tiles_than_a_grids_second_axis_holds(place, axis):
    size = 256 * 65536 + 8
    long, small = zeros(place, 8 * size, place.dtype).reshape(size, 8), place.integers(8, 8)
    marks, values = [0, size // 2, size - 1], place.integers(3, 8)
    long[marks], d = place.input(values), zeros(place, 8 * size, place.dtype).reshape(size, 8)
    factors, out = (long, place.input(small)), d
    if axis == "n":
        factors, out = [x.T for x in reversed(factors)], d.T
    for config in first_of_each_kind(gemmgen.gemm, *factors, out=out):
        d[...] = np.nan
        gemmgen.gemm(*factors, out=out, config=config)
        place.check(d[marks], values @ small)
        d[marks] = 0
        assert not d.any()


@pytest.mark.parametrize("mode", ["array", "grouped", "ragged"])
def test_more_problems_than_a_grids_second_axis_holds(place, mode):
    count = 2 * 65536 + 1
    a, b = place.integers(count, 2, 8), place.integers(count, 8, 8)
    *factors, d = (place.put(x.astype(place.dtype)) for x in (a, b, a))
    if mode == "ragged":
        arrays = factors[0].reshape(-1, 8), factors[1], place.put(2 * np.arange(count) + 2)
        return check_each_kind(
            place, gemmgen.gemm_ragged, arrays, d, a @ b, lambda x: x.reshape(-1, 8)
        )

    def table(x):
        addresses = place.address(x) + np.arange(count) * (x.nbytes // count)
        return Pointers(place.put(addresses), place.dtype, tuple(x.shape[1:]), alignment=16)

    function = getattr(gemmgen, f"gemm_{mode}")
    return check_each_kind(place, function, list(map(table, factors)), d, a @ b, table)
