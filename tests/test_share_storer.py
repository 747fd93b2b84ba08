"""A pipelined tile's whole shares, which skip the row storer, beside edges that do not."""

import numpy as np
import pytest

import gemmgen
from tests.support.products import configs


@pytest.fixture
def nvidia(card):
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD has no pipelined tile")
    return card


def pipelined(*arrays, **options):
    return configs(r"staged.*\d-pipelined$", gemmgen.gemm, *arrays, **options)[0]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_bias_and_an_index_that_skips_rows(nvidia, dtype):
    a, b, bias = nvidia.integers(70, 24), nvidia.integers(24, 72), nvidia.integers(72)
    rows, before = nvidia.random.permutation(80)[:70], nvidia.integers(80, 72)
    rows[[3, 41]] = -1, 80
    d = nvidia.output((80, 72), dtype, before)
    arrays = nvidia.input(a, dtype), nvidia.input(b, dtype)
    options = {"bias": nvidia.input(bias, dtype), "activation": "relu"}
    options["out"] = gemmgen.take(d.array, nvidia.put(rows))
    gemmgen.gemm(*arrays, **options, config=pipelined(*arrays, **options))
    kept, expected = (rows >= 0) & (rows < 80), before.copy()
    expected[rows[kept]] = np.maximum(a @ b + bias, 0)[kept]
    d.check(expected)


def test_an_interleaved_gate_into_a_wider_transposed_output(nvidia):
    a, b = nvidia.integers(136, 24), nvidia.integers(24, 144)
    d = nvidia.output((136, 72), "float32", transposed=True)
    arrays = nvidia.input(a, "bfloat16"), nvidia.input(b, "bfloat16")
    options = {"gate": "interleaved", "epilogue": lambda x, y: x - 2 * y, "out": d.array}
    gemmgen.gemm(*arrays, **options, config=pipelined(*arrays, **options))
    d.check(a @ b[:, ::2] - 2 * a @ b[:, 1::2])
