"""Times repeated launches."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice

from gemmgen.calls.prepared import Prepared
from gemmgen.measure.placed import Placed
from gemmgen.runtime.cards import card


class Timer:
    """Times so many `calls` of a kernel, which take the copies of its operands in turn.

    On a card the launches are replayed as a graph, so that Python's time does not count.
    """

    def __init__(
        self, copies: Sequence[Placed], prepared: Prepared, calls: int, warm_ups: int = 1
    ) -> None:
        self._calls, device = calls, copies[0].device

        def launch(stream: int = 0, times: int = calls) -> None:
            for copy in islice(cycle(copies), times):
                copy.launch(prepared, stream)

        # The first launch loads the kernel.
        launch(0, max(warm_ups, 1))
        self._run: Callable[[], None] = launch
        self._wait: Callable[[], None] = lambda: None
        if device.is_card:
            self._wait = card(device).synchronize
            self._wait()
            self._run = card(device).capture(launch)
            self.seconds_for_each()

    def seconds_for_each(self) -> float:
        start = time.perf_counter()
        self._run()
        self._wait()
        return (time.perf_counter() - start) / self._calls
