"""Einstein's notation as NumPy reads it, and a cheap order in which to take operands in pairs."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from gemmgen.model.errors import ArgumentError, ArgumentTypeError

Shape = tuple[int, ...]

_ELLIPSIS = "..."
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_MOST_OPERANDS_SEARCHED_IN_FULL = 5
_ANY_MEMORY = 2**62


class Labels(NamedTuple):
    """A letter for each dimension. Those of an ellipsis have letters that were not in use."""

    inputs: tuple[str, ...]
    output: str

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


class Pair(NamedTuple):
    """Two operands, by their places in a list to whose end each pair's result is added."""

    left: int
    right: int
    subscripts: str


def terms_of(subscripts: object) -> Labels:
    """Parses subscripts into their terms as written, with any ellipses, and an explicit output."""
    if not isinstance(subscripts, str):
        raise ArgumentTypeError(
            f"subscripts is a {type(subscripts).__name__}; it must be a string like 'ij,jk->ik'"
        )
    return _terms_of(subscripts)


@lru_cache(maxsize=1024)
def _terms_of(subscripts: str) -> Labels:
    # NumPy skips spaces, but not inside an arrow or an ellipsis.
    given, arrow, output = subscripts.partition("->")
    for term in (*given.split(","), output):
        if not _TERM.fullmatch(term.replace(" ", "")) or ("." in term and _ELLIPSIS not in term):
            raise _refusal(subscripts, f"{term!r} must have only letters, and one '...' at most")
    inputs, output = tuple(given.replace(" ", "").split(",")), output.replace(" ", "")
    counts = Counter(filter(str.isalpha, given))
    if not arrow:
        return Labels(inputs, _ELLIPSIS + "".join(sorted(x for x, y in counts.items() if y == 1)))
    for letter in filter(str.isalpha, output):
        if letter not in counts or output.count(letter) > 1:
            fault = "twice" if letter in counts else "but no operand has"
            raise _refusal(subscripts, f"the output has {letter} {fault}")
    return Labels(inputs, output)


@lru_cache(maxsize=1024)
def labels_of(subscripts: str, ranks: tuple[int, ...]) -> Labels:
    inputs, output = terms_of(subscripts)
    if len(inputs) != len(ranks):
        raise _refusal(subscripts, f"they name {len(inputs)} operands, but {len(ranks)} are given")
    spare = [rank - len(x.replace(_ELLIPSIS, "")) for x, rank in zip(inputs, ranks, strict=True)]
    for number, (term, count) in enumerate(zip(inputs, spare, strict=True)):
        if count < 0 or (count and _ELLIPSIS not in term):
            raise _refusal(
                subscripts, f"{term!r} does not fit operand {number}'s {ranks[number]} dimensions"
            )
    unused = "".join(x for x in ascii_letters if x not in subscripts)[: max(spare)]
    if len(unused) < max(spare):
        raise _refusal(subscripts, f"they stand for more than {len(ascii_letters)} axes")
    if unused and _ELLIPSIS not in output:
        raise _refusal(subscripts, "the operands' '...' has dimensions, so the output needs one")
    each = (
        x.replace(_ELLIPSIS, unused[len(unused) - y :]) for x, y in zip(inputs, spare, strict=True)
    )
    return Labels(tuple(each), output.replace(_ELLIPSIS, unused))


@lru_cache(maxsize=1024)
def lone_labels(subscripts: str) -> str:
    """The labels that come only once, and are summed."""
    inputs, output = terms_of(subscripts)
    letters = "".join(inputs)
    return "".join(x for x in letters if x.isalpha() and letters.count(x) == 1 and x not in output)


def sizes_of(subscripts: str, shapes: Sequence[Shape]) -> dict[str, int]:
    """Each label's size.

    A size of 1 broadcasts against another operand's, but not along a diagonal.
    """
    sizes: dict[str, int] = {}
    inputs = labels_of(subscripts, tuple(map(len, shapes))).inputs
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            other = shape[labels.index(label)]
            if size == other and size != 1 and sizes.get(label, 1) != 1:
                other = sizes[label]
            if size != other:
                raise _refusal(
                    subscripts,
                    f"the operands have shapes {', '.join(map(str, shapes))}, in which"
                    f" {label if label in subscripts else 'an axis of ...'} is {other} and {size}",
                )
            if size != 1 or label not in sizes:
                sizes[label] = size
    return sizes


@lru_cache(maxsize=1024)
def pairs_of(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[Pair, ...]:
    """A cheap order in which to contract the operands. The last pair gives the output."""
    labels, sizes = labels_of(subscripts, tuple(map(len, shapes))), sizes_of(subscripts, shapes)
    stand_ins = (np.broadcast_to(0, [max(sizes[x], 1) for x in own]) for own in labels.inputs)
    search = "optimal" if len(shapes) <= _MOST_OPERANDS_SEARCHED_IN_FULL else "greedy"
    _, *path = np.einsum_path(str(labels), *stand_ins, optimize=(search, _ANY_MEMORY))[0]
    terms, left, pairs = list(labels.inputs), list(range(len(shapes))), list[Pair]()
    for step in path:
        # Where no order is cheaper than another, NumPy takes several at once.
        first, *others = (left.pop(x) for x in sorted(step, reverse=True))
        for done, other in enumerate(others, 1):
            x, y = terms[other], terms[first]
            needed = {*chain(labels.output, *(terms[z] for z in (*left, *others[done:])))}
            # The shared labels come first, so that the result is a batch of matrices.
            kept = (z for z in dict.fromkeys(x + y) if z in needed)
            result = "".join(sorted(kept, key=lambda z: not (z in x and z in y)))
            is_last = len(pairs) == len(shapes) - 2
            terms.append(labels.output if is_last else result)
            pairs.append(Pair(other, first, f"{x},{y}->{terms[-1]}"))
            first = len(terms) - 1
        left.append(first)
    return tuple(pairs)


def _refusal(subscripts: str, reason: str) -> ArgumentError:
    return ArgumentError(f"subscripts is {subscripts!r}; {reason}")
