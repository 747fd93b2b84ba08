"""100,000 calls with changing shapes leave memory flat."""

import pytest

from tests.support.programs import run_script

# Every table of earlier calls has filled, and been emptied, before the first reading.
SCRIPT = """
import gc, os, random, numpy as np, gemmgen
{set_up}

def in_use():
    gc.collect()
    pages = int(open("/proc/self/statm").read().split()[1])
    return np.array([pages * os.sysconf("SC_PAGESIZE"), on_the_device()])

a, b, ends = ones(4000, 64), ones(3, 64, 1024), put(np.array([1, 2, 2]))
pinned = [
    {{"config": gemmgen.plan(function, *arrays).config}}
    for function, arrays in [
        (gemmgen.gemm, (a[:40], b)),
        (gemmgen.gemm_ragged, (a[:40], b, ends)),
        (gemmgen.gemm_grouped, ([a[:40], a[:9]], [b[0], b[1]])),
    ]
]
draw, readings = random.Random(0), []
for number in range(100_000):
    if number % 15 == 0:
        m, n, k = draw.randrange(2, 50), 8 * draw.randrange(1, 16), 8 * draw.randrange(1, 9)
    top = draw.randrange(3900)
    left, right = a[top : top + m, :k], b[:, :k, :n]
    if number % 100 == 0:
        d = gemmgen.gemm_grouped([left, left[1:]], [right[0], right[1]], **pinned[2])[1]
    elif number // 15 % 4:
        d = gemmgen.gemm(left, right, **pinned[0])
    else:
        d = gemmgen.gemm_ragged(left, right, ends, **pinned[1])
    if number % 5000 == 4999:
        assert (d[:2] == k).all()
        readings.append(in_use())
print(*np.max(readings[10:], axis=0) - np.max(readings[:10], axis=0))
"""
ON_THE_HOST = """
ones, put, on_the_device = lambda *shape: np.ones(shape, np.float32), np.asarray, int
"""
ON_A_CARD = """
import torch
put = lambda values: torch.from_numpy(values).cuda()
ones, on_the_device = lambda *shape: put(np.ones(shape, np.float16)), torch.cuda.memory_reserved
"""
# Over the second 50,000 calls, this is 42 bytes a call.
_NOISE = 2 * 2**20


@pytest.mark.parametrize(
    "set_up", [ON_THE_HOST, pytest.param(ON_A_CARD, marks=pytest.mark.gpu)], ids=["host", "gpu"]
)
def test_memory_stays_flat(set_up):
    on_the_host, on_the_device = map(int, run_script(SCRIPT.format(set_up=set_up)).split())
    assert on_the_host < _NOISE
    assert on_the_device <= 0
