"""What every family's choice of configurations has in common."""

from math import ceil
from typing import NamedTuple

from gemmgen.model.config import Config
from gemmgen.model.problem import Problem

_LEAST_PROBLEMS = 1024
_LEAST_VECTORS = 2**16


class Candidate(NamedTuple):
    """`cycles` estimates the busiest worker's. One that is not `is_eager` must be pinned."""

    config: Config
    cycles: float
    is_eager: bool = True


def repays_an_exact_shape(problem: Problem, long_axis: str = "") -> bool:
    """Such a kernel is a compile for each shape, so only large batches get one unasked.

    Along a `long_axis` the batch is one of vectors, which are much less work.
    """
    if long_axis:
        return problem.count * problem.size(long_axis) >= _LEAST_VECTORS
    return problem.count >= _LEAST_PROBLEMS


def average_tiles(problem: Problem, axis: str, tile: int) -> float:
    """How many an average problem has along an axis."""
    count = problem.size(axis) / tile
    if problem.spec.split == axis:
        return max(1, count + 0.5)
    if problem.spec.mode != "grouped":
        return max(1, ceil(count))
    most = ceil(problem.largest["mn".index(axis)] / tile) if axis != "k" else count + 1
    return max(1, min(count + 0.5, most))
