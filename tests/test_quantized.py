import numpy as np
import pytest

import gemmgen
from gemmgen import take
from tests.support import references
from tests.support.quantized import ACTIVATIONS, drawn


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("mxfp4", "bfloat16"), ("int4-zeros", "float16"), ("block-fp8", "float32")],
)
def test_weights_forward_and_backward(host, form, dtype):
    place = host
    w, values = drawn(place, form, 2, 150, 200)
    for a, b, expected in [
        (place.integers(2, 21, 200), w.mT, values.mT),
        (place.integers(2, 21, 150), w, values),
    ]:
        place.check(gemmgen.gemm(place.input(a, dtype), b, out_dtype="float32"), a @ expected)
    a = place.integers(2, 1, 200)
    place.check(gemmgen.gemm(place.input(a, dtype), w.mT, out_dtype="float32"), a @ values.mT)


@pytest.mark.parametrize("gate", ["halves", "interleaved"])
def test_a_gate_on_ragged_groups(host, gate):
    place, sizes = host, [5, 0, 30]
    w, values = drawn(place, "int4", 3, 70, 200)
    a, ends = place.integers(35, 200), place.put(np.cumsum(sizes))
    options = {"gate": gate, "epilogue": lambda x, y: x - 2 * y, "out_dtype": "float32"}
    found = gemmgen.gemm_ragged(place.input(a, "bfloat16"), w.mT, ends, **options)
    x, y = references.columns(references.ragged(a, values.mT, sizes)[0], gate)
    place.check(found, x - 2 * y)


def test_both_factors_with_taken_rows_and_matrices(host):
    place, sizes = host, [5, 0, 30]
    (a, left), (w, values) = (
        drawn(place, ACTIVATIONS, 20, 300),
        drawn(place, "block-fp8", 4, 130, 300),
    )
    rows, experts = place.random.integers(-1, 20, 35), np.array([-1, 0, 3])
    a, w = take(a, place.put(rows)), take(w, place.put(experts))
    found = gemmgen.gemm_ragged(a, w.mT, place.put(np.cumsum(sizes)), out_dtype="float32")
    left, values = (
        left[rows] * (rows >= 0)[:, None],
        values[experts] * (experts >= 0)[:, None, None],
    )
    place.check(found, references.ragged(left, values.mT, sizes)[0])
