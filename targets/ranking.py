"""What every family's choice of configurations has in common."""

from typing import NamedTuple

from gemmgen.model.config import Config
from gemmgen.model.problem import Problem

_LEAST_PROBLEMS_FOR_AN_EXACT_SHAPE = 1024


class Candidate(NamedTuple):
    """`cycles` estimates the busiest worker's. One that is not `is_eager` must be pinned."""

    config: Config
    cycles: float
    is_eager: bool = True


def repays_an_exact_shape(problem: Problem) -> bool:
    """Such a kernel is a compile for each shape, so only large batches get one unasked."""
    return problem.count >= _LEAST_PROBLEMS_FOR_AN_EXACT_SHAPE
