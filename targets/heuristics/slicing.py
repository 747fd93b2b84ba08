"""How split-K is likely to cut a call's tiles, and how deep the deepest piece of work is."""

from math import ceil, log, prod
from typing import NamedTuple

from gemmgen.model.config import Config
from gemmgen.model.problem import Problem
from gemmgen.model.terms import known
from gemmgen.targets.gpu.geometry import filling_slices, slicing_blocks
from gemmgen.targets.heuristics.estimates import GpuCase, average_tiles, finishing_cycles
from gemmgen.targets.parts.geometry import LEAST_STEPS_IN_A_SLICE, has_pieces, has_uneven_sizes

_SCANS = 6  # In each launch, two find the depth of a slice, and one the tiles.
# Sparse patterns have dense rows and hubs, and the host does not see the ends.
_SHARE_OF_A_HEAVY_SEGMENT = 1 / 16


class Cuts(NamedTuple):
    """The `slices` of an average tile, the steps of the `deepest` slice or whole tile, and the
    `cycles` that cutting and adding take."""

    slices: float
    deepest: float
    cycles: float = 0


def may_repay(problem: Problem, config: Config) -> bool:
    """Whether some k may be long enough to cut. Where sizes are even, a precondition says that."""
    spec = problem.spec
    longest = max(problem.largest_k, problem.k * (problem.count if spec.split == "k" else 1))
    longest = max(longest, problem.members * config.tile.k)
    return not has_uneven_sizes(spec) or longest >= 2 * LEAST_STEPS_IN_A_SLICE * config.tile.k


def likely_longest(problem: Problem) -> float:
    """The longest k to expect. Offsets are taken to fall at random."""
    at_random = problem.k * (1 + log(max(problem.count, 1)))
    if problem.spec.has_segments:
        return max(at_random, problem.k * problem.count * _SHARE_OF_A_HEAVY_SEGMENT)
    if problem.spec.split == "k":
        return at_random
    return problem.k if "k" in problem.guessed else max(problem.k, problem.largest_k)


def longest_steps(problem: Problem, config: Config) -> float:
    if not problem.spec.is_joined:
        return likely_longest(problem) / config.tile.k
    return likely_longest(problem) / max(problem.k, 1) * average_tiles(problem, "k", config.tile.k)


def uneven_cuts(problem: Problem, config: Config, places: int) -> Cuts:
    """What `parts/slice_walkers.py` makes of tiles of unequal depth, given so many `places`."""
    *counts, steps = (average_tiles(problem, x, config.tile.size(x)) for x in "mnk")
    tiles, longest = problem.count * prod(counts), longest_steps(problem, config)
    depth = max(LEAST_STEPS_IN_A_SLICE, tiles * steps / max(places - tiles / 2, places / 2, 1))
    slices = max(1, min(steps / depth + 0.5, (places - 1) / max(tiles, 1)))
    return Cuts(slices, depth) if longest > depth else Cuts(1, longest)


def cuts(case: GpuCase, config: Config, residents: int = 1) -> Cuts:
    problem, call, chip, costs = case
    spec, longest = problem.spec, longest_steps(problem, config)
    if not config.sliced:
        return Cuts(1, longest)
    if not has_uneven_sizes(spec):
        slices = max(1, known(filling_slices(call, spec, config, residents)))
        return Cuts(slices, longest / slices, finishing_cycles(case, slices))
    found = uneven_cuts(problem, config, known(slicing_blocks(call, spec, config, residents)))
    looks = (
        problem.count.bit_length()
        if has_pieces(spec)
        else _SCANS * ceil(problem.count / chip.warp_size)
    )
    scanning = looks * costs.scan_latency
    most = ceil(longest / max(found.deepest, 1))
    return found._replace(cycles=scanning + finishing_cycles(case, most))
