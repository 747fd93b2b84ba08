"""Choosing a configuration: a pure function of the problem's cell and the machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import msgspec

from gemmgen.model import terms
from gemmgen.model.config import Config
from gemmgen.model.errors import ArgumentError
from gemmgen.model.facts import NO_LIMIT, Capacity, facts_of
from gemmgen.model.problem import Alignment, Problem
from gemmgen.model.recorded import decided_by_result, settled
from gemmgen.model.spec import Spec
from gemmgen.targets.chip import Chip, GpuChip, chip_named
from gemmgen.targets.costs import Costs, costs_for
from gemmgen.targets.families import FAMILIES, family_of, load, sizing
from gemmgen.targets.heuristics import shortlist
from gemmgen.targets.heuristics.cells import cell_of
from gemmgen.targets.heuristics.estimates import Case
from gemmgen.targets.heuristics.invariance import needs_hopper, needs_one_tile, restricts_choice
from gemmgen.targets.heuristics.kinds import by_kind
from gemmgen.targets.parts.wide_sums import LONGEST_NARROW_SUM

# Loaded now, since a fork in the middle of a later import would leave its lock held.
_HEURISTICS = {kind: load(family.heuristic) for kind, family in FAMILIES.items()}


class Machine(NamedTuple):
    """A chip, and how much of it a call may use. `card` is the GPU's name, if one is there."""

    chip: Chip
    capacity: Capacity
    card: str = ""

    def at_its_least(self) -> "Machine":
        """With only the shared memory that every card has which runs the chip's code."""
        if isinstance(self.chip, GpuChip) and self.chip.further_shared_bytes:
            capacity = self.capacity._replace(shared_bytes=self.chip.shared_bytes)
            return self._replace(capacity=capacity)
        return self


class Candidate(NamedTuple):
    """`cycles` estimates the busiest worker's. One that is not `is_eager` must be pinned."""

    config: Config
    cycles: float
    is_eager: bool


def route(
    problem: Problem, machine: Machine, limit: int | None, costs: Costs | None = None
) -> Iterator[Candidate]:
    """The candidates of the problem's cell that fit the problem itself, the default first."""
    cell, exact = _cell(problem, machine)
    costs, fits = costs or costs_for(machine.chip, machine.card), _fitting(problem, machine, limit)
    return (x for x in _ranked(settled(cell), exact, machine, limit, costs) if fits(x.config))


def offered(problem: Problem, machine: Machine, limit: int | None) -> Iterator[Config]:
    """The route, and then what suits only these very sizes. Some may come twice."""
    (cell, exact), fits = _cell(problem, machine), _fitting(problem, machine, limit)
    # So one recording serves all the cells that have the same default.
    ranked = (decided_by_result(_in_place, cell, exact, machine, limit, x) for x in count())
    yield from filter(fits, iter(ranked.__next__, None))
    yield from _offered(case_of(settled(problem), machine, limit, costs_for(machine.chip, "")))


def cheapest(problems: Sequence[Problem], machine: Machine, limit: int | None) -> Problem:
    """The first whose default has the lowest estimate."""
    cells, exact = zip(*(_cell(x, machine) for x in problems), strict=True)
    defaults = tuple(next(offered(x, machine, limit)) for x in problems)
    return problems[decided_by_result(_cheapest, cells, exact, defaults, machine, limit)]


def candidates(problem: Problem, machine: Machine, limit: int | None) -> list[Config]:
    """Every configuration that can run the problem, the default first."""
    named: dict[str, Config] = {}
    for config in offered(problem, machine, limit):
        named.setdefault(str(config), config)
    return list(named.values())


def rank(
    problem: Problem, machine: Machine, limit: int | None, costs: Costs | None = None
) -> list[Candidate]:
    """The candidates, with estimates for this very problem. A fit gives `costs`."""
    case = case_of(problem, machine, limit, costs or costs_for(machine.chip, machine.card))
    eager = {x.config: x.is_eager for x in route(problem, machine, limit, costs)}
    named = set(map(str, eager))
    eager |= {x: False for x in _offered(case) if str(x) not in named}
    return [Candidate(x, cycles_of(case, x), is_eager) for x, is_eager in eager.items()]


def estimates(
    problem: Problem, machine: Machine, limit: int | None, also: Config
) -> dict[Config, float]:
    """The cycles of each candidate and of one more, with no cell or shortlist to work out."""
    case = case_of(problem, machine, limit, costs_for(machine.chip, machine.card))
    return {x: cycles_of(case, x) for x in (*_offered(case), also)}


def general(problem: Problem, machine: Machine) -> Config:
    """A configuration that runs any problem of this Spec, at any alignment, with no workspace.

    Where only one family keeps to batch_invariant, it may need some.
    """
    machine = machine.at_its_least()
    unaligned = (Alignment(1, 1),) * len(problem.alignments)
    worst = msgspec.structs.replace(problem, alignments=unaligned, largest_k=LONGEST_NARROW_SUM + 1)
    if needs_hopper(problem.spec, machine.chip):
        return next(x for x in offered(worst, machine, NO_LIMIT - 1) if x.repacked == "ab")
    found, is_sole = offered(worst, machine, 0), restricts_choice(problem.spec)
    return next(x for x in found if (is_sole or family_of(x).is_general) and not x.repacked)


