"""What a run finds, as it is saved."""

from msgspec import Struct

from benchmarks.suite import Row
from gemmgen.model.facts import Capacity
from gemmgen.model.problem import Problem


class Result(Struct, frozen=True):
    """Seconds. `configs` starts with the default. `error` is gemmgen's over the fastest peer's."""

    row: Row
    floor: float
    peers: dict[str, float]
    configs: dict[str, float]
    asides: dict[str, float]
    error: float | None

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def seconds(self) -> float:
        return next(iter(self.configs.values()))

    @property
    def speed(self) -> float:
        return self.peers[self.fastest_peer] / self.seconds


class Pair(Struct, frozen=True):
    """gemmgen's seconds and one peer's, for a row that has no floor."""

    family: str
    name: str
    seconds: float
    peer_seconds: float
    peer: str

    @staticmethod
    def against_the_fastest(family: str, name: str, seconds: dict[str, float]) -> "Pair":
        """gemmgen's seconds come first."""
        own, *peers = seconds
        peer = min(peers, key=seconds.__getitem__)
        return Pair(family, name, seconds[own], seconds[peer], peer)

    @property
    def speed(self) -> float:
        return self.peer_seconds / self.seconds


class Run(Struct):
    machine: str
    device: str
    results: list[Result] = []
    sweeps: dict[str, list[Result]] = {}
    pairs: list[Pair] = []


class Sample(Struct, frozen=True):
    """A problem, and the seconds that it took under each of some configurations."""

    name: str
    problem: Problem
    seconds: dict[str, float]


class Timings(Struct):
    """All that a fit needs of a machine. `card` is the GPU's name."""

    target: str
    capacity: Capacity
    card: str
    samples: list[Sample]
