"""`quantize` and `dequantize`, and the checkpoints' layouts against transformers' own readers."""

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import Quantized, api
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.model.quantization import BYTES
from tests.support.places import assert_same, rounded
from tests.support.quantized import E4M3, FORMATS, as_multiplied, drawn, spread


def check_quantized(place, found, exact, rows=slice(None), power_of_two=False):
    """Its codes and its scales, in some rows, are those of the exact values."""
    codes, x = place.get(found.values)[rows], exact.astype(np.float32)
    amax, largest = abs(x), 127 if codes.dtype == np.int8 else ml_dtypes.finfo(codes.dtype).max
    for axis, side in zip((-2, -1), found.block, strict=True):
        starts = np.arange(0, x.shape[axis], side or x.shape[axis])
        amax = np.maximum.reduceat(amax, starts, axis)
    scales = np.maximum(amax, np.float32(1e-4)) / np.float32(largest)
    if power_of_two:
        scales = np.exp2(np.ceil(np.log2(scales, dtype=np.float64))).astype(np.float32)
    assert_same(place.get(found.scales)[rows], scales)
    assert_same(codes, rounded(x / spread(scales, x.shape, found.block), codes.dtype))


def awkward(place, dtype):
    """Blocks of every magnitude, of zeros, and with NaN."""
    x = place.random.normal(size=(2, 150, 200)) * np.exp2(place.random.integers(-20, 9, (150, 1)))
    x[0, 130:], x[1, 3, 199], x[1, 4, :32] = 0, np.nan, 448
    return as_multiplied(x, dtype)


@pytest.mark.parametrize(
    ("side", "dtype", "codes"), [(128, "bfloat16", E4M3), (32, "float32", "int8")]
)
def test_a_row_of_blocks_is_one_launch(place, side, dtype, codes, monkeypatch):
    x, calls, run = awkward(place, dtype), [], api._strided
    monkeypatch.setattr(api, "_strided", lambda *given: calls.append(0) or run(*given))
    check_quantized(place, gemmgen.quantize(place.input(x, dtype), (1, side), codes), x)
    assert len(calls) == 1


def test_taken_rows(place):
    x, rows = awkward(place, "float16")[0], np.array([149, -1, 3, 3])
    found = gemmgen.quantize(gemmgen.take(place.input(x, "float16"), place.put(rows)), (1, 128))
    check_quantized(place, found, x[rows] * (rows >= 0)[:, None])


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("block", [(128, 128), (1, None), (None, None), (32, 1), (16, 256)])
def test_any_block(place, block, power_of_two):
    x = awkward(place, "float32")
    given = place.input(x, "float32", transposed=True)
    found = gemmgen.quantize(given, block, power_of_two=power_of_two)
    check_quantized(place, found, x, power_of_two=power_of_two)


def test_tensors_get_what_arrays_do(host, device):
    import torch

    x = awkward(host, "float32")
    for block, power_of_two in [((1, 128), True), ((64, 16), False)]:
        given = torch.from_numpy(x).to(device)
        found = gemmgen.quantize(given, block, torch.float8_e4m3fn, power_of_two=power_of_two)
        codes = found.values.view(torch.uint8).cpu().numpy().view(NUMPY_DTYPES[E4M3])
        same = Quantized(codes, found.scales.cpu().numpy(), block)
        check_quantized(host, same, x, power_of_two=power_of_two)
        assert_same(found.mT.dequantize(torch.float32).cpu().numpy().mT, same.dequantize("float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(1, 128), (128, 128)])
def test_both_ways_in_a_graph(gpu, block):
    torch, x = gpu.torch, gpu.input(np.zeros((2, 150, 200)), "bfloat16")
    gemmgen.quantize(x, block).dequantize("float32")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = gemmgen.quantize(x, block)
        again = found.dequantize("float32")
    x.copy_(gpu.input(values := awkward(gpu, "bfloat16"), "bfloat16"))
    graph.replay()
    check_quantized(gpu, found, values)
    assert_same(gpu.get(again), gpu.get(found.dequantize("float32")))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 3)])
