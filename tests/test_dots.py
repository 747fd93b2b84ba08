"""Few results with a sum of any length, which threads share."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder
from tests.support import calls
from tests.support.assembler import assemble, spilled_bytes
from tests.support.products import check_product, configs

WHOLE, SLICED = r"dots(?!.*sliced)", "dots.*sliced"
ALONG_K = {}, {"transposed": True}, {}
ALONG_THE_SIDES = {"transposed": True}, {}, {}


def test_one_kernel_takes_any_batch_and_length(card):
    """From one thread for a sum to a whole block, with and without whole rounds."""
    for batch, k in [(300, 16), (131, 17), (37, 512), (9, 203), (2, 2048), (1, 4999)]:
        check_product(card, WHOLE, "float32", (batch, 1, 1, k), ALONG_K)


@pytest.mark.parametrize(
    ("dtype", "shape", "layouts"),
    [
        ("bfloat16", (5, 3, 2, 333), ALONG_K),
        ("float32", (3, 11, 6, 70), ALONG_THE_SIDES),
        (
            "float16",
            (4, 2, 3, 101),
            ({"pitch": 103, "shift": 1}, {"pitch": 3}, {"transposed": True}),
        ),
        ("complex128", (3, 2, 5, 45), ({}, {}, {})),
        ("float64", (2, 70, 1, 50), ALONG_THE_SIDES),
    ],
)
def test_types_and_layouts(card, dtype, shape, layouts):
    check_product(card, WHOLE, dtype, shape, layouts)


@pytest.mark.parametrize(("dtype", "out"), [("int8", "int32"), ("float8_e4m3fn", "float32")])
def test_bytes(card, dtype, out):
    check_product(card, WHOLE, dtype, (3, 2, 1, 777), ALONG_K, out_dtype=out)


@pytest.mark.parametrize("pattern", [WHOLE, SLICED])
def test_a_batch_that_is_innermost(card, pattern):
    layouts = {"strides": (1, 1, 21)}, {"strides": (1, 21, 1)}, {}
    check_product(card, pattern, "float32", (21, 1, 1, 1111), layouts)


def test_slices_apply_the_epilogue_and_an_edited_start_once(card):
    a, b, c = (card.integers(*x) for x in [(2, 3, 9001), (2, 9001, 2), (2, 3, 2)])
    arrays = [card.input(x, "float32") for x in (a, b, c)]
    plan = gemmgen.plan(gemmgen.gemm, *arrays, config=configs(SLICED, gemmgen.gemm, *arrays)[0])
    fill = "%zeros = linalg.fill ins("
    text = plan.ir().replace(fill + "%zero", f"%five = arith.constant 5.0 : f32\n{fill}%five")
    card.check(plan.with_ir(text)(*arrays, alpha=2), 2 * (a @ b + 5) + c)
    card.check(plan(*arrays, alpha=0), c)


@pytest.mark.parametrize("gate", ["halves", "interleaved"])
def test_a_gate(card, gate):
    a, b = card.integers(3, 2, 90), card.integers(3, 90, 6)
    arrays, options = (card.input(a, "float32"), card.input(b, "float32")), {"gate": gate}
    options["epilogue"] = lambda gate, up: np.maximum(gate, 0) * up
    config = configs(WHOLE, gemmgen.gemm, *arrays, **options)[0]
    product = a @ b
    first, second = (
        np.split(product, 2, -1) if gate == "halves" else (product[..., ::2], product[..., 1::2])
    )
    card.check(gemmgen.gemm(*arrays, config=config, **options), np.maximum(first, 0) * second)


@pytest.mark.parametrize(
    ("dtype", "shape", "layouts"),
    [
        ("float32", (3, 1, 300, 401), ({}, {}, {})),
        ("float32", (1, 2, 132, 2500), ALONG_K),
        ("complex64", (1, 1, 260, 700), ({}, {}, {})),
        ("float64", (2, 290, 2, 77), ALONG_THE_SIDES),
        ("bfloat16", (2, 1, 263, 99), ({}, {"transposed": True, "pitch": 99}, {})),
    ],
)
def test_a_vector_or_two_and_a_matrix(card, dtype, shape, layouts):
    check_product(card, WHOLE, dtype, shape, layouts)


def test_a_table(card):
    function, arrays, options, outputs = calls.listed(card, gemmgen.gemm_array, [(2, 3, 150)] * 7)
    function(*arrays, **options, config=configs(WHOLE, function, *arrays, **options)[0])
    calls.check(outputs)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_it_is_the_default_for_few_results(target):
    def default(batch, m, n, k):
        a = Placeholder((batch, m, k), "float32")
        b = Placeholder((batch, k, n), "float32", strides=(n * k, 1, k))
        return str(configs("", gemmgen.gemm, a, b, target=target)[0])

    assert all(default(*x).startswith("dots") for x in [(90000, 1, 1, 700), (5000, 3, 3, 3000)])
    assert default(2, 1, 1, 10**7).endswith("sliced")
    assert not any(default(*x).startswith("dots") for x in [(10**6, 4, 4, 4), (99, 64, 64, 999)])


@pytest.mark.parametrize(("dtype", "m", "n"), [("bfloat16", 8, 8), ("float64", 2, 512)])
def test_the_largest_tile_and_the_deepest_round_stay_in_registers(dtype, m, n):
    a = Placeholder((999, m, 4096), dtype)
    b = Placeholder((999, 4096, n), dtype, strides=(n * 4096, 1, 4096))
    config = configs(f"dots-{m}x8(?!.*sliced)", gemmgen.gemm, a, b, target="sm_90a")[0]
    assert not spilled_bytes(assemble("sm_90a", gemmgen.gemm, (a, b), config=config)[1])
