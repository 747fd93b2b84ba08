"""Tells a table's few heavy problems from the rest, since an average of both stands for neither."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from gemmgen.model.problem import Kind

# Added to each size, since a small problem costs a whole tile, and a thin one its memory.
_PADDING = 32.0
# Times the median's weight. Sizes that are drawn evenly from a range stay under this.
_HEAVY = 16


def may_have_kinds(least: Sequence[int], most: Sequence[int]) -> bool:
    """Whether `kinds_of` may find any, judged quickly from the bounds of m, n and k alone."""
    m_varies, n_varies, k_varies = map(int.__lt__, least, most)
    # Along one side of the output alone, an average counts both the work and the tiles rightly.
    if not (k_varies or (m_varies and n_varies)):
        return False
    return prod([x + _PADDING for x in most]) > _HEAVY * prod([x + _PADDING for x in least])


def kinds_of(known: Mapping[str, np.ndarray]) -> tuple[Kind, ...]:
    """The heavy kind and the light one, if the host knows the sizes and there are both."""
    if len(known) < 3 or len(known["m"]) < 2:
        return ()
    sizes = np.stack([known[axis] for axis in "mnk"])
    if not may_have_kinds(sizes.min(axis=1).tolist(), sizes.max(axis=1).tolist()):
        return ()
    sizes = sizes[:, sizes[:2].all(axis=0)]
    weights = (sizes + _PADDING).prod(axis=0)
    order = weights.argsort(kind="stable")
    if not len(order) or weights[order[-1]] <= _HEAVY * weights[order[(len(order) - 1) // 2]]:
        return ()
    sizes, weights = sizes[:, order], weights[order]
    light = int(weights.searchsorted(_HEAVY * weights[(len(order) - 1) // 2], "right"))
    # A real problem, since an average of tall ones and wide ones would be far larger than any.
    so_far = weights[light:].cumsum()
    middle = light + int(so_far.searchsorted(so_far[-1] / 2))
    return (
        Kind(round(so_far[-1] / weights[middle]), *sizes[:, middle].tolist()),
        Kind(light, *(-(-sizes[:, :light].sum(axis=1) // light)).tolist()),
    )
