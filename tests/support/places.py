"""Operands on the CPU or on a card, set in padding that shows any stray read or write.

Values are small integers, so every sum is exact and results are compared for equality.
"""

import numpy as np
import pytest

from gemmgen.arrays.numpy_library import NUMPY_DTYPES

GUARD = -77
MARGIN = 64


class Place:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def integers(self, *shape):
        return self.random.integers(-3, 4, shape).astype(np.float64)

    def numbers(self, dtype, *shape):
        """Integers, with imaginary parts if the type has them."""
        real = self.integers(*shape)
        return real + 1j * self.integers(*shape) if "complex" in dtype else real

    def input(self, values, dtype=None, **layout):
        """Padded with NaN."""
        return Stored(self, np.asarray(values), dtype or self.dtype, np.nan, **layout).array

    def output(self, shape, dtype=None, values=np.nan, **layout):
        """NaN between guard values."""
        return Stored(self, np.broadcast_to(values, shape), dtype or self.dtype, GUARD, **layout)

    def check(self, array, expected):
        actual = self.get(array)
        assert actual.shape == np.shape(expected)
        assert_same(actual, np.asarray(expected).astype(actual.dtype))


class Host(Place):
    dtype, other_dtype = "float32", "float64"

    def put(self, values):
        return values.copy()

    def get(self, array):
        return array

    def strided(self, memory, shape, strides, offset):
        return strided(memory, shape, strides, offset)

    def address(self, array):
        return array.ctypes.data


class Card(Place):
    dtype, other_dtype = "float16", "bfloat16"

    def __init__(self):
        super().__init__()
        self.torch = pytest.importorskip("torch")

    def put(self, values):
        if values.dtype.name != "bfloat16":
            return self.torch.from_numpy(values.copy()).cuda()
        return self.torch.from_numpy(values.copy().view(np.int16)).cuda().view(self.torch.bfloat16)

    def get(self, array):
        if array.dtype != self.torch.bfloat16:
            return array.cpu().numpy()
        return array.view(self.torch.int16).cpu().numpy().view(NUMPY_DTYPES["bfloat16"])

    def strided(self, memory, shape, strides, offset):
        return memory.as_strided(shape, strides, offset)

    def address(self, array):
        return array.data_ptr()


class Stored:
    """Rows are padded and start on 16 bytes, unless `pitch`, `strides` or `shift` say otherwise."""

    def __init__(
        self, place, values, dtype, fill, transposed=False, pitch=None, strides=None, shift=0
    ):
        self.place = place
        strides = strides or padded_strides(values.shape, transposed, pitch)
        reach = sum(max(size - 1, 0) * x for size, x in zip(values.shape, strides, strict=True))
        self.window = values.shape, strides, MARGIN + shift
        self.before = np.full(reach + shift + 2 * MARGIN, fill, NUMPY_DTYPES[dtype])
        strided(self.before, *self.window)[...] = values
        self.memory = place.put(self.before)
        self.array = place.strided(self.memory, *self.window)

    def check(self, expected):
        assert np.shape(expected) == self.window[0]
        wanted, actual = self.before.copy(), self.place.get(self.memory)
        strided(wanted, *self.window)[...] = expected
        assert_same(strided(actual, *self.window), strided(wanted, *self.window))
        assert_same(actual, wanted)

    def check_untouched(self):
        assert_same(self.place.get(self.memory), self.before)


def padded_strides(shape, transposed, pitch):
    if transposed:
        *batch, across, along = padded_strides((*shape[:-2], shape[-1], shape[-2]), False, pitch)
        return (*batch, along, across)
    if not shape:
        return ()
    strides, step = [1], pitch or (shape[-1] // 8 + 1) * 8
    for size in reversed(shape[:-1]):
        strides.insert(0, step)
        step *= max(size, 1)
    return tuple(strides)


def strided(memory, shape, strides, offset):
    in_bytes = [stride * memory.itemsize for stride in strides]
    return np.ndarray(shape, memory.dtype, memory, offset * memory.itemsize, in_bytes)


def assert_same(actual, expected):
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))
