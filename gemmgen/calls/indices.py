"""Refuses wrong values in offsets, counts, segments and the indices of `take`."""

from typing import Any, NamedTuple

import numpy as np

from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Problem
from gemmgen.model.roles import Place, argument_name, index_of, role_of, taken_by

# For up to so many, a list is checked sooner than an array is.
_FEW_OFFSETS = 128


class Limit(NamedTuple):
    """The `length` of the `axis` that is cut, or of the one that is picked from."""

    axis: str
    length: int


def limits_of(problem: Problem) -> dict[str, Limit]:
    """The Limit of each operand that says where others lie, by its name."""
    spec = problem.spec
    taken = (x for x in spec.operands if x.taken)
    limits = {index_of(x.name): Limit(x.taken, problem.rows(x.name)) for x in taken}
    if spec.split:
        limits[spec.cutter] = Limit(spec.split, problem.whole_length)
    if spec.has_segments:
        limits[spec.cutter] = Limit("", problem.members)
    return limits


def check_index(name: str, values: Any, limit: Limit) -> None:
    """Refuses wrong `values`, an array on the host, for the index operand of this name."""
    if name in ("offsets", "segments"):
        _check_ends(name, values, *limit)
    elif name == "counts":
        _check_range(name, np.asarray(values), 0, limit.length, "from 0 to the capacity of")
    else:
        picks, shown = np.asarray(values), argument_name(name)
        _check_range(shown, picks, -1, limit.length - 1, "-1 for none, or from 0 to")
        if role_of(taken_by(name)).place == Place.OUTPUT:
            _check_distinct(shown, picks)


def _check_ends(name: str, offsets: Any, axis: str, length: int) -> None:
    if offsets.shape[0] <= _FEW_OFFSETS:
        bounds = [0, *offsets.tolist(), length]
        if bounds == sorted(bounds):
            return
    ends = np.asarray(offsets)
    starts = np.concatenate([[0], ends[:-1]])
    for i in np.flatnonzero((ends < starts) | (ends > length))[:1]:
        whole = f"{axis} ends at {length}" if axis else f"there are {length} products"
        bound = whole if ends[i] > length else f"its group starts at {starts[i]}"
        raise ArgumentError(
            f"{name}[{i}] is {ends[i]}, but {bound}; {name} are the groups' ends,"
            " which are the running sums of their sizes"
        )


def _check_range(name: str, values: np.ndarray, least: int, most: int, rule: str) -> None:
    if values.size and not least <= values.min() <= values.max() <= most:
        place = np.argwhere((values < least) | (values > most))[0].tolist()
        raise ArgumentError(f"{name}{place} is {values[*place]}; it must be {rule} {most}")


def _check_distinct(name: str, picks: np.ndarray) -> None:
    ordered = np.sort(picks[picks >= 0])
    for repeated in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
        first, second = np.flatnonzero(picks == repeated)[:2]
        raise ArgumentError(
            f"{name} holds {repeated} at both {first} and {second}; an output's may not repeat"
        )
