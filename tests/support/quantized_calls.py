"""Calls with quantized operands, in the form that `calls.py` has."""

import numpy as np

import gemmgen
from gemmgen import take
from tests.support import references
from tests.support.quantized import ACTIVATIONS, E4M3, blocks_of, drawn, spread


def experts(place):
    """Taken rows by gated MXFP4 weights, with an empty group and a partial block."""
    sizes, rows = [5, 0, 18], place.random.integers(0, 9, 23)
    (w, values), x = drawn(place, "mxfp4", 3, 44, 208), place.integers(9, 208)
    d, ends = place.output((23, 22), "float32"), place.put(np.cumsum(sizes))
    gate, up = references.columns(references.ragged(x[rows], values.mT, sizes)[0], "halves")
    arrays = take(place.input(x, "bfloat16"), place.put(rows)), w.mT, ends
    options = {"out": d.array, "gate": "halves", "epilogue": lambda x, y: x - y}
    return gemmgen.gemm_ragged, arrays, options, lambda: d.check(gate - up)


def adapters(place):
    """Taken matrices of int4, whose pairs and groups run along n, as in a backward pass."""
    (w, values), x = drawn(place, "int4", 4, 40, 140), place.integers(3, 7, 40)
    d, picks = place.output((3, 7, 140), "float32"), np.array([3, 0, 3])
    arrays = place.input(x, "bfloat16"), take(w, place.put(picks))
    return gemmgen.gemm, arrays, {"out": d.array}, lambda: d.check(x @ values[picks])


def shared(place):
    """A batch of quantized rows by one matrix of weights, which folds into one product."""
    (a, left), (w, values) = drawn(place, "mxfp8", 6, 1, 80), drawn(place, "mxfp8", 40, 80)
    d = place.output((6, 1, 40), "float32")
    return gemmgen.gemm, (a, w.T), {"out": d.array}, lambda: d.check(left @ values.T)


def dispatched(place):
    """Block fp8 with counts, the rows of A's scales contiguous, and a quantized result."""
    a, left = drawn(place, ACTIVATIONS, 2, 12, 272, scale_layout={"transposed": True})
    (w, values), counts = drawn(place, "block-fp8", 2, 150, 272), np.array([12, 5])
    is_counted, product = np.arange(12)[:, None] < counts[:, None, None], left @ values.mT
    out, check = _quantized_output(place, product, is_counted)
    return gemmgen.gemm, (a, w.mT), {"out": out, "counts": place.put(counts)}, check


def pointers(place):
    """A list of int4 matrices with zero points."""
    weights, x = [drawn(place, "int4-zeros", 24, 72) for _ in range(3)], place.integers(3, 5, 72)
    d = [place.output((5, 24), "float32") for _ in x]
    arrays = [place.input(each, "float16") for each in x], [w.T for w, _ in weights]

    def check():
        for out, left, (_, values) in zip(d, x, weights, strict=True):
            out.check(left @ values.T)

    return gemmgen.gemm_array, arrays, {"out": [x.array for x in d]}, check


def groups(place):
    """NVFP4 matrices of several sizes as A, and quantized results."""
    sizes = [(20, 40, 96), (3, 70, 34), (0, 8, 16)]
    weights = [drawn(place, "nvfp4", m, k) for m, _, k in sizes]
    x = [place.integers(k, n) for _, n, k in sizes]
    outs, checks = zip(
        *(_quantized_output(place, w @ y) for (_, w), y in zip(weights, x, strict=True)),
        strict=True,
    )
    arrays = [w for w, _ in weights], [place.input(each, "bfloat16") for each in x]
    return gemmgen.gemm_grouped, arrays, {"out": list(outs)}, lambda: [x() for x in checks]


def _quantized_output(place, product, is_written=True):
    block, starts = (1, 32), np.arange(0, product.shape[-1], 32)
    amax = np.maximum(np.maximum.reduceat(abs(product), starts, -1), 1e-4)
    codes = place.output(product.shape, E4M3, values=1)
    scales = place.output(blocks_of(product.shape, block), "float32", values=1)

    def check():
        scales.check_near(np.where(is_written, amax / 448, 1))
        codes.check_near(
            np.where(is_written, product / spread(amax / 448, product.shape, block), 1)
        )

    return gemmgen.Quantized(codes.array, scales.array, block), check


CALLS = [experts, adapters, shared, dispatched, pointers, groups]
"""Given a place: a function, its arrays and options, and what checks the outputs."""
