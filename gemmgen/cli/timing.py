"""Times repeated calls."""

import time
from collections.abc import Callable
from functools import partial

from gemmgen.arrays.array import CPU, Device
from gemmgen.runtime.cards import card


def seconds_for_each(
    call: Callable[..., object], device: Device, warm_ups: int, calls: int
) -> float:
    """On a card the calls are replayed as a graph, so that Python's time does not count."""
    for _ in range(max(warm_ups, 1)):
        call()
    if device == CPU:
        return _seconds(partial(_repeat, call, calls)) / max(calls, 1)
    gpu = card(device)
    gpu.synchronize()
    launch = gpu.capture(lambda stream: _repeat(partial(call, stream=stream), calls))

    def replay() -> None:
        launch()
        gpu.synchronize()

    replay()
    return _seconds(replay) / max(calls, 1)


def _repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
