"""Gated products: each column of the result comes from two of B."""

import numpy as np
import pytest

import gemmgen
from tests.support import references
from tests.support.products import configs, each_family

GATES = ["halves", "interleaved"]


def unlike(gate, up):
    """Exact, and different if the two are swapped."""
    return 2 * gate - up


def gated(x, gate):
    return unlike(*references.columns(x, gate))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("n", "transposed"), [(272, ""), (272, "b"), (272, "d"), (150, "")])
def test_strided(anywhere, gate, n, transposed):
    a, b = anywhere.integers(2, 72, 80), anywhere.integers(2, 80, n)
    c, bias, scale = anywhere.integers(2, 72, n), anywhere.integers(n), anywhere.integers(1, n)
    arrays = anywhere.input(a), anywhere.input(b, transposed="b" in transposed), anywhere.input(c)
    options = {
        "bias": anywhere.input(bias),
        "scale_b": anywhere.input(scale, "float32"),
        "gate": gate,
        "epilogue": unlike,
    }
    layout = {"shape": (2, 72, n // 2), "transposed": "d" in transposed}
    for config in each_family(
        gemmgen.gemm, *arrays, out=anywhere.output(**layout).array, **options
    ):
        d = anywhere.output(**layout)
        gemmgen.gemm(*arrays, out=d.array, config=config, **options)
        d.check(gated(scale * (a @ b) + c + bias, gate))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float8_e4m3fn", "int8"])
def test_every_atom(anywhere, gate, dtype):
    a, b = anywhere.integers(70, 40), anywhere.integers(40, 96)
    options = {"gate": gate, "epilogue": unlike}
    arrays = anywhere.input(a, dtype), anywhere.input(b, dtype, transposed=dtype == "int8")
    for config in each_family(gemmgen.gemm, *arrays, **options):
        anywhere.check(gemmgen.gemm(*arrays, config=config, **options), gated(a @ b, gate))


@pytest.mark.parametrize(("dtype", "transposed"), [("float32", False), ("float64", True)])
def test_the_tile_for_a_few_rows(card, dtype, transposed):
    if card.architecture.startswith("gfx"):
        pytest.skip("AMD has no such tile")
    a, b = card.integers(3, 40), card.integers(40, 96)
    options = {"gate": "interleaved", "epilogue": unlike}
    arrays = card.input(a, dtype), card.input(b, dtype, transposed=transposed)
    config = configs("staged-4x", gemmgen.gemm, *arrays, **options)[0]
    card.check(gemmgen.gemm(*arrays, config=config, **options), gated(a @ b, "interleaved"))


@pytest.mark.parametrize(("activation", "gate"), [("swiglu", None), ("geglu", "interleaved")])
def test_named_activations_on_experts(anywhere, activation, gate):
    sizes = [5, 0, 140]
    a, b = anywhere.integers(150, 24), anywhere.integers(3, 24, 48) / 4
    bias = anywhere.integers(3, 48)
    product, groups = references.ragged(a[:145], b, sizes)
    first, second = references.columns(product + bias[groups], gate or "halves")
    function = references.silu if activation == "swiglu" else references.gelu
    d = anywhere.output((150, 24))
    gemmgen.gemm_ragged(
        anywhere.input(a),
        anywhere.input(b, transposed=True),
        anywhere.put(np.cumsum(sizes)),
        out=d.array,
        bias=[anywhere.input(x) for x in bias],
        activation=activation,
        gate=gate,
    )
    d.check_near(np.pad(function(first) * second, [(0, 5), (0, 0)]), 1e-6)


@pytest.mark.parametrize("gate", GATES)
def test_offsets_that_cut_k(anywhere, gate):
    a, b = anywhere.integers(24, 100), anywhere.integers(100, 32)
    arrays = (
        anywhere.input(a, transposed=True),
        anywhere.input(b),
        anywhere.put(np.array([30, 100])),
    )
    expected = gated(np.stack([a[:, :30] @ b[:30], a[:, 30:] @ b[30:]]), gate)
    for config in each_family(gemmgen.gemm_ragged, *arrays, gate=gate, epilogue=unlike):
        d = gemmgen.gemm_ragged(*arrays, gate=gate, epilogue=unlike, config=config)
        anywhere.check(d, expected)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("on_device", [False, True])
def test_grouped(anywhere, gate, on_device):
    shapes = [(70, 144, 24), (3, 16, 72), (9, 0, 8), (20, 2 if on_device else 32, 8)]
    a, b = ([anywhere.integers(x[i], x[j]) for x in shapes] for i, j in [(0, 2), (2, 1)])
    bias = [anywhere.integers(n) for _, n, _ in shapes]
    left, right = ([anywhere.input(x, pitch=160) for x in each] for each in (a, b))
    table = right
    if on_device:
        addresses = anywhere.put(np.array([anywhere.address(x) for x in right]))
        _, n, k = map(anywhere.put, np.array(shapes).T)
        table = gemmgen.Pointers(addresses, anywhere.dtype, (k, n), (160, 1), alignment=16)
    options = {"bias": [anywhere.input(x) for x in bias], "gate": gate, "epilogue": unlike}
    stand_ins = [anywhere.output((m, n // 2)).array for m, n, _ in shapes]
    for config in each_family(gemmgen.gemm_grouped, left, table, out=stand_ins, **options):
        outputs = [anywhere.output((m, n // 2)) for m, n, _ in shapes]
        out = [x.array for x in outputs]
        gemmgen.gemm_grouped(left, table, out=out, config=config, check=True, **options)
        for d, x, y, z in zip(outputs, a, b, bias, strict=True):
            d.check(gated(x @ y + z, gate))


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("strides", [(48, 12, 1), (1, 480, 40)])
def test_tiny(anywhere, gate, strides):
    a, b, bias = anywhere.integers(40, 5, 4), anywhere.integers(40, 4, 12), anywhere.integers(12)
    arrays = anywhere.input(a), anywhere.input(b, strides=strides)
    options = {"bias": anywhere.input(bias), "gate": gate, "epilogue": unlike}
    for config in configs("tiny", gemmgen.gemm, *arrays, **options)[:2]:
        anywhere.check(gemmgen.gemm(*arrays, config=config, **options), gated(a @ b + bias, gate))


@pytest.mark.parametrize("gate", GATES)
def test_a_sliced_sum(anywhere, gate, monkeypatch):
    monkeypatch.setenv("GEMMGEN_NUM_THREADS", "2")
    a, b = anywhere.integers(20, 12000), anywhere.integers(12000, 48)
    arrays = anywhere.input(a, "int8"), anywhere.input(b, "int8")
    config = configs("sliced", gemmgen.gemm, *arrays, gate=gate, epilogue=unlike)[0]
    anywhere.check(
        gemmgen.gemm(*arrays, gate=gate, epilogue=unlike, config=config), gated(a @ b, gate)
    )
