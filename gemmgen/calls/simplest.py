"""Picks the form in which a call runs, before any kernel is chosen for it."""

from collections.abc import Sequence

from gemmgen import records
from gemmgen.calls.folding import forms_of
from gemmgen.model.problem import Problem
from gemmgen.model.selection import Selection, Sizes
from gemmgen.targets.heuristics.choose import Machine, cheapest, exact_axes, offered
from gemmgen.targets.heuristics.estimates import repaying_axes

_LARGEST_TINY_SIDE = 128
# With fewer rows or columns, a kernel for one shape reloads the shared factor for each sum.
_THINNEST_TINY_SIDE = 3


def simplest(problem: Problem, machine: Machine, limit: int | None) -> Problem:
    """The form of a call that should run fastest.

    Rows are merged wherever they can be, unless that loses a kernel for one small shape. Then, and
    wherever they must be picked, the estimates decide.
    """
    *folded, _ = forms = forms_of(problem)
    if not folded:
        return problem
    merged, rivals = folded[-1], forms
    if not merged.spec.has_picked_rows:
        if not (_may_be_tiny(problem) and _is_exact(problem, machine, limit)):
            rivals = folded
        elif _is_exact(merged, machine, limit):
            side = problem.m if merged.m > problem.m else problem.n
            return problem if side >= _THINNEST_TINY_SIDE else merged
    if len(rivals) == 1:
        return rivals[0]
    return cheapest(rivals[::-1], machine, limit)


def forms_in_order(
    problem: Problem, machine: Machine, pinned: str | None, limit: int | None
) -> list[Problem]:
    """A call's forms, the simplest first unless a pinned or tuned configuration is another's."""
    if len(forms := forms_of(problem)) == 1:
        return forms
    best = simplest(problem, machine, limit)

    def is_asked_for(form: Problem) -> bool:
        if pinned:
            return any(str(x) == pinned for x in offered(form, machine, limit))
        if form.fold == best.fold:
            return bool(records.winner(form, machine, limit))
        return not form.fold and records.predates_folding(form, machine, limit)

    forms = sorted(forms, key=lambda x: x.fold != best.fold)
    first = next(filter(is_asked_for, forms), forms[0])
    return sorted(forms, key=lambda x: x is not first)


def held_form(
    forms: Sequence[Problem], selections: Sequence[Selection]
) -> tuple[Problem, list[Selection]]:
    """The first form that some selections were planned for, or else can run; and those."""
    alike = [(x, [y for y in selections if y.routing.spec == x.spec]) for x in forms]
    covering = ((x, [y for y in own if y.routing.covers(Sizes.of(x))]) for x, own in alike)
    return next((x for each in (covering, alike) for x in each if x[1]), alike[0])


def _may_be_tiny(problem: Problem) -> bool:
    """Whether a kernel for one small shape could suit it. Other calls are spared that ranking."""
    is_small = all(problem.size(axis) <= _LARGEST_TINY_SIDE for axis in "mnk")
    return is_small and bool(repaying_axes(problem, ""))


def _is_exact(form: Problem, machine: Machine, limit: int | None) -> bool:
    return bool(exact_axes(next(offered(form, machine, limit)), form.spec))
