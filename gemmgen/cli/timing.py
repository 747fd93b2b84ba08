"""Times repeated calls."""

import time
from collections.abc import Callable
from functools import partial

from gemmgen.arrays.array import CPU, Device
from gemmgen.runtime.cuda_driver import Card, card, driver


def seconds_for_each(
    call: Callable[..., object], device: Device, warm_ups: int, calls: int
) -> float:
    """On a card the calls are replayed as a graph, so that Python's time does not count."""
    for _ in range(max(warm_ups, 1)):
        call()
    if device == CPU:
        return _seconds(partial(_repeat, call, calls)) / max(calls, 1)
    replay = _captured(card(device.ordinal), call, calls)
    replay()
    return _seconds(replay) / max(calls, 1)


def _captured(device: Card, call: Callable[..., object], calls: int) -> Callable[[], None]:
    cuda = driver()
    device.synchronize()
    stream = int(device.call(cuda.cuStreamCreate, 0))
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    device.call(cuda.cuStreamBeginCapture, stream, mode)
    _repeat(partial(call, stream=stream), calls)
    graph = device.call(cuda.cuGraphInstantiate, device.call(cuda.cuStreamEndCapture, stream), 0)

    def replay() -> None:
        device.call(cuda.cuGraphLaunch, graph, stream)
        device.synchronize()

    return replay


def _repeat(call: Callable[[], object], times: int) -> None:
    for _ in range(times):
        call()


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
