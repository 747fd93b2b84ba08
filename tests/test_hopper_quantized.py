"""The hopper family on quantized operands, and on bytes that do not run along k."""

import numpy as np
import pytest

import gemmgen
from gemmgen import take
from gemmgen.runtime.cards import present_cards
from tests.support import references
from tests.support.products import check_product, configs
from tests.support.quantized import ACTIVATIONS, E4M3, FORMATS, Format, drawn, quantized

SIZES = [5, 0, 150, 33]
ROWS = sum(SIZES)


def check(place, pattern, function, arrays, expected, **options):
    """With the first configuration that matches, and on a card with the first few."""
    d = place.output(expected.shape, "float32")
    found = configs(f"hopper.*{pattern}", function, *arrays, out=d.array, **options)
    for config in found[: 4 if present_cards() else 1]:
        d.reset()
        function(*arrays, out=d.array, config=config, **options)
        d.check(expected)


def difference(gate):
    return {"gate": gate, "epilogue": lambda x, y: x - 2 * y} if gate else {}


def gated(product, gate):
    x, y = references.columns(product, gate) if gate else (product, 0)
    return x - 2 * y


@pytest.mark.parametrize(
    ("form", "dtype", "gate", "pattern"),
    [
        ("mxfp4", "bfloat16", "interleaved", "x256-"),
        ("int4-zeros", "float16", "halves", "x128-4-"),
        ("nvfp4", "float16", None, "x128-"),
        ("block-fp8", "bfloat16", None, "256x.*2blocks"),
    ],
)
def test_weights_are_widened_in_registers(hopper, form, dtype, gate, pattern):
    """k ends inside a step, a block and a word; the last group's matrix is not picked."""
    place, experts = hopper, np.array([2, 1, 0, -1])
    w, values = drawn(place, form, 3, 304, 334)
    a, values = place.integers(ROWS, 334), values[experts] * (experts >= 0)[:, None, None]
    arrays = place.input(a, dtype), take(w, place.put(experts)).mT, place.put(np.cumsum(SIZES))
    expected = gated(references.ragged(a, values.mT, SIZES)[0], gate)
    check(place, pattern, gemmgen.gemm_ragged, arrays, expected, **difference(gate))


def test_few_taken_tokens_share_a_long_k(hopper):
    place, sizes = hopper, [1, 2]
    (w, values), a = drawn(place, "int4", 2, 128, 2880), place.integers(4, 2880)
    rows = np.array([3, -1, 0])
    arrays = take(place.input(a, "bfloat16"), place.put(rows)), w.mT, place.put(np.cumsum(sizes))
    expected = references.ragged(a[rows] * (rows >= 0)[:, None], values.mT, sizes)[0]
    check(place, "tma-elastic-sliced", gemmgen.gemm_ragged, arrays, expected)


def test_a_quantized_left_factor_times_a_row_major_one(hopper):
    place = hopper
    (a, values), b = drawn(place, "uint8", 2, 140, 300), place.integers(2, 300, 70)
    check(place, "x128-", gemmgen.gemm, (a, place.input(b, "bfloat16")), values @ b)


def test_codes_past_the_end_of_k_are_not_multiplied(hopper):
    """TMA's zeros there would widen to -8 times the scale, which float16 does not hold."""
    place, form = hopper, Format("uint4", "float16", (1, 128), 8)
    codes = place.random.integers(7, 10, (64, 200))
    (w, values), a = (
        quantized(place, form, codes, np.full((64, 2), 2**15), 8),
        place.integers(3, 200),
    )
    check(place, "", gemmgen.gemm, (place.input(a, "float16"), w.T), a @ values.T)


@pytest.mark.parametrize(
    ("left", "right", "gate", "pattern"),
    [
        (ACTIVATIONS, FORMATS["block-fp8"], "halves", "128x128.*cooperative-tma-scaled"),
        (ACTIVATIONS, FORMATS["block-fp8-ue8m0"], None, "x192"),
        (*[Format("int8", "bfloat16", (1, 32))] * 2, "interleaved", ""),
    ],
)
def test_sums_are_scaled_block_by_block(hopper, left, right, gate, pattern):
    place = hopper
    (a, tokens), (w, values) = drawn(place, left, 40, 1200), drawn(place, right, 4, 512, 1200)
    rows = place.random.integers(-1, 40, ROWS)
    arrays = take(a, place.put(rows)), w.mT, place.put(np.cumsum(SIZES))
    product = references.ragged(tokens[rows] * (rows >= 0)[:, None], values.mT, SIZES)[0]
    check(place, pattern, gemmgen.gemm_ragged, arrays, gated(product, gate), **difference(gate))


@pytest.mark.parametrize(("block", "gate", "storer"), [(128, "halves", "tma"), (32, None, "rows")])
def test_a_quantized_output(hopper, block, gate, storer):
    place, n = hopper, 256 if storer == "tma" else 150
    (a, tokens), (w, values) = (
        drawn(place, ACTIVATIONS, ROWS + 3, 200),
        drawn(place, "block-fp8", 4, n * (2 if gate else 1), 200),
    )
    x = np.zeros((ROWS + 3, -(-n // block) * block), np.float32)
    x[:ROWS, :n] = gated(references.ragged(tokens[:ROWS], values.mT, SIZES)[0], gate)
    scales = np.maximum(abs(x.reshape(len(x), -1, block)).max(-1), np.float32(1e-4)) / 448
    codes, found = place.output((len(x), n), E4M3), place.output(scales.shape, "float32")
    options = {"out": gemmgen.Quantized(codes.array, found.array, (1, block)), **difference(gate)}
    arrays = a, w.mT, place.put(np.cumsum(SIZES))
    config = configs(f"hopper.*-{storer}", gemmgen.gemm_ragged, *arrays, **options)[0]
    gemmgen.gemm_ragged(*arrays, config=config, **options)
    found.check(scales)
    codes.check((x / scales.repeat(block, 1))[:, :n])


@pytest.mark.parametrize(("dtype", "turned"), [("int8", "b"), (E4M3, "ab")])
def test_bytes_are_turned_in_their_stage(hopper, dtype, turned):
    layouts = {"transposed": "a" in turned}, {}, {}
    out = {"out_dtype": "float32", "max_workspace": 0, "most": 3 if present_cards() else 1}
    check_product(hopper, "hopper", dtype, (2, 200, 300, 270), layouts, **out)
