"""The cpu family's own ways with quantized factors and outputs."""

import re

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import take
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.targets.chip import chip_named, runs_on_host
from tests.support import references
from tests.support.fences import fenced_on_host
from tests.support.products import configs
from tests.support.quantized import (
    E4M3,
    FORMATS,
    NIBBLES,
    Format,
    QuantizedOutput,
    as_multiplied,
    drawn,
    quantized,
    spread,
)

ONE_ROW, FEW_ROWS, PACKED = "cpu-1x", "cpu-4x", "cpu-(?![14]x)"
AVX2, AVX512 = "x86-64-v3", "x86-64-v4"


def run(tile, target, function, *arrays, **options):
    """With the first candidate that matches, on the host unless a target is named."""
    if target and not runs_on_host(chip_named(target)):
        pytest.skip(f"this processor does not run {target}")
    config = configs(tile, function, *arrays, target=target, **options)[0]
    return gemmgen.plan(function, *arrays, target=target, config=config, **options)(*arrays)


def scales_to_both_ends(name):
    """Every one of 8 bits."""
    dtype = NUMPY_DTYPES["float8_e8m0fnu" if name == "uint8" else name]
    if dtype.itemsize == 1:
        return np.arange(256, dtype=np.uint8).view(dtype)
    limits = ml_dtypes.finfo(dtype)
    ends = [limits.smallest_subnormal, limits.smallest_normal, limits.max, np.inf, np.nan]
    return np.array([*ends, 0, -1, 1 + limits.eps], dtype)


