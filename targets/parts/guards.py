"""Tests edited IR's bounds in the kernel, where only that may know a problem's sizes."""

from collections.abc import Callable

from gemmgen.dialects.values import Int
from gemmgen.model import terms
from gemmgen.model.bounds import own
from gemmgen.model.terms import Function, Size
from gemmgen.targets.parts.scope import Scope

_FUNCTIONS: dict[Function, Callable[..., Int]] = {
    "+": lambda x, y: Int.of(x) + y,
    "-": lambda x, y: Int.of(x) - y,
    "*": lambda x, y: Int.of(x) * y,
    "/": lambda x, y: Int.of(x) // y,
    "%": lambda x, y: Int.of(x) % y,
    "==": lambda x, y: Int.of(x).equals(y).select(1, 0),
    "<=": lambda x, y: (Int.of(x) <= y).select(1, 0),
    "least": lambda x, y: Int.of(x).at_most(y),
    "most": lambda x, y: Int.of(x).at_least(y),
    "select": lambda condition, x, y: Int.of(condition).equals(0).select(y, x),
}


def holds(guard: Size, problem: Scope) -> Int:
    assert problem.group
    sizes = problem.group.sizes
    given = {**sizes, "problem": problem.indices["p"], "start": problem.group.start}
    known = {**sizes, **{own(name): x for name, x in given.items()}}
    facts = {
        name: known[name].to(64) if name in known else problem.arguments.integer(name)
        for name in sorted(terms.facts_in(guard))
    }
    return ~Int.of(terms.evaluate(guard, facts, _FUNCTIONS)).equals(0)
