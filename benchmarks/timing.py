"""Median times.

Contenders take turns in a shuffled order: a card at its power limit runs several percent faster
after a light kernel than after a heavy one.
"""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch

Call = Callable[[], object]

ROUNDS, CALLS_IN_A_ROUND = 15, 3
_FLUSHED_BYTES = 512 * 2**20
# OpenBLAS and OpenMP threads spin after a call, and would take cores from the next contender.
_SECONDS_FOR_THREADS_TO_SLEEP = 0.15


def median_seconds(
    calls: Mapping[str, Call], device: str, rounds: int = ROUNDS, leaves_l2_clean: bool = False
) -> dict[str, float]:
    """A GPU's L2 is flushed by writing, whose dirty lines the call then evicts, or by reading."""
    flush = torch.Tensor.sum if leaves_l2_clean else torch.Tensor.zero_
    time_round = partial(_on_card, flush) if device == "cuda" else _on_host
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            samples[name] += time_round(calls[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def cold_seconds(call: Call) -> float:
    """The median by the host's clock, with the host's caches flushed before each call."""
    times = []
    for _ in range(ROUNDS):
        _flushed("cpu").add_(1)
        time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
        times.append(_seconds_of(call))
    return statistics.median(times)


def captured(call: Call) -> Call:
    """What replays it as a CUDA graph. It must have run before."""
    graph = torch.cuda.CUDAGraph()
    # A capture that fails would leave its own stream current.
    with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph):
        call()
    return partial(_replay, graph, call)


def _replay(graph: torch.cuda.CUDAGraph, call: Call) -> None:
    """Holding the `call` keeps alive the tensors that the graph reads."""
    graph.replay()


def _on_card(flush: Callable[[torch.Tensor], object], call: Call) -> list[float]:
    """CUDA events around each call. L2 is flushed before it, while the host issues it."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * CALLS_IN_A_ROUND)]
    spans, stream = list(zip(events[::2], events[1::2], strict=True)), torch.cuda.current_stream()
    for start, end in [spans[0], *spans]:
        flush(_flushed("cuda"))
        start.record(stream)
        call()
        end.record(stream)
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in spans]


def _on_host(call: Call) -> list[float]:
    time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
    call()
    return [_seconds_of(call) for _ in range(CALLS_IN_A_ROUND)]


def _seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@cache
def _flushed(device: str) -> torch.Tensor:
    return torch.zeros(_FLUSHED_BYTES // 4, dtype=torch.float32, device=device)
