"""What a kernel's conditions and grids may depend on: named integers about a call and a machine.

Beside those named here, `m`, `n` and `k` are an average problem's, and the fields of
`model/fields.py` that describe arrays are facts too.
"""

from typing import NamedTuple, Protocol

from gemmgen.model import fields, terms
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Operand
from gemmgen.model.terms import Size

PROCESSORS = "processors"
"""The threads or multiprocessors that a call may use."""
CLUSTERS_OF_FOUR = "clusters_of_four"
"""How many clusters of four blocks the card runs at once, with a multiprocessor for each block."""
SHARED_BYTES = "shared_bytes"
"""The shared memory that a block may take, on a card whose code other cards run too."""
LIMIT = "limit"
"""The bytes of workspace that a call may use."""
NO_LIMIT = 2**62
KNOWS_SIZES = "knows_sizes"
"""1 if the average and the largest sizes are exact, and 0 if some are guesses or promises."""


class Capacity(NamedTuple):
    """The facts about a machine."""

    processors: int
    clusters_of_four: int
    is_a_card: bool = True
    shared_bytes: int = 0

    def within(self, max_sms: int) -> tuple[int, int]:
        """The processors and the clusters of four that a call may use under `max_sms`."""
        most = max_sms if max_sms and self.is_a_card else NO_LIMIT
        return min(self.processors, most), min(self.clusters_of_four, most // 4)


class Facts(Protocol):
    def __getitem__(self, name: str, /) -> Size: ...


class Unknown:
    """Stands for the facts of any call."""

    __getitem__ = staticmethod(terms.fact)


def largest(axis: str) -> str:
    return f"largest.{axis}"


def base(operand: str) -> str:
    """The name of the alignment of an operand's address, or of all in its table."""
    return f"{operand}.base"


def start(operand: str) -> str:
    """The name of the alignment of the starts of an operand's rows."""
    return f"{operand}.start"


def end(operand: str) -> str:
    return f"{operand}.end"


def size(operand: Operand, axis: str) -> str:
    return fields.size(operand.name, operand.axes.index(axis))


def stride(operand: Operand, axis: str) -> str:
    """The name of an operand's stride in bytes. Where that differs within a table, the fact is its
    alignment, negated."""
    return fields.stride(operand.name, operand.axes.index(axis))


def facts_of(problem: Problem, capacity: Capacity, limit: int | None) -> dict[str, int]:
    facts = dict(problem.fields, m=problem.m, n=problem.n, k=problem.k)
    facts |= zip((PROCESSORS, CLUSTERS_OF_FOUR), capacity.within(problem.max_sms), strict=True)
    facts[SHARED_BYTES] = capacity.shared_bytes
    facts[LIMIT] = NO_LIMIT if limit is None else min(limit, NO_LIMIT)
    facts[KNOWS_SIZES] = int(not problem.guessed)
    facts |= zip(map(largest, "mnk"), (*problem.largest, problem.largest_k), strict=True)
    described = zip(problem.spec.operands, problem.alignments, problem.placements, strict=True)
    for operand, alignment, placement in described:
        name = operand.name
        facts[base(name)], facts[start(name)], facts[end(name)] = placement.base, *alignment
        for axis, step in zip(operand.axes, placement.strides, strict=True):
            facts[stride(operand, axis)] = -alignment.start if step is None else step
    return facts
