"""Memory that ends where its mapping does, so that a stray access is a fault."""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np
import pytest

from gemmgen.runtime.cards import card
from gemmgen.runtime.cuda import driver

CARD_PAGE = 2**21


def fenced_on_host(size):
    """It also starts at a fence if its size is whole pages."""
    pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (0, pages + mmap.PAGESIZE):
        page = ctypes.c_void_p(memory.ctypes.data + fence)
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0
    return memory[-mmap.PAGESIZE - size : -mmap.PAGESIZE]


def fenced_on_card(torch, size):
    if torch.version.hip:
        pytest.skip("fences are made through CUDA's driver")
    cuda, call = driver(), card(("cuda", 0)).call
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
