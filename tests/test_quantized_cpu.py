"""The cpu family's own ways with quantized factors and outputs."""

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import take
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from tests.support import references
from tests.support.places import rounded
from tests.support.products import configs
from tests.support.quantized import E4M3

ONE_ROW, PACKED = "cpu-1x", "cpu-(?!1x)"


class QuantizedOutput:
    def __init__(self, host, shape, block, dtype=E4M3, **layout):
        self.block, self.dtype = block, NUMPY_DTYPES[dtype]
        self.codes = host.output(shape, dtype, values=1, **layout)
        self.scales = host.output((*shape[:-1], -(-shape[-1] // block)), "float32", values=1)
        self.out = gemmgen.Quantized(self.codes.array, self.scales.array, (1, block))

    def check(self, exact, written=True):
        """`written` is a mask of the rows."""
        x, starts = exact.astype(np.float32), range(0, exact.shape[-1], self.block)
        largest = 127 if self.dtype == np.int8 else ml_dtypes.finfo(self.dtype).max
        amax = np.maximum.reduceat(abs(x), starts, axis=-1)
        scales = np.maximum(amax, np.float32(1e-4)) / np.float32(largest)
        codes = rounded(x / scales.repeat(self.block, -1)[..., : x.shape[-1]], self.dtype)
        self.scales.check(np.where(written, scales, 1))
        self.codes.check(np.where(written, codes.astype(np.float64), 1))


@pytest.mark.parametrize(("tile", "m"), [(ONE_ROW, 3), (PACKED, 53)])
def test_quantized_outputs_of_a_gate_with_no_workspace(host, tile, m):
    """Two blocks and two types, beside a reduction. Rows end inside a block, and inside a tile."""
    for n, k in [(300, 150), (33, 0)]:
        a, b, bias = host.integers(2, m, k), host.integers(2, 2 * n, k).mT, host.integers(2 * n)
        bias[5], bias[n + 5] = np.nan, 1
        arrays = host.input(a, "bfloat16"), host.input(b, "bfloat16", transposed=True)
        first = QuantizedOutput(host, (2, m, n), 128)
        second = QuantizedOutput(host, (2, m, n), 32, "int8", transposed=True)
        sums = host.output((2, m), "float32")
        options = {
            "out": (first.out, second.out, sums.array),
            "bias": host.input(bias),
            "gate": "halves",
            "epilogue": lambda x, y: (x * y, x - y, y.sum(-1)),
            "scale_d": (0.375, None, None),
        }
        room = {"max_workspace": 2**14}
        config = configs(tile, gemmgen.gemm, *arrays, **options, **room)[0]
        gemmgen.gemm(*arrays, **options, **room, config=config)
        x, y = references.columns(a @ b + bias, "halves")
        first.check(x * y * 0.375)
        second.check(x - y)
        sums.check(y.sum(-1))


@pytest.mark.parametrize(("tile", "sizes"), [(ONE_ROW, [2, 0, 1]), (PACKED, [50, 0, 7])])
def test_a_quantized_output_with_taken_rows_and_a_tail(host, tile, sizes):
    rows = sum(sizes) + 3
    a, b = host.integers(rows, 40), host.integers(3, 40, 270)
    order, d = host.random.permutation(rows + 2), QuantizedOutput(host, (rows + 2, 270), 128)
    index = np.where(np.arange(rows) == 1, -1, order[:rows])
    arrays = host.input(a), host.input(b), np.cumsum(sizes)
    options = {"out": take(d.out, index), "max_workspace": 0}
    config = configs(tile, gemmgen.gemm_ragged, *arrays, **options)[0]
    gemmgen.gemm_ragged(*arrays, **options, config=config)
    exact = np.zeros((rows + 2, 270))
    exact[order[: rows - 3]] = references.ragged(a[:-3], b, sizes)[0]
    d.check(exact, np.isin(np.arange(rows + 2), index)[:, None])


def test_a_quantized_output_with_counts(host):
    a, b, counts = host.integers(3, 20, 40), host.integers(3, 40, 70), np.array([20, 0, 9])
    d = QuantizedOutput(host, (3, 20, 70), 32, "float8_e5m2")
    gemmgen.gemm(host.input(a, E4M3), host.input(b, E4M3), out=d.out, counts=counts)
    d.check(a @ b, np.arange(20)[:, None] < counts[:, None, None])
