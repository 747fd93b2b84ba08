"""Median times. Contenders take turns, so that a drifting clock treats them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache

import torch

Call = Callable[[], object]

_ROUNDS, _CALLS_IN_A_ROUND = 5, 7
_FLUSHED_BYTES = 512 * 2**20
# OpenBLAS and OpenMP threads spin after a call, and would take cores from the next contender.
_SECONDS_FOR_THREADS_TO_SLEEP = 0.2


def median_seconds(calls: Mapping[str, Call], device: str) -> dict[str, float]:
    time_round = _on_card if device == "cuda" else _on_host
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            samples[name] += time_round(call)
    return {name: statistics.median(times) for name, times in samples.items()}


def _on_card(call: Call) -> list[float]:
    """CUDA events around each call, with L2 flushed before it."""
    call()
    spans = []
    for _ in range(_CALLS_IN_A_ROUND):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        _flushed().zero_()
        start.record()
        call()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in spans]


def _on_host(call: Call) -> list[float]:
    time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
    call()
    times = []
    for _ in range(_CALLS_IN_A_ROUND):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


@cache
def _flushed() -> torch.Tensor:
    return torch.empty(_FLUSHED_BYTES // 4, dtype=torch.int32, device="cuda")
