"""What the rest of gemmgen needs from a card, whoever made it."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Protocol

import numpy as np

from gemmgen.model.errors import DeviceError
from gemmgen.model.kernel import Kernel
from gemmgen.runtime import cuda, hip
from gemmgen.runtime.block import Values
from gemmgen.runtime.holds import Work


class Card(Protocol):
    """A GPU of any vendor. `architecture` is like sm_90 or gfx942, and a stream is its handle."""

    name: str
    architecture: str
    multiprocessors: int
    clusters_of_four: int
    shared_bytes: int

    def bound(self, kernel: Kernel, values: Values, stream: int) -> Callable[[], None]:
        """What launches the kernel with these arguments, as often as it is called."""

    def is_capturing(self, stream: int) -> bool: ...

    def work_on(self, stream: int) -> Work:
        """All that the stream has been given, or the graph that it is being captured into."""

    def capture(self, record: Callable[[int], None]) -> Callable[[], None]:
        """What `record` launches on the stream that it is given, as a graph to replay."""

    def allocate(self, size: int, stream: int) -> int: ...

    def free(self, address: int, stream: int) -> None: ...

    def copy_to_device(self, address: int, host: np.ndarray) -> None: ...

    def copy_to_host(self, host: np.ndarray, address: int) -> None: ...

    def wait_for(self, stream: int) -> None: ...

    def synchronize(self) -> None: ...


_VENDORS: dict[str, Any] = {"cuda": cuda.CudaCard, "hip": hip.HipCard}


@cache
def card(device: tuple[str, int]) -> Card:
    kind, ordinal = device
    found: Card = _VENDORS[kind](ordinal)
    return found


def card_count(kind: str) -> int:
    """How many cards of a kind there are. If none, it raises an error that says what is missing."""
    return int(_VENDORS[kind].count())


def present_cards() -> list[tuple[str, int]]:
    found: list[tuple[str, int]] = []
    for kind in _VENDORS:
        with suppress(DeviceError):
            found += [(kind, ordinal) for ordinal in range(card_count(kind))]
    return found
