"""Median times.

Contenders take turns in a shuffled order: a card at its power limit runs several percent faster
after a light kernel than after a heavy one.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache

import torch

Call = Callable[[], object]

ROUNDS, _CALLS_IN_A_ROUND = 15, 3
_FLUSHED_BYTES = 512 * 2**20
# OpenBLAS and OpenMP threads spin after a call, and would take cores from the next contender.
_SECONDS_FOR_THREADS_TO_SLEEP = 0.15


def median_seconds(
    calls: Mapping[str, Call], device: str, rounds: int = ROUNDS
) -> dict[str, float]:
    time_round = _on_card if device == "cuda" else _on_host
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            samples[name] += time_round(calls[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def _on_card(call: Call) -> list[float]:
    """CUDA events around each call. L2 is flushed before it, while the host issues it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * _CALLS_IN_A_ROUND)]
    spans, stream = list(zip(events[::2], events[1::2], strict=True)), torch.cuda.current_stream()
    for start, end in [spans[0], *spans]:
        _flushed().zero_()
        start.record(stream)
        call()
        end.record(stream)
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
