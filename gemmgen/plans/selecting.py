"""Chooses few kernels that together serve all of a plan's sizes and alignments, and holds them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gemmgen import records
from gemmgen.calls.folding import forms_of
from gemmgen.compiler.messages import Recipe
from gemmgen.model.config import Config
from gemmgen.model.errors import Error
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Alignment, Fold, Problem
from gemmgen.model.selection import Held, Route, Routing, Selection, Sizes
from gemmgen.model.spec import Spec
from gemmgen.plans.planned import PlannedCall
from gemmgen.sketches.samples import cells
from gemmgen.targets.heuristics.choose import Machine, exact_axes, general, rank, route

# By estimate. A kernel that is this near the best spares another.
_TOLERATED_SLOWDOWN = 1.1


class Wanted(NamedTuple):
    """A Selection whose kernels are still to be compiled, and the least alignments that they were
    chosen for."""

    routing: Routing
    recipes: tuple[Recipe, ...]
    alignments: tuple[Alignment, ...]

    def held(self, compiled: Mapping[Recipe, Kernel | Error]) -> Selection:
        kernels = []
        for recipe in self.recipes:
            if isinstance(kernel := compiled[recipe], Error):
                raise kernel
            kernels.append(Held(str(recipe.config), kernel))
        return Selection(self.routing, tuple(kernels))


class _Sample(NamedTuple):
    """The configurations that can run one problem, `ranked`, and the `good` ones near the best."""

    ranked: list[Config]
    good: list[Config]


def wanted_for(planned: PlannedCall, spares_kernels: bool = True) -> list[Wanted]:
    """The kernels to hold for each Spec in the plan's ranges, the largest sizes' Spec first.

    Unless it `spares_kernels`, a plan with one range holds all that ordinary calls would choose.
    A bundle spares them. Its C takes any strides, so it also holds the call as given, first.
    """
    is_whole = not spares_kernels and len(planned.sketch.ranges) == 1
    by_spec: dict[tuple[Spec, Fold | None], dict[Sizes, list[Problem]]] = {
        (x.spec, x.fold): defaultdict(list)
        for x in [planned.given] * spares_kernels + [planned.problem]
    }
    for cell in cells(planned.sketch.ranges, is_whole):
        corners = _sizes_by_fold(planned.sketch.problem(cell.corner))
        for given in dict.fromkeys(map(planned.sketch.problem, cell.samples)):
            is_planned = given == planned.given
            best = planned.problem if is_planned else planned.forms(given, planned.machine)[0]
            for problem in dict.fromkeys([given] * spares_kernels + [best]):
                if is_planned or not problem.is_empty:
                    alike = by_spec.setdefault((problem.spec, problem.fold), defaultdict(list))
                    alike[corners.get(problem.fold, Sizes.of(problem))].append(problem)
    # An edit holds only for the Spec whose IR it was made in.
    found = list(by_spec.values())[: 1 if planned.edited_ir else None]
    # A bundle also serves the cards with less shared memory that run its target's code.
    machines = dict.fromkeys([planned.machine] + [planned.machine.at_its_least()] * spares_kernels)
    tolerated = 1 if is_whole else _TOLERATED_SLOWDOWN
    return [_wanted(planned, list(machines), problems, tolerated) for problems in found]


def _sizes_by_fold(given: Problem) -> dict[Fold | None, Sizes]:
    return {x.fold: Sizes.of(x) for x in forms_of(given)}


def _wanted(
    planned: PlannedCall,
    machines: Sequence[Machine],
    problems: Mapping[Sizes, Sequence[Problem]],
    tolerated: float,
) -> Wanted:
    samples = {
        corner: [
            _sample(planned, machine, x, tolerated)
            for machine in machines
            for problem in each
            for x in _with_ends_unknown(problem)
        ]
        for corner, each in sorted(problems.items())
    }
    largest = problems[max(problems)][0]
    last_resort = general(largest, planned.machine)
    configs = _cover([x.good for each in samples.values() for x in each], last_resort)
    routes = []
    for corner, each in samples.items():
        order = [x for sample in each for x in sample.ranked if x in configs] + [last_resort]
        numbers = tuple(dict.fromkeys(map(configs.index, order[: order.index(last_resort) + 1])))
        routes.append(Route(corner, numbers))
    routes.append(Route(Sizes(*map(max, zip(*problems, strict=True))), routes[-1].kernels))

    target, firsts = planned.machine.chip.name, {x: y[0] for x, y in planned.sketch.ranges.items()}
    # The average size of a ragged group is least where there are the most.
    smallest = map(planned.sketch.problem, (firsts, {x: firsts[x] for x in firsts if x != "p"}))
    ends = (_sizes_by_fold(x).get(largest.fold, Sizes(1, x.m, x.n, x.k)) for x in smallest)
    routing = Routing(target, largest.spec, Sizes(*map(min, *ends)), merged(routes))
    recipes = tuple(Recipe(largest.spec, x, target, planned.edited_ir) for x in configs)
    by_operand = zip(*(x.alignments for each in problems.values() for x in each), strict=True)
    least = tuple(Alignment(*map(min, zip(*each, strict=True))) for each in by_operand)
    return Wanted(routing, recipes, least)


def _with_ends_unknown(problem: Problem) -> list[Problem]:
    """The problem, and for a grouped one also the same with rows that may end anywhere.

    They may if the caller keeps the groups' sizes on the device, as C does.
    """
    if problem.spec.mode != "grouped":
        return [problem]
    alignments = tuple(x._replace(end=1) for x in problem.alignments)
    return [problem, msgspec.structs.replace(problem, alignments=alignments)]


def _sample(planned: PlannedCall, machine: Machine, problem: Problem, tolerated: float) -> _Sample:
    sketch, limit = planned.sketch, planned.max_workspace
    name = sketch.settings.config or records.winner(problem, machine, limit)
    ranked = list((rank if name else route)(problem, machine, limit))
    asked = next((x.config for x in ranked if str(x.config) == name), None)
    asked = planned.config if (problem, machine) == (planned.problem, planned.machine) else asked
    # An exact shape would take a kernel for each size in a range.
    usable = [x for x in ranked if not set(exact_axes(x.config, problem.spec)) & set(sketch.ranges)]
    configs = [x.config for x in usable]
    if asked and not set(exact_axes(asked, problem.spec)) & set(sketch.ranges):
        return _Sample([asked, *configs], [asked])
    slowest = usable[0].cycles * tolerated
    return _Sample(
        configs, configs[:1] + [x.config for x in usable[1:] if x.is_eager and x.cycles < slowest]
    )


def _cover(choices: list[list[Config]], given: Config) -> list[Config]:
    """A greedy set cover: few configurations, among which each list of choices has one."""
    chosen = [given]
    while choices := [each for each in choices if chosen[-1] not in each]:
        chosen.append(Counter(x for each in choices for x in each).most_common(1)[0][0])
    return chosen


def merged(routes: Iterable[Route]) -> tuple[Route, ...]:
    """The routes, without those that the next one covers with the same kernels."""
    kept: list[Route] = []
    for each in routes:
        while kept and kept[-1].kernels == each.kernels and kept[-1].up_to.is_within(each.up_to):
            kept.pop()
        kept.append(each)
    return tuple(kept)
