"""The hopper family, as far as ptxas can check it."""

import pytest

import gemmgen
from gemmgen import Placeholder, Pointers
from gemmgen.plans.planned import planned_call
from tests.support.assembler import assemble, spilled_bytes
from tests.support.depth import is_thorough
from tests.support.products import configs

SIDE = 2048


def matrices(dtype, *batch, transposed=False):
    strides = [SIDE * SIDE] * len(batch) + ([1, SIDE] if transposed else [SIDE, 1])
    return Placeholder((*batch, SIDE, SIDE), dtype, strides)


def arguments(mode, dtype="bfloat16", transposed="b"):
    def operand(name, *batch):
        return matrices(dtype, *batch, transposed=name in transposed)

    offsets = Placeholder((8,), "int32")
    return {
        "strided": (gemmgen.gemm, [operand("a", 8), operand("b", 8)]),
        "array": (gemmgen.gemm_array, [[operand("a")] * 8, [operand("b")] * 8]),
        "grouped": (gemmgen.gemm_grouped, [[operand("a")] * 8, [operand("b")] * 8]),
        "ragged": (gemmgen.gemm_ragged, [operand("a"), operand("b", 8), offsets]),
        "ragged-k": (gemmgen.gemm_ragged, [operand("a"), operand("b"), offsets]),
    }[mode]


def check_assembles_cleanly(function, arrays, **options):
    ptx, report = assemble("sm_90a", function, arrays, **options)
    for instruction in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"):
        assert instruction in ptx
    assert spilled_bytes(report) == 0, report
    # With fewer, the consumers would wait forever for the registers that they ask for.
    assert "Used 168 registers" in report
    return ptx


@pytest.mark.parametrize(
    ("mode", "pattern"),
    [("strided", "hopper"), ("grouped", "claimed|256x192"), ("ragged", "claimed|pingpong-tma$")],
)
def test_every_candidate(mode, pattern):
    function, arrays = arguments(mode)
    found = configs(pattern, function, *arrays, target="sm_90a")
    for config in found if is_thorough() else found[::3]:
        check_assembles_cleanly(function, arrays, config=config)


def test_the_sliced_candidates():
    arrays = Placeholder((200, 100_000), "float16"), Placeholder((100_000, 200), "float16")
    for config in configs("hopper.*sliced", gemmgen.gemm, *arrays, target="sm_90a"):
        check_assembles_cleanly(gemmgen.gemm, arrays, config=config)


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_type_and_transpose(dtype, transposed):
    check_assembles_cleanly(*arguments("strided", dtype, transposed))


@pytest.mark.parametrize(("mode", "transposed"), [("array", ""), ("ragged-k", "a")])
def test_the_other_walkers(mode, transposed):
    check_assembles_cleanly(*arguments(mode, transposed=transposed))


@pytest.mark.parametrize("mode", ["strided", "ragged"])
def test_the_whole_epilogue(mode):
    function, arrays = arguments(mode)
    bias = Placeholder((SIDE,), "float32")
    check_assembles_cleanly(function, arrays, c=matrices("bfloat16"), bias=bias, activation="relu")


@pytest.mark.parametrize("pitch", [SIDE, SIDE + 1])
def test_each_storer(pitch):
    out = Placeholder((8, SIDE, SIDE), "float32", (SIDE * pitch, pitch, 1))
    check_assembles_cleanly(*arguments("strided"), out=out)


@pytest.mark.parametrize("n", [49, 77, 197])
def test_the_bulk_storer(n):
    arrays = (
        Placeholder((900, n, 64), "float16"),
        Placeholder((900, 64, n), "float16", (64 * n, 1, 64)),
    )
    config = configs("-bulk", gemmgen.gemm, *arrays, target="sm_90a")[0]
    assert "cp.async.bulk.global" in check_assembles_cleanly(gemmgen.gemm, arrays, config=config)


@pytest.mark.parametrize(("gate", "transposed"), [("halves", "b"), ("interleaved", "")])
def test_a_gate_is_one_wide_product(gate, transposed):
    function, arrays = arguments("ragged", transposed=transposed)
    options = {"activation": "swiglu", "gate": gate}
    (config,) = configs(
        "hopper-128x128.*cooperative-tma$", function, *arrays, target="sm_90a", **options
    )
    assert "m64n256k16" in check_assembles_cleanly(function, arrays, config=config, **options)


@pytest.mark.parametrize(("dtype", "types"), [("int8", "s32.s8.s8"), ("float8_e5m2", "f32.e5m2")])
def test_eight_bit_factors(dtype, types):
    assert types in check_assembles_cleanly(*arguments("strided", dtype))


@pytest.mark.parametrize(("transposed", "pattern"), [("", "256x256.*elastic"), ("a", "-256x128")])
def test_tf32_from_registers(transposed, pattern):
    function, arrays = arguments("strided", "float32", transposed)
    config = configs(pattern, function, *arrays, target="sm_90a", compute="tf32")[0]
    assert "f32.tf32.tf32" in check_assembles_cleanly(
        function, arrays, config=config, compute="tf32"
    )


def test_a_bias_and_an_interleaved_gate_keep_the_largest_tile():
    function, arrays = arguments("ragged")
    options = {"gate": "interleaved", "activation": "swiglu"}
    options["bias"] = Placeholder((8, SIDE), "bfloat16")
    (config,) = configs("192x128.*claimed", function, *arrays, target="sm_90a", **options)
    check_assembles_cleanly(function, arrays, config=config, **options)


def test_one_binary_serves_all_sizes():
    def recipe(m, n, k, count, **options):
        a, b, d = (
            Pointers(Placeholder((count,), "int64"), "float16", shape)
            for shape in [(m, k), (k, n), (m, n)]
        )
        return planned_call(gemmgen.gemm_array, [a, b], "sm_90a", {"out": d, **options}).recipe

    large = recipe(4096, 4096, 4096, 2)
    assert recipe(3, 24, 8, 1000, config=large.config) == large


def quantized_experts(element, block, scales):
    values = Placeholder((8, SIDE, SIDE // 2), "uint8") if element else matrices("float8_e4m3fn", 8)
    counts = Placeholder((8, SIDE // block[0], SIDE // block[1]), scales)
    return gemmgen.Quantized(values, counts, block, element=element).mT


@pytest.mark.parametrize("pattern", ["32x128x256", "256x256x64"])
def test_four_bit_weights_are_widened_in_registers(pattern):
    function, (a, _, offsets) = arguments("ragged")
    arrays = a, quantized_experts("float4_e2m1fn", (1, 32), "uint8"), offsets
    (config,) = configs(f"hopper-{pattern}", function, *arrays, target="sm_90a")
    assert "mul.rn.bf16x2" in check_assembles_cleanly(function, arrays, config=config)


def test_block_scales_keep_the_largest_tile():
    function, (a, _, offsets) = arguments("ragged", "float8_e4m3fn")
    a = gemmgen.Quantized(a, Placeholder((SIDE, SIDE // 128), "float32"), (1, 128))
    arrays = a, quantized_experts(None, (128, 128), "float32"), offsets
    (config,) = configs("hopper-128x256.*tma-scaled", function, *arrays, target="sm_90a")
    check_assembles_cleanly(function, arrays, config=config)