@pytest.mark.parametrize(
    ("form", "dtype", "tile", "target"),
    [
        ("mxfp4", "bfloat16", ONE_ROW, AVX512),
        ("mxfp4", "float16", PACKED, None),
        ("nvfp4", "float32", ONE_ROW, AVX512),
        ("nvfp4", "bfloat16", ONE_ROW, AVX2),
        ("int4-zeros", "float16", ONE_ROW, AVX512),
        (Format("uint4", "float32", (1, 64), 7), "bfloat16", ONE_ROW, AVX2),
        ("uint8", "bfloat16", ONE_ROW, None),
        ("channel-int8", "float32", ONE_ROW, None),
        ("mxfp8", "bfloat16", ONE_ROW, None),
        (Format("float8_e5m2", "float32", (1, 16)), "float16", ONE_ROW, AVX2),
    ],
    ids=str,
)
def test_every_code_by_scales_to_both_ends(host, form, dtype, tile, target):
    """Each sum has one of them. The weights are multiplied as float32 holds them."""
    form, k = FORMATS.get(form, form), 170
    count, scales = 16 if form.element in NIBBLES else 256, scales_to_both_ends(form.scales)
    every, scales = (x.ravel() for x in np.meshgrid(range(count), scales))
    blocks = len(every), -(-k // (form.block[1] or k))
    zeros = host.random.integers(0, 16, blocks) if form.zeros == "array" else form.zeros
    codes = np.zeros((len(every), k), np.uint8)
    codes[:] = spread(zeros, codes.shape, form.block) if np.ndim(zeros) else zeros or 0
    places, a = host.random.integers(0, k, len(every)), host.random.choice([-1, 1], (1, k))
    codes[range(len(every)), places] = every
    with np.errstate(all="ignore"):
        w, values = quantized(host, form, codes, np.broadcast_to(scales[:, None], blocks), zeros)
        expected = (a * as_multiplied(values, "float32")).sum(-1)
    found = run(tile, target, gemmgen.gemm, host.input(a, dtype), w.T, out_dtype="float32")
    host.check(found, expected[None])


def fenced(array, side):
    """A copy that starts, or ends, where mapped memory does."""
    if not isinstance(array, np.ndarray):
        return array
    memory = fenced_on_host(-(-array.nbytes // 2**16) * 2**16)
    piece = memory[: array.nbytes] if side == "start" else memory[-array.nbytes :]
    copy = piece.view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    ("form", "is_along_k", "tile", "target"),
    [
        ("int4-zeros", True, FEW_ROWS, AVX512),
        ("nvfp4", True, FEW_ROWS, AVX2),
        ("block-fp8", True, FEW_ROWS, None),
        ("mxfp4", False, ONE_ROW, None),
        (Format("uint4", "bfloat16", (32, 1), "array"), False, ONE_ROW, None),
        ("int4-zeros", False, PACKED, AVX2),
        ("int4", True, PACKED, None),
    ],
    ids=str,
)
def test_partial_blocks_end_at_a_page(host, form, is_along_k, tile, target):
    """Groups have every height. Lines are shorter than a vector, or longer than a step."""
    sizes = [1, 2, 0, 3, 7]
    for shape, side in [((131, 4230), "end"), ((3, 18), "end"), ((3, 18), "start")]:
        w, values = drawn(host, form, len(sizes), *shape)
        w = w.with_parts(*(fenced(x, side) for x in w.parts))
        w, values = (w.mT, values.mT) if is_along_k else (w, values)
        a = host.integers(sum(sizes), values.shape[1])
        arrays = fenced(a.astype(ml_dtypes.bfloat16), side), w, np.cumsum(sizes)
        found = run(tile, target, gemmgen.gemm_ragged, *arrays, out_dtype="float32")
        host.check(found, references.ragged(a, values, sizes)[0])


@pytest.mark.parametrize(("gate", "is_along_k"), [("interleaved", True), ("halves", False)])
def test_a_gate_that_starts_inside_a_block_of_taken_matrices(host, gate, is_along_k):
    """The scales do not adjoin along a line, and the second half starts inside a byte."""
    form, index = Format("uint4", "bfloat16", (16, 32), "array"), np.array([2, -1, 0])
    w, values = drawn(host, form, 3, 270, 270, scale_layout={"transposed": True})
    w, values = take(w, index), values[index] * (index >= 0)[:, None, None]
    w, values = (w.mT, values.mT) if is_along_k else (w, values)
    a = host.integers(3, 2, 270)
    options = {"gate": gate, "epilogue": lambda x, y: x - 2 * y}
    found = run(f"{ONE_ROW}|{FEW_ROWS}", None, gemmgen.gemm, host.input(a), w, **options)
    x, y = references.columns(a @ values, gate)
    host.check(found, x - 2 * y)


@pytest.mark.parametrize("tile", [ONE_ROW, PACKED])
def test_offsets_cut_k_inside_blocks_and_bytes(host, tile):
    (w, values), a, ends = drawn(host, "int4-zeros", 37, 300), host.integers(2, 300), [45, 45, 300]
    found = run(tile, None, gemmgen.gemm_ragged, host.input(a), w.T, np.array(ends))
    cuts = map(slice, [0, *ends], ends)
    host.check(found, np.stack([a[:, x] @ values.T[x] for x in cuts]))


def test_weights_on_the_left_with_taken_rows(host):
    (w, values), b, rows = drawn(host, "nvfp4", 40, 200), host.integers(200, 3), [39, -1, 0, 7, 7]
    d = host.output((5, 3), transposed=True)
    arrays = take(w, np.array(rows)), host.input(b)
    config = configs("x4x", gemmgen.gemm, *arrays, out=d.array)[0]
    gemmgen.gemm(*arrays, out=d.array, config=config)
    d.check(values[rows] * (np.array(rows) >= 0)[:, None] @ b)


def test_threads_share_k(host):
    (w, values), a = drawn(host, "mxfp4", 20, 9002), host.integers(30, 9002)
    with gemmgen.configure(threads=2):
        host.check(run("sliced", None, gemmgen.gemm, host.input(a), w.T), a @ values.T)


def test_a_row_is_the_same_in_any_batch(host):
    w, _ = drawn(host, "int4", 70, 600)
    a = host.input(host.random.normal(size=(40, 600)))
    with gemmgen.configure(batch_invariant=True):
        host.check(gemmgen.gemm(a[3:5], w.T), gemmgen.gemm(a, w.T)[3:5])


@pytest.mark.parametrize(
    ("target", "lookup"), [(AVX512, r"vperm(ps|d)\b"), (AVX2, "vpshufb"), ("aarch64", "tbl")]
)
def test_decoding_looks_codes_up_in_registers(host, target, lookup):
    w, _ = drawn(host, "mxfp4", 256, 512)
    plan = gemmgen.plan(gemmgen.gemm, host.input(host.integers(1, 512)), w.T, target=target)
    assert re.match(ONE_ROW, str(plan.config))
    blocks = re.split(r"\n\.LBB|\n\t(?:j|b\.)", plan.ir("asm"))
    loops = [x for x in blocks if len(re.findall(r"vfmadd\w+ps|fmla", x)) == 8]
    assert any(re.search(lookup, x) and "cvt" not in x for x in loops)


@pytest.mark.parametrize(
    ("rows", "tile"), [(1, ONE_ROW), (2, FEW_ROWS), (8, FEW_ROWS), (64, PACKED)]
)
def test_few_rows_pack_no_weights(host, rows, tile):
    w, _ = drawn(host, "int4", 512, 1024)
    default = configs("", gemmgen.gemm, host.input(host.integers(rows, 1024)), w.T)[0]
    assert re.match(tile, str(default))


@pytest.mark.parametrize(("tile", "m"), [(ONE_ROW, 3), (PACKED, 53)])
def test_quantized_outputs_of_a_gate_with_no_workspace(host, tile, m):
    """Two blocks and two types. Rows end inside a block, and inside a tile."""
    for n, k in [(300, 150), (33, 0)]:
        a, b, bias = host.integers(2, m, k), host.integers(2, 2 * n, k).mT, host.integers(2 * n)
        bias[5], bias[n + 5] = np.nan, 1
        arrays = host.input(a, "bfloat16"), host.input(b, "bfloat16", transposed=True)
        first = QuantizedOutput(host, (2, m, n), 128)
        second = QuantizedOutput(host, (2, m, n), 32, "int8", transposed=True)
        options = {
            "out": (first.array, second.array),
            "bias": host.input(bias),
            "gate": "halves",
            "epilogue": lambda x, y: (x * y, x - y),
            "scale_d": (0.375, None),
            "max_workspace": 0,
        }
        config = configs(tile, gemmgen.gemm, *arrays, **options)[0]
        gemmgen.gemm(*arrays, **options, config=config)
        x, y = references.columns(a @ b + bias, "halves")
        first.check(x * y * 0.375)
        second.check(x - y)


@pytest.mark.parametrize(("tile", "sizes"), [(ONE_ROW, [2, 0, 1]), (PACKED, [50, 0, 7])])
def test_a_quantized_output_with_taken_rows_and_a_tail(host, tile, sizes):
    rows = sum(sizes) + 3
    a, b = host.integers(rows, 40), host.integers(3, 40, 270)
    order, d = host.random.permutation(rows + 2), QuantizedOutput(host, (rows + 2, 270), 128)
    index = np.where(np.arange(rows) == 1, -1, order[:rows])
    arrays = host.input(a), host.input(b), np.cumsum(sizes)
    options = {"out": take(d.array, index), "max_workspace": 0}
    config = configs(tile, gemmgen.gemm_ragged, *arrays, **options)[0]
    gemmgen.gemm_ragged(*arrays, **options, config=config)
    exact = np.zeros((rows + 2, 270))
    exact[order[: rows - 3]] = references.ragged(a[:-3], b, sizes)[0]
    d.check(np.where(np.isin(np.arange(rows + 2), index)[:, None], exact, np.nan))


def test_a_quantized_output_with_counts(host):
    a, b, counts = host.integers(3, 20, 40), host.integers(3, 40, 70), np.array([20, 0, 9])
    d = QuantizedOutput(host, (3, 20, 70), 32, "float8_e5m2")
    gemmgen.gemm(host.input(a, E4M3), host.input(b, E4M3), out=d.array, counts=counts)
    d.check(np.where(np.arange(20)[:, None] < counts[:, None, None], a @ b, np.nan))
