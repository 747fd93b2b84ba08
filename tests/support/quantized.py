"""Quantized operands in each format that checkpoints use, with the values that they stand for."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import gemmgen
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from tests.support.places import Stored

E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E4M3 = "float8_e4m3fn"
NIBBLES = "uint4", "float4_e2m1fn"
_RAW = *NIBBLES, "uint8"
# As codes and as scales, these bytes are NaN, or else far from any value that a test draws.
_POISON = 0xFF


class Format(NamedTuple):
    """The block is that of an (n, k) matrix. `zeros` is a number, or "array"."""

    element: str
    scales: str
    block: tuple
    zeros: object = None


FORMATS = {
    "block-fp8": Format(E4M3, "float32", (128, 128)),
    "block-fp8-ue8m0": Format(E4M3, "float8_e8m0fnu", (128, 128)),
    "channel-fp8": Format(E4M3, "bfloat16", (1, None)),
    "channel-int8": Format("int8", "float16", (1, None)),
    "mxfp4": Format("float4_e2m1fn", "uint8", (1, 32)),
    "mxfp8": Format(E4M3, "uint8", (1, 32)),
    "nvfp4": Format("float4_e2m1fn", E4M3, (1, 16)),
    "int4": Format("uint4", "bfloat16", (1, 128), 8),
    "int4-zeros": Format("uint4", "float16", (1, 32), "array"),
    "uint8": Format("uint8", "bfloat16", (1, 128), 128),
}
ACTIVATIONS = Format(E4M3, "float32", (1, 128))


def drawn(place, form, *shape, **layout):
    """A Quantized and its values. Those have few bits, so that sums of them are exact."""
    form = FORMATS.get(form, form)
    return quantized(place, form, *drawn_parts(place, form, shape), **layout)


def drawn_parts(place, form, shape):
    """Codes, scales and zero points."""
    random = place.random
    if form.element in NIBBLES:
        codes = random.integers(0, 16, shape)
    elif form.element == "uint8":
        codes = random.integers(120, 137, shape)
    else:
        codes = place.integers(*shape).astype(NUMPY_DTYPES[form.element]).view(np.uint8)
    counts = blocks_of(shape, form.block)
    zeros = random.integers(0, 16, counts) if form.zeros == "array" else form.zeros
    return codes, 2.0 ** random.integers(-2, 2, counts), zeros


def quantized(place, form, codes, scales, zeros=None, scale_layout=None, **layout):
    """`codes` has the bits of each element. The layouts are as for `Stored`."""
    codes, is_e8m0 = codes.astype(np.uint8), form.scales == "uint8"
    scales = np.asarray(scales).astype(NUMPY_DTYPES["float8_e8m0fnu" if is_e8m0 else form.scales])
    is_raw, values = form.element in _RAW, values_of(form, codes, scales, zeros)

    def stored(x, dtype, own):
        raw = NUMPY_DTYPES[dtype]
        fill = np.full(raw.itemsize, _POISON, np.uint8).view(raw)[0]
        return Stored(place, x.view(raw), dtype, fill, **own).array

    if form.element in NIBBLES:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    own = {"pitch": scales.shape[-1] + 1} if scale_layout is None else scale_layout
    made = gemmgen.Quantized(
        stored(codes, "uint8" if is_raw else form.element, layout),
        stored(scales, form.scales, own),
        form.block,
        element=form.element if is_raw else None,
        zeros=stored(zeros.astype(np.uint8), "uint8", own) if np.ndim(zeros) else zeros,
    )
    return made, values


def values_of(form, codes, scales, zeros):
    if form.element == "float4_e2m1fn":
        values = E2M1[codes]
    else:
        is_raw = form.element in _RAW
        values = (codes if is_raw else codes.view(NUMPY_DTYPES[form.element])).astype(np.float64)
    values -= spread(zeros, codes.shape, form.block) if np.ndim(zeros) else zeros or 0
    return values * spread(scales.astype(np.float64), codes.shape, form.block)


class QuantizedOutput:
    """As a `Stored` output is, with codes and scales that must be those of NumPy's float32."""

    def __init__(self, place, shape, block, dtype=E4M3, **layout):
        self._block, self._dtype = block, dtype
        self.codes = place.output(shape, dtype, **layout)
        self.scales = place.output(blocks_of(shape, (1, block)), "float32")
        self.array = gemmgen.Quantized(self.codes.array, self.scales.array, (1, block))

    def reset(self):
        self.codes.reset()
        self.scales.reset()

    def check(self, expected):
        x, limits = np.asarray(expected, np.float32), ml_dtypes.finfo
        largest = 127 if self._dtype == "int8" else limits(NUMPY_DTYPES[self._dtype]).max
        amax = np.maximum.reduceat(abs(x), np.arange(0, x.shape[-1], self._block), axis=-1)
        scales = np.maximum(amax, np.float32(1e-4)) / np.float32(largest)
        self.scales.check(scales)
        self.codes.check(x / spread(scales, x.shape, (1, self._block)))


def blocks_of(shape, block):
    return *shape[:-2], *(-(-x // y) if y else 1 for x, y in zip(shape[-2:], block, strict=True))


def spread(blocks, shape, block):
    rows, columns = (np.arange(x) // (y or x + 1) for x, y in zip(shape[-2:], block, strict=True))
    return blocks[..., rows[:, None], columns]


def as_multiplied(values, dtype):
    """What a factor of this type rounds them to."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float64)
