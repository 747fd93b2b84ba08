"""Operands that start or end where mapped memory does, so that a stray access is a fault."""

import numpy as np
import pytest

import gemmgen
from tests.support.fences import CARD_PAGE, fenced_on_card, fenced_on_host
from tests.support.places import Host
from tests.test_ragged import product


@pytest.fixture(params=["start", "end"])
def fenced(request, place):
    def put(values, transposed=False):
        if transposed:
            return put(values.mT).mT
        source = place.put(np.ascontiguousarray(values, place.dtype))
        if isinstance(place, Host):
            memory = fenced_on_host(CARD_PAGE).view(type(source))
        else:
            memory = fenced_on_card(place.torch, CARD_PAGE)
        piece = memory[: source.nbytes] if request.param == "start" else memory[-source.nbytes :]
        array = piece.view(source.dtype).reshape(source.shape)
        array[...] = source
        return array

    return put


@pytest.mark.parametrize("transposed", [False, True])
def test_strided_and_grouped(place, fenced, transposed):
    shapes = [(8, 8, 8), (136, 24, 72), (264, 328, 200)]
    if isinstance(place, Host):
        shapes += [(1, 1, 1), (7, 9, 11), (13, 35, 19)]
    for m, n, k in shapes:
        a, b, c = place.integers(2, m, k), place.integers(2, k, n), place.integers(2, m, n)
        arrays, bias = [fenced(a, transposed), fenced(b, transposed), fenced(c)], fenced(c[0, 0])
        for function, given in [(gemmgen.gemm, lambda x: x), (gemmgen.gemm_grouped, list)]:
            d = fenced(np.nan * c)
            function(*map(given, arrays), out=given(d), bias=bias)
            place.check(d, a @ b + c + c[0, 0])


@pytest.mark.parametrize("split", ["m", "k"])
def test_ragged(place, fenced, split):
    ends = [3, 3, 70, 201]
    a, b = place.integers(201, 72), place.integers(*((4, 72, 136) if split == "m" else (201, 136)))
    a = a if split == "m" else a.T
    expected = product(split, a, b, ends)
    left, d = fenced(a, transposed=split == "k"), fenced(np.nan * expected)
    gemmgen.gemm_ragged(left, fenced(b), place.put(np.array(ends)), out=d)
    place.check(d, expected)
