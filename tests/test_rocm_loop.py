"""The k loop on AMD's largest chips: what it costs, and the operands that its quick loads miss."""

import mmap

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder
from tests.support.assembler import amd_assembly
from tests.support.products import check_product, configs
from tests.support.steady_path import others_for_each_multiplication, steady_path

_NO_RESERVE = 0x4000

pytestmark = pytest.mark.parametrize("target", ["gfx942", "gfx950"])


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize(
    ("count", "m", "n", "k"), [(16, 2048, 2048, 2048), (128, 0, 1536, 2048), (128, 0, 2048, 768)]
)
def test_the_loop_is_mostly_matrix_instructions(target, count, m, n, k, is_transposed):
    """With no m, the groups are experts, which share 32768 rows."""
    b = Placeholder((count, k, n), "bfloat16", (n * k, 1, k) if is_transposed else None)
    a, ends = (
        Placeholder((count, m, k) if m else (32768, k), "bfloat16"),
        Placeholder((count,), "int32"),
    )
    call = (gemmgen.gemm, a, b) if m else (gemmgen.gemm_ragged, a, b, ends)
    step = steady_path(amd_assembly(target, *call))
    most = {"gfx942": 1.3, "gfx950": 1.5}[target] if is_transposed else 2
    assert others_for_each_multiplication(step) <= most
    if target == "gfx950":
        assert all(x.endswith(" lds") for x in step if "_load_" in x)
        assert any("ds_read_b64_tr_b16" in x for x in step) != is_transposed
        last = max(i for i, x in enumerate(step) if x.startswith("v_mfma"))
        assert [i > last for i, x in enumerate(step) if "vmcnt(0)" in x] == [True]


def spread_out(lanes, values, strides):
    """Only the pages that hold the values take any memory."""
    span = sum((size - 1) * x for size, x in zip(values.shape, strides, strict=True))
    flags = mmap.MAP_PRIVATE | _NO_RESERVE
    memory = np.frombuffer(mmap.mmap(-1, 2 * span + 16, flags), np.float16)
    array = lanes.strided(memory, values.shape, strides, 0)
    array[...] = values
    return array


@pytest.mark.parametrize(
    "strides",
    [(2**32, 256, 1), (2**8, 2**24 + 2**9, 1)],
    ids=["far problems", "far rows"],
)
def test_factors_past_4_gib(lanes, target, strides):
    lanes.target = target
    a, b, d = lanes.integers(2, 150, 200), lanes.integers(2, 200, 72), lanes.output((2, 150, 72))
    arrays = spread_out(lanes, a, strides), spread_out(lanes, b, strides)
    config = configs("64x64x64.*aligned16,16$", gemmgen.gemm, *arrays, out=d.array)[0]
    gemmgen.gemm(*arrays, out=d.array, config=config)
    d.check(a @ b)


def test_rows_that_an_index_does_not_pick_are_zeros(lanes, target):
    lanes.target = target
    a, b, index = lanes.integers(50, 200), lanes.integers(200, 72), np.arange(150) * 7 % 50
    index[[3, 149]] = -1, 50
    arrays = gemmgen.take(lanes.input(a), lanes.put(index.astype(np.int32))), lanes.input(b)
    config = configs("128x256.*aligned16,16$", gemmgen.gemm, *arrays)[0]
    picked = np.where(((index >= 0) & (index < 50))[:, None], a[index % 50], 0)
    lanes.check(gemmgen.gemm(*arrays, config=config), picked @ b)


def test_the_order_for_eight_caches_misses_no_tile(lanes, target):
    """There is a whole round of runs, a round of shorter ones, and a few blocks more."""
    lanes.target = target
    check_product(lanes, "staged-64x64x64.*16$", "float16", (256 + 5 * 8 + 3, 2, 3, 8))