def exact_axes(config: Config, spec: Spec) -> str:
    """The axes along which a configuration's kernel takes only one size."""
    return family_of(config).exact_axes(config, spec)


def case_of(problem: Problem, machine: Machine, limit: int | None, costs: Costs) -> Case[Any, Any]:
    return Case(problem, facts_of(problem, machine.capacity, limit), machine.chip, costs)


def cycles_of(case: Case[Any, Any], config: Config) -> float:
    return float(sum(_HEURISTICS[type(config)].cycles(x, config) for x in by_kind(case)))


def _cell(problem: Problem, machine: Machine) -> tuple[Problem, str]:
    """The problem that stands for this one's cell, and the axes along which that has one size."""
    asked = (x for kind, x in _HEURISTICS.items() if FAMILIES[kind].runs_on(machine.chip))
    exact = "".join(x.exact_sizes(problem) for x in asked if hasattr(x, "exact_sizes"))
    return cell_of(problem, exact), exact


def _fitting(problem: Problem, machine: Machine, limit: int | None) -> Callable[[Config], bool]:
    call = facts_of(problem, machine.capacity, limit)
    return lambda config: all(
        terms.evaluate(x, call, terms.RECORDED)
        for x in _conditions(problem.spec, config, machine.chip.name)
    )


def _in_place(
    cell: Problem, exact: str, machine: Machine, limit: int | None, place: int
) -> Config | None:
    ranked = _ranked(cell, exact, machine, limit, costs_for(machine.chip, machine.card))
    return ranked[place].config if place < len(ranked) else None


def _cheapest(
    cells: Sequence[Problem],
    exact: Sequence[str],
    defaults: Sequence[Config],
    machine: Machine,
    limit: int | None,
) -> int:
    costs = costs_for(machine.chip, machine.card)
    cycles = [
        next(x.cycles for x in _ranked(cell, axes, machine, limit, costs) if x.config == default)
        for cell, axes, default in zip(cells, exact, defaults, strict=True)
    ]
    return cycles.index(min(cycles))


def _offered(case: Case[Any, Any], for_a_shortlist: bool = False) -> list[Config]:
    reduces = case.problem.spec.has_reductions or case.problem.spec.output_block > 0
    found = [
        config
        for kind, family in FAMILIES.items()
        if family.runs_on(case.chip) and (family.shortlisted_as or not for_a_shortlist)
        if family.reduces or not reduces
        if family.joins or not case.problem.spec.is_joined
        if family.widens or not case.problem.spec.quantized
        for config in _HEURISTICS[kind].candidates(case)
        if not (reduces and config.sliced)
    ]
    return _invariant(case, found) if restricts_choice(case.problem.spec) else found


def _invariant(case: Case[Any, Any], configs: Sequence[Config]) -> list[Config]:
    tests = {kind: getattr(x, "is_invariant", None) for kind, x in _HEURISTICS.items()}
    if found := [x for x in configs if (test := tests[type(x)]) and test(case, x)]:
        return [
            x for x in found if x.tile == found[0].tile or not needs_one_tile(case.problem.spec)
        ]
    raise ArgumentError(
        "batch_invariant is on, but no kernel that keeps to it takes this call: give it factors"
        " that are aligned to 16 bytes or a max_workspace that holds copies of them, and at most"
        " three batch axes"
    )


@lru_cache(maxsize=512)
def _ranked(
    cell: Problem, exact: str, machine: Machine, limit: int | None, costs: Costs
) -> list[Candidate]:
    case = case_of(cell, machine, limit, costs)
    usable = (x for x in _offered(case) if set(exact_axes(x, cell.spec)) <= set(exact))
    found = {x: cycles_of(case, x) for x in usable}
    if cell.guessed:
        # The guess is half of the bound. Less often, all problems reach it.
        sizes = {axis: max(1, 2 * cell.size(axis) - 2) for axis in cell.guessed}
        case = case_of(msgspec.structs.replace(cell, **sizes), machine, limit, costs)
        found = {x: (own**2 * cycles_of(case, x)) ** (1 / 3) for x, own in found.items()}
    eager = dict.fromkeys(found, True)
    entries = {x: listed(x) for x in found if (listed := family_of(x).shortlisted_as)}
    # A shortlist suits the average problem, which a skewed table lacks.
    if entries and not cell.kinds:
        few = _shortlist(shortlist.typical(cell), machine, limit, costs)
        if not few.isdisjoint(entries.values()):
            eager |= {config: entry in few for config, entry in entries.items()}
    ranked = (Candidate(config, cycles, eager[config]) for config, cycles in found.items())
    return sorted(ranked, key=lambda candidate: (not candidate.is_eager, candidate.cycles))


@lru_cache(maxsize=4096)
def _conditions(spec: Spec, config: Config, target: str) -> list[terms.Size]:
    return sizing(spec, config, chip_named(target)).conditions


@lru_cache(maxsize=1024)
def _shortlist(typical: Problem, machine: Machine, limit: int | None, costs: Costs) -> set[Config]:
    cases = (case_of(x, machine, limit, costs) for x in shortlist.samples(typical))
    estimates = []
    for case in cases:
        # The call itself may have a candidate, though one with more rows would have none.
        with suppress(ArgumentError):
            estimates.append({x: cycles_of(case, x) for x in _offered(case, True)})
    chosen = shortlist.shortlist(estimates)
    return {listed(x) for x in chosen if (listed := family_of(x).shortlisted_as)}
