"""Ends for the segments of scratch operands."""

from itertools import groupby

import numpy as np

EntrySizes = dict[str, np.ndarray]


def uneven_ends(random: np.random.Generator, count: int, total: int) -> np.ndarray:
    """The ends of groups whose sizes are as uneven as a router makes them."""
    return np.cumsum(random.multinomial(total, random.dirichlet(np.full(count, 4.0))))


def matching_ends(segments: EntrySizes, members: EntrySizes) -> np.ndarray:
    """Each run of segments of one shape shares the next products of that shape evenly."""
    wanted, given = ([*zip(x["m"], x["n"], strict=True)] for x in (segments, members))
    ends, first = [], 0
    for shape, run in groupby(wanted):
        stop, count = first, len([*run])
        while stop < len(given) and given[stop] == shape:
            stop += 1
        ends += [first + (stop - first) * (i + 1) // count for i in range(count)]
        first = stop
    return np.array(ends or [0])
