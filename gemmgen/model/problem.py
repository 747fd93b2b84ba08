"""One call's sizes, strides and types, without its addresses."""

from typing import NamedTuple

from msgspec import Struct

from gemmgen.model.spec import Spec

WIDEST_ACCESS = 16
"""No kernel gains from an alignment above this many bytes, so none is recorded."""


class Alignment(NamedTuple):
    """What is known of where an operand's rows, its runs of adjacent elements, lie.

    Every row starts on a multiple of `start` bytes and ends on a multiple of `end`. An operand
    with no unit stride, or with a negative stride, claims 1 for both.
    """

    start: int
    end: int


class Problem(Struct, frozen=True, cache_hash=True):
    """What a configuration is chosen from.

    `m`, `n` and `k` are those of an average problem of the `count`. `fields` holds the kernel
    arguments that stay the same from one such call to the next. An empty problem has no output.
    """

    spec: Spec
    count: int
    m: int
    n: int
    k: int
    alignments: tuple[Alignment, ...]
    fields: tuple[tuple[str, int], ...]
    is_empty: bool

    def alignment(self, name: str) -> Alignment:
        return self.alignments[self.spec.operands.index(self.spec[name])]

    def size(self, axis: str) -> int:
        return {"m": self.m, "n": self.n, "k": self.k}[axis]
