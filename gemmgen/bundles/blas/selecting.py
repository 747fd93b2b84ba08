"""Chooses a BLAS's kernels. It has dozens of plans, so each gets only a few for all sizes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import inf, log
from typing import NamedTuple

from gemmgen.bundles.blas.variants import Variant
from gemmgen.model.config import Config
from gemmgen.model.selection import Route, Sizes
from gemmgen.plans.selecting import merged
from gemmgen.targets.heuristics.choose import Machine, estimates, exact_axes, general, route

Shape = tuple[int, int, int]
Cycles = Mapping[Config, float]

MOST_KERNELS = 5
"""How many kernels a plan may have for any size, beside the one that runs everything."""
_LEAST_GAIN = 1.02  # In the geometric mean of the estimates, for one more kernel.
_WEIGHT_OF_A_SQUARE, _WEIGHT_OF_ALIGNED_ROWS = 4, 3
_COUNTS, _SIDES, _DEPTHS = (4, 64, 4096), (16, 64, 256, 2048), (64, 1024)
# A route takes the sizes within its corner that no earlier one has.
_CORNERS = [Sizes(p, m, n, k) for m, n, k, p in product(_SIDES, _SIDES, _DEPTHS, _COUNTS)]
_PROBLEMS_OF_A_SHAPE = 2**16


class Choice(NamedTuple):
    """A configuration to hold, and the one `shape` that it is for, if any."""

    config: Config
    shape: Shape | None = None


def chosen(
    variant: Variant, machine: Machine, limit: int | None, any_size: bool, shapes: Sequence[Shape]
) -> tuple[list[Choice], tuple[Route, ...]]:
    """The kernels, and the routes among them. Those for the `shapes` come first on each."""
    exact = [Choice(_for_shape(variant, machine, limit, x), x) for x in shapes]
    # Conjugation costs nothing.
    plain = variant._replace(transposes=variant.transposes.replace("C", "T"))
    orders = _for_any_size(plain, machine, limit, MOST_KERNELS) if any_size else {_CORNERS[-1]: []}
    lists = {corner: [*exact, *map(Choice, each)] for corner, each in orders.items()}
    choices = list(dict.fromkeys(x for each in lists.values() for x in each))
    return choices, merged(Route(x, tuple(map(choices.index, y))) for x, y in lists.items())


def _for_shape(variant: Variant, machine: Machine, limit: int | None, shape: Shape) -> Config:
    problem = variant.problem(Sizes(_PROBLEMS_OF_A_SHAPE, *shape))
    return next(x.config for x in route(problem, machine, limit) if not x.config.sliced)


@lru_cache(maxsize=16)
def _for_any_size(
    variant: Variant, machine: Machine, limit: int | None, most: int
) -> dict[Sizes, list[Config]]:
    """The configurations to try within each corner."""
    last_resort = general(variant.problem(_CORNERS[-1]), machine)
    samples = {x: list(_samples(variant, x, machine, limit, last_resort)) for x in _CORNERS}
    weighted = [
        (weight * (_WEIGHT_OF_A_SQUARE if corner.m == corner.n else 1), x)
        for corner, each in samples.items()
        for weight, x in zip((_WEIGHT_OF_ALIGNED_ROWS, 1), each, strict=False)
    ]
    few, orders = _few(weighted, last_resort, most), {}
    for corner, each in samples.items():
        better = ({y: x[y] for y in few if x.get(y, inf) < x[last_resort]} for x in each)
        order = [y for x in better for y in sorted(x, key=x.__getitem__)]
        orders[corner] = list(dict.fromkeys([*order, last_resort]))
    return orders


def _samples(
    variant: Variant, corner: Sizes, machine: Machine, limit: int | None, last_resort: Config
) -> Iterator[Cycles]:
    """The estimates at a corner, and where alignment matters, at the odd sizes just within it."""

    def at(sizes: Sizes) -> dict[Config, float]:
        problem = variant.problem(sizes)
        found = estimates(problem, machine, limit, last_resort).items()
        return {x: y for x, y in found if not x.sliced and not exact_axes(x, problem.spec)}

    if not machine.capacity.is_a_card or variant.mode != "strided":
        yield at(corner)
        return
    odd = at(Sizes(corner.problems, corner.m - 1, corner.n - 1, corner.k - 1))
    # A kernel for unaligned rows takes aligned ones too.
    yield from (odd | at(corner), odd)


def _few(samples: Sequence[tuple[int, Cycles]], last_resort: Config, most: int) -> list[Config]:
    """Takes whichever does the most for the samples, for as long as one does enough."""
    few, best = list[Config](), [x[last_resort] for _, x in samples]
    while len(few) < most:
        gains: dict[Config, float] = {}
        for (weight, sample), so_far in zip(samples, best, strict=True):
            for config, cycles in sample.items():
                gains[config] = gains.get(config, 0) + weight * max(log(so_far / cycles), 0)
        winner = max(gains, key=gains.__getitem__)
        if gains[winner] < log(_LEAST_GAIN) * sum(weight for weight, _ in samples):
            break
        few.append(winner)
        best = [min(x, y.get(winner, inf)) for x, (_, y) in zip(best, samples, strict=True)]
    return few
