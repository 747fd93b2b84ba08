"""The elements of scratch operands that indices and counts pick, found with NumPy."""

from collections.abc import Mapping

import numpy as np

from gemmgen.measure.scratch import Scratch
from gemmgen.model.roles import index_of

Views = Mapping[str, list[np.ndarray]]


def as_taken(scratch: Scratch, views: Views, name: str) -> list[np.ndarray]:
    """An operand as the product sees it. Where an output's index is -1, this is meaningless."""
    operand = scratch.problem.spec[name]
    if not operand.taken:
        return views[name]
    axis = operand.axes.index(operand.taken)
    return [np.take_along_axis(views[name][0], _along(scratch, views, index_of(name), name), axis)]


def is_reached(scratch: Scratch, views: Views, name: str) -> np.ndarray:
    """For each element of an output as the product sees it, whether a kernel writes it."""
    operand, reached = scratch.problem.spec[name], np.ones((), bool)
    if "counts" in views and "m" not in operand.reduced:
        rows = np.arange(scratch.problem.whole_length)[:, None]
        reached = rows < _along(scratch, views, "counts", name)
    if operand.taken:
        reached = reached & (_along(scratch, views, index_of(name), name) >= 0)
    return np.broadcast_to(reached, as_taken(scratch, views, name)[0].shape)


def is_written(scratch: Scratch, views: Views, name: str) -> np.ndarray | bool:
    """For each element of an output's memory, whether a kernel writes it."""
    operand = scratch.problem.spec[name]
    if not operand.taken:
        return is_reached(scratch, views, name) if "counts" in views else True
    reached = is_reached(scratch, views, name)
    places, stored = list(np.nonzero(reached)), np.zeros(views[name][0].shape, bool)
    index = np.broadcast_to(_along(scratch, views, index_of(name), name), reached.shape)
    places[operand.axes.index(operand.taken)] = index[reached]
    stored[*places] = True
    return stored


def _along(scratch: Scratch, views: Views, index: str, name: str) -> np.ndarray:
    """An index, with a dimension for each of another operand's."""
    spec = scratch.problem.spec
    return views[index][0][
        *(slice(None) if x in spec[index].axes else None for x in spec[name].axes)
    ]