def test_nothing_to_quantize(shape):
    for block in [(1, 32), (None, None)]:
        assert gemmgen.quantize(np.zeros(shape), block).dequantize("float16").shape == shape


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(4), {}, r"x has shape \(4,\)"),
        (np.ones((4, 4), np.int32), {}, "x has type int32"),
        ([[1.0]], {}, "x is a list"),
        (gemmgen.Placeholder((4, 4), "float32"), {}, "x is a Placeholder"),
        (np.ones((4, 4)), {"dtype": "float16"}, "dtype is float16"),
        (np.ones((4, 4)), {"dtype": "uint4"}, "dtype has type uint4"),
        (np.ones((4, 4)), {"power_of_two": "yes"}, "power_of_two is 'yes'"),
        (np.ones((4, 4)), {"block": (1, 48)}, r"block is \(1, 48\)"),
    ],
)
def test_what_cannot_be_quantized_is_refused(x, options, message):
    with pytest.raises(gemmgen.Error, match=message):
        gemmgen.quantize(x, **{"block": (1, 32), **options})


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_is_dequantized_either_way_round(place, form):
    w, values = drawn(place, form, 2, 150, 200)
    place.check(w.dequantize("float64"), values)
    place.check(w.mT.dequantize("bfloat16"), values.mT)


@pytest.mark.parametrize("dtype", BYTES)
def test_every_code_and_every_e8m0_scale(place, dtype):
    every = np.arange(256, dtype=np.uint8)
    codes, scales = np.tile(every, (256, 1)).view(NUMPY_DTYPES[dtype]), every[:, None]
    w = Quantized(place.put(codes), place.put(scales), (1, None))
    powers = np.where(scales == 255, np.nan, np.exp2(scales - 127.0))
    with np.errstate(all="ignore"):
        for result in ("float32", "float64"):
            place.check(w.dequantize(result), codes.astype(np.float64) * powers)


def test_what_cannot_be_dequantized_is_refused():
    w = Quantized(np.ones((1, 1), np.int8), np.ones((1, 1), np.float32), (1, 1))
    with pytest.raises(TypeError, match="dtype is int8"):
        w.dequantize("int8")
    with pytest.raises(TypeError, match="no values to read"):
        Quantized(gemmgen.Placeholder((1, 1), "int8"), w.scales, (1, 1)).dequantize("float32")
    with pytest.raises(TypeError, match="Pointers has no one shape"):
        gemmgen.Pointers.of([w]).dequantize("float32")


@pytest.mark.parametrize("form", ["block-fp8", "ue8m0", "mxfp8", "deepseek-v4", "gpt-oss"])
def test_a_checkpoints_tensors_mean_what_transformers_reads(device, form):
    """Each is given as the manual says, and multiplied by the identity too."""
    import torch

    pytest.importorskip("transformers")
    from transformers.integrations import finegrained_fp8, mxfp4

    def random_bytes(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    n, k = 256, 384
    if form == "gpt-oss":
        blocks, scales = random_bytes(0, 256, 2, n, 12, 16), random_bytes(110, 140, 2, n, 12)
        expected = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
        w = Quantized(blocks.flatten(-2), scales, (1, 32), element="float4_e2m1fn")
    else:
        block = (1, 32) if form in ("mxfp8", "deepseek-v4") else (128, 128)
        scales = random_bytes(110, 140, n // block[0], k // block[1])
        scales = scales if form == "mxfp8" else scales.view(torch.float8_e8m0fnu)
        scales = torch.rand(scales.shape, device=device) if form == "block-fp8" else scales
        if form == "deepseek-v4":
            weight = random_bytes(0, 256, n, k // 2).view(torch.int8)
            w = Quantized(weight, scales, block, element="float4_e2m1fn")
        else:
            weight = (50 * torch.randn(n, k, device=device)).to(torch.float8_e4m3fn)
            w = Quantized(weight, scales, block)
        expected = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(
            weight, scales, torch.float32
        )
    assert torch.equal(w.dequantize(torch.float32), expected)
    assert torch.equal(gemmgen.gemm(torch.eye(k, device=device), w.mT), expected.mT)


def test_compiled_code_makes_and_reads_a_quantized(device):
    import torch

    def there_and_back(x):
        made = gemmgen.quantize(x, (1, 128))
        return Quantized(made.values, made.scales, (1, 128)).mT.dequantize(torch.float32)

    x = torch.randn(20, 200, dtype=torch.bfloat16, device=device)
    compiled = torch.compile(there_and_back, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), there_and_back(x))
