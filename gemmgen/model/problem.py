"""One call's sizes, strides and types, without its addresses."""

from typing import NamedTuple

from msgspec import Struct

from gemmgen.model import fields
from gemmgen.model.spec import Spec

LARGEST_SIZE = 2**31 - 1
WIDEST_ACCESS = 16
"""No kernel gains from an alignment above this many bytes, so none is recorded."""
LONGEST_MAPPED_STRIDE = 2**40 - 1
"""In bytes. A tensor map holds no longer one."""


class Alignment(NamedTuple):
    """What is known of where an operand's rows, its runs of adjacent elements, lie.

    Every row starts on a multiple of `start` bytes and ends on a multiple of `end`. An operand
    with no unit stride, or with a negative stride, claims 1 for both. Where a row holds a gate's
    two halves, each is a row of its own.
    """

    start: int
    end: int


class Placement(NamedTuple):
    """The alignment of an array's address, or of all in a table, and its strides in bytes by
    dimension. A stride that differs by problem, or that only the device knows, is None."""

    base: int
    strides: tuple[int | None, ...]


class Kind(NamedTuple):
    """A number of a table's problems that are all of about one size."""

    problems: int
    m: int
    n: int
    k: int


class Fold(NamedTuple):
    """Which of a call's given axes make up a folded Problem's batch axes, rows and columns.

    Each entry has the letters that one stride steps through, from the outermost in. The rows or the
    columns have two entries if they come in runs, and the second is the run.
    """

    batch: tuple[str, ...]
    m: tuple[str, ...]
    n: tuple[str, ...]


class Problem(Struct, frozen=True, cache_hash=True):
    """What a configuration is chosen from.

    `m`, `n` and `k` are those of an average problem of the `count`, and `largest` bounds m and n.
    `largest_k` bounds k. With a gate, n counts the output's columns. Where problems add up several
    products, k runs through them all.
    `fields` holds the kernel arguments that stay the same from one such call to the next. An
    empty problem has no output. Only the device knows the sizes along the `guessed` axes.
    Where no average stands for a table's problems, `kinds` does. With a `fold`, some of the
    call's batch axes are among its rows or columns. A GPU counts as having at most `max_sms`
    multiprocessors, unless that is 0.
    """

    spec: Spec
    count: int
    m: int
    n: int
    k: int
    largest: tuple[int, int]
    alignments: tuple[Alignment, ...]
    placements: tuple[Placement, ...]
    fields: tuple[tuple[str, int], ...]
    is_empty: bool
    guessed: str = ""
    largest_k: int = 0
    kinds: tuple[Kind, ...] = ()
    fold: Fold | None = None
    max_sms: int = 0

    @property
    def whole_length(self) -> int:
        """The length of the axis that offsets or counts cut."""
        return self.shape("b" if self.spec.split == "n" else "a")[self.spec.split]

    @property
    def member_k(self) -> int:
        """The k of an average product."""
        return dict(self.fields)[fields.MEMBER_K] if self.spec.is_joined else self.k

    @property
    def members(self) -> int:
        """The most products that one problem can add up."""
        return dict(self.fields)[fields.MEMBERS] if self.spec.is_joined else 1

    @property
    def joining(self) -> tuple[tuple[str, int], ...]:
        """The fields for `members` and `member_k`, if its problems add up several products."""
        own = (fields.MEMBERS, self.members), (fields.MEMBER_K, self.member_k)
        return own if self.spec.is_joined else ()

    @property
    def products(self) -> int:
        """How many products the call has in all."""
        return self.members if self.spec.has_segments else self.count * self.members

    def product_size(self, axis: str) -> int:
        return self.member_k if axis == "k" else self.size(axis)

    def alignment(self, name: str) -> Alignment:
        return self.alignments[self.spec.operands.index(self.spec[name])]

    def base(self, name: str) -> int:
        return self.placements[self.spec.operands.index(self.spec[name])].base

    def strides(self, name: str) -> dict[str, int | None]:
        operand = self.spec[name]
        placement = self.placements[self.spec.operands.index(operand)]
        return dict(zip(operand.axes, placement.strides, strict=True))

    def shape(self, name: str) -> dict[str, int]:
        """An array's sizes, by axis."""
        values, axes = dict(self.fields), self.spec[name].axes
        return {axis: values[fields.size(name, i)] for i, axis in enumerate(axes)}

    def rows(self, name: str) -> int:
        """How many rows or matrices a taken operand's index picks from."""
        return dict(self.fields)[fields.rows(name)]

    def size(self, axis: str) -> int:
        return {"m": self.m, "n": self.n, "k": self.k}[axis]
