"""Operands that start or end where mapped memory does, so that a stray access is a fault."""

import numpy as np
import pytest

import gemmgen
from tests.support import references
from tests.support.fences import CARD_PAGE, fenced_on_card, fenced_on_host
from tests.support.places import Host
from tests.support.products import configs
from tests.test_ragged import product


@pytest.fixture(params=["start", "end"])
def fenced(request, anywhere):
    def put(values, transposed=False, dtype=None):
        if transposed:
            return put(values.mT, dtype=dtype).mT
        source = anywhere.put(np.ascontiguousarray(values, dtype or anywhere.dtype))
        if isinstance(anywhere, Host):
            memory = fenced_on_host(CARD_PAGE).view(type(source))
        else:
            memory = fenced_on_card(anywhere.torch, CARD_PAGE)
        piece = memory[: source.nbytes] if request.param == "start" else memory[-source.nbytes :]
        array = piece.view(source.dtype).reshape(source.shape)
        array[...] = source
        return array

    return put


@pytest.mark.parametrize("transposed", [False, True])
def test_strided_and_grouped(anywhere, fenced, transposed):
    shapes = [(8, 8, 8), (264, 328, 200), (1, 1, 1), (13, 35, 19)]
    for m, n, k in shapes:
        a, b, c = anywhere.integers(2, m, k), anywhere.integers(2, k, n), anywhere.integers(2, m, n)
        arrays, bias = [fenced(a, transposed), fenced(b, transposed), fenced(c)], fenced(c[0, 0])
        for function, given in [(gemmgen.gemm, lambda x: x), (gemmgen.gemm_grouped, list)]:
            d = fenced(np.nan * c)
            function(*map(given, arrays), out=given(d), bias=bias)
            anywhere.check(d, a @ b + c + c[0, 0])


def test_complex_rows(anywhere, fenced):
    a, b = anywhere.numbers("complex64", 37, 301), anywhere.numbers("complex64", 301, 75)
    left, right, d = (fenced(x, dtype="complex64") for x in (a, b, np.nan * (a @ b)))
    gemmgen.gemm(left, right, out=d, conj_a=True)
    anywhere.check(d, a.conj() @ b)


@pytest.mark.parametrize("split", ["m", "k"])
def test_ragged(anywhere, fenced, split):
    ends = [3, 3, 70, 201]
    a, b = (
        anywhere.integers(201, 72),
        anywhere.integers(*((4, 72, 136) if split == "m" else (201, 136))),
    )
    a = a if split == "m" else a.T
    expected = product(split, a, b, ends)
    left, d = fenced(a, transposed=split == "k"), fenced(np.nan * expected)
    gemmgen.gemm_ragged(left, fenced(b), anywhere.put(np.array(ends)), out=d)
    anywhere.check(d, expected)


@pytest.mark.parametrize("family", ["tiny", "repacked|cpu-48"])
def test_exact_shapes_and_repacking(anywhere, fenced, family):
    a, b = anywhere.integers(37, 5, 7), anywhere.integers(37, 7, 3)
    arrays, d = (fenced(a), fenced(b)), fenced(np.nan * (a @ b))
    gemmgen.gemm(*arrays, out=d, config=configs(family, gemmgen.gemm, *arrays, out=d)[0])
    anywhere.check(d, a @ b)


@pytest.mark.parametrize("gate", ["halves", "interleaved"])
def test_bytes_with_a_gate_scales_and_an_extra(anywhere, fenced, gate):
    for (m, n, k), transposed in [((136, 96, 48), True), ((13, 38, 19), False)]:
        a, b = anywhere.integers(m, k), anywhere.integers(k, n)
        rows, columns, extra = (anywhere.integers(*x) for x in [(m, 1), (1, n), (m, n // 2)])
        d = fenced(np.nan * extra, dtype="float32")
        gemmgen.gemm(
            fenced(a, dtype="int8"),
            fenced(b, transposed, "int8"),
            out=d,
            scale_a=fenced(rows, dtype="float32"),
            scale_b=fenced(columns, dtype="float32"),
            gate=gate,
            epilogue=lambda gate, up, extra: gate * extra - up,
            extras=(fenced(extra, dtype="int8"),),
        )
        first, second = references.columns(rows * columns * (a @ b), gate)
        anywhere.check(d, first * extra - second)
