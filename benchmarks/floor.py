"""The time that no kernel should beat by much, from two rates measured in this run."""

from functools import cache, partial

import numpy as np
import torch

from benchmarks.timing import Call, median_seconds
from benchmarks.workload import Workload

_COPIED_BYTES = {"cuda": 2**30, "cpu": 2**27}
_MATRIX_SIDES = {"cuda": 4096, "cpu": 1024}


def floor_seconds(work: Workload, device: str) -> float:
    """The longer of moving each operand once, and of the arithmetic at the peers' best rate."""
    dtype = work.parts[0][0].dtype
    if device == "cpu" and dtype.itemsize < 4:
        dtype = torch.float32  # NumPy has no fast product of narrower types.
    rate = _fp8_rate() if dtype.itemsize == 1 else _flop_rate(dtype.to_real(), device)
    if "tf32" in work.row.steps:
        rate = _flop_rate(torch.float16, device) / 2
    return max(work.least_bytes / _copy_rate(device), work.flop / rate)


@cache
def _copy_rate(device: str) -> float:
    source = torch.randn(_COPIED_BYTES[device] // 4, device=device)
    seconds = median_seconds({"copy": partial(torch.empty_like(source).copy_, source)}, device)
    return 2 * _COPIED_BYTES[device] / seconds["copy"]


@cache
def _flop_rate(dtype: torch.dtype, device: str) -> float:
    side = _MATRIX_SIDES[device]
    a, b, d = torch.randn(3, side, side, dtype=dtype, device=device)
    calls: dict[str, Call] = {"torch": partial(torch.matmul, a, b.mT, out=d)}
    if device == "cpu":
        calls["numpy"] = partial(np.matmul, a.numpy(), b.numpy(), out=d.numpy())
    return 2 * side**3 / min(median_seconds(calls, device).values())


@cache
def _fp8_rate() -> float:
    side, one = _MATRIX_SIDES["cuda"], torch.ones((), device="cuda")
    a, b = torch.randn(2, side, side, device="cuda").to(torch.float8_e4m3fn)
    call = partial(torch._scaled_mm, a, b.mT, one, one, out_dtype=torch.bfloat16)
    return 2 * side**3 / median_seconds({"torch": call}, "cuda")["torch"]
