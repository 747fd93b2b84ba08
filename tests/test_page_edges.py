"""Operands that start or end where mapped memory does, so that a stray access is a fault."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np
import pytest

import gemmgen
from gemmgen.runtime.cuda_driver import card, driver
from tests.support.places import Host
from tests.test_ragged import product

CARD_PAGE = 2**21


def fenced_on_host(size):
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, size + mmap.PAGESIZE):
        page = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    return memory[mmap.PAGESIZE : -mmap.PAGESIZE]


def fenced_on_card(torch, size):
    cuda, call = driver(), card(0).call
    properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    for request in (properties, access):
        request.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    start = int(call(cuda.cuMemAddressReserve, size + 2 * CARD_PAGE, 0, 0, 0)) + CARD_PAGE
    call(cuda.cuMemMap, start, size, 0, call(cuda.cuMemCreate, size, properties, 0), 0)
    call(cuda.cuMemSetAccess, start, size, [access], 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


@pytest.fixture(params=["start", "end"])
def fenced(request, place):
    def put(values, transposed=False):
        if transposed:
            return put(values.mT).mT
        source = place.put(np.ascontiguousarray(values, place.dtype))
        if isinstance(place, Host):
            memory = fenced_on_host(CARD_PAGE)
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
