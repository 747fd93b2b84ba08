"""Choosing a configuration: a pure function of the problem and the machine."""

from functools import lru_cache
from math import sqrt
from typing import Any, NamedTuple

import msgspec

from gemmgen.model.config import Config
from gemmgen.model.facts import Capacity, facts_of
from gemmgen.model.problem import Alignment, Problem
from gemmgen.model.spec import Spec
from gemmgen.targets.chip import Chip
from gemmgen.targets.costs import Costs, costs_for
from gemmgen.targets.families import FAMILIES, family_of, load
from gemmgen.targets.heuristics import shortlist
from gemmgen.targets.heuristics.estimates import Case
from gemmgen.targets.parts.wide_sums import LONGEST_NARROW_SUM

# An exact shape is a compile for each shape, so only batches this large get one unasked.
_LEAST_PROBLEMS, _LEAST_VECTORS = 1024, 2**16
# Loaded now, since a fork in the middle of a later import would leave its lock held.
_HEURISTICS = {kind: load(family.heuristic) for kind, family in FAMILIES.items()}


class Machine(NamedTuple):
    """A chip, and how much of it a call may use. `card` is the GPU's name, if one is there."""

    chip: Chip
    capacity: Capacity
    card: str = ""


class Candidate(NamedTuple):
    """`cycles` estimates the busiest worker's. One that is not `is_eager` must be pinned."""

    config: Config
    cycles: float
    is_eager: bool


def rank(
    problem: Problem, machine: Machine, max_workspace: int | None, costs: Costs | None = None
) -> list[Candidate]:
    """Every configuration that can run the problem, the default first. A fit gives `costs`."""
    setting = machine, max_workspace, costs or costs_for(machine.chip, machine.card)
    found = _estimates(case_of(problem, *setting))
    if problem.guessed:
        # The guess is half of the bound, but all problems may as well reach it.
        sizes = {axis: max(1, 2 * problem.size(axis) - 2) for axis in problem.guessed}
        others = _estimates(case_of(msgspec.structs.replace(problem, **sizes), *setting))
        found = [(x, sqrt(own * y)) for (x, own), (_, y) in zip(found, others, strict=True)]
    eager = {x: _repays_its_exact_axes(problem, x) for x, _ in found}
    if entries := {x: listed(x) for x in eager if (listed := family_of(x).shortlisted_as)}:
        few = _shortlist(shortlist.typical(problem), *setting)
        if not few.isdisjoint(entries.values()):
            eager |= {config: entry in few for config, entry in entries.items()}
    ranked = (Candidate(config, cycles, eager[config]) for config, cycles in found)
    return sorted(ranked, key=lambda candidate: (not candidate.is_eager, candidate.cycles))


def candidates(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Config]:
    return [candidate.config for candidate in rank(problem, machine, max_workspace)]


def general(problem: Problem, machine: Machine) -> Config:
    """A configuration that runs any problem of this Spec, at any alignment, with no workspace."""
    unaligned = (Alignment(1, 1),) * len(problem.alignments)
    worst = msgspec.structs.replace(problem, alignments=unaligned, largest_k=LONGEST_NARROW_SUM + 1)
    found = candidates(worst, machine, 0)
    return next(x for x in found if family_of(x).is_general and not x.repacked)


def exact_axes(config: Config, spec: Spec) -> str:
    """The axes along which a configuration's kernel takes only one size."""
    return family_of(config).exact_axes(config, spec)


def case_of(problem: Problem, machine: Machine, limit: int | None, costs: Costs) -> Case[Any, Any]:
    return Case(problem, facts_of(problem, machine.capacity, limit), machine.chip, costs)


def cycles_of(case: Case[Any, Any], config: Config) -> float:
    return float(_HEURISTICS[type(config)].cycles(case, config))


def _estimates(case: Case[Any, Any], for_a_shortlist: bool = False) -> list[tuple[Config, float]]:
    return [
        (config, cycles_of(case, config))
        for kind, family in FAMILIES.items()
        if family.runs_on(case.chip) and (family.shortlisted_as or not for_a_shortlist)
        for config in _HEURISTICS[kind].candidates(case)
    ]


def _repays_its_exact_axes(problem: Problem, config: Config) -> bool:
    exact = exact_axes(config, problem.spec)
    # Where m or n is free the batch is one of vectors, which are much less work.
    if exact and (free := [axis for axis in "mn" if axis not in exact]):
        return problem.count * problem.size(free[0]) >= _LEAST_VECTORS
    return not exact or problem.count >= _LEAST_PROBLEMS


@lru_cache(maxsize=1024)
def _shortlist(typical: Problem, machine: Machine, limit: int | None, costs: Costs) -> set[Config]:
    cases = (case_of(x, machine, limit, costs) for x in shortlist.samples(typical))
    chosen = shortlist.shortlist([dict(_estimates(x, for_a_shortlist=True)) for x in cases])
    return {listed(x) for x in chosen if (listed := family_of(x).shortlisted_as)}
