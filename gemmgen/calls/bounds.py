"""Refuses a call in which edited IR would leave an operand, as far as the host can know."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.array import Array
from gemmgen.arrays.table import Table
from gemmgen.calls.operands import Scalar, Value
from gemmgen.calls.table_shapes import known_sizes
from gemmgen.model import terms
from gemmgen.model.bounds import Bound, own
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Problem

_ON_ARRAYS: dict[terms.Function, Callable[..., Any]] = {
    **terms.FUNCTIONS,
    "==": lambda x, y: (x == y) * 1,
    "<=": lambda x, y: (x <= y) * 1,
    "least": np.minimum,
    "most": np.maximum,
    "select": np.where,
}
_SPELLINGS = {"least": "min({}, {})", "most": "max({}, {})", "select": "({1} if {0} else {2})"}


class Unchecked(NamedTuple):
    """The bounds that need more than a Problem's facts: a scalar, or each problem's sizes."""

    bounds: list[Bound]
    problem: Problem
    facts: Mapping[str, int]

    def check(self, operands: Mapping[str, Value], may_wait: bool = False) -> None:
        """Refuses a call that breaks a bound. With `may_wait`, it reads sizes back from a card."""
        known: dict[str, Any] = {x: y.value for x, y in operands.items() if isinstance(y, Scalar)}
        if any(x.differs_by_problem for x in self.bounds):
            known |= self._own_facts(operands, may_wait)
        check_known(self.bounds, {**self.facts, **known})

    def _own_facts(self, operands: Mapping[str, Value], may_wait: bool) -> dict[str, np.ndarray]:
        """The facts of each problem that has any output, as far as the host knows them."""
        problem, split = self.problem, self.problem.spec.split
        found: dict[str, np.ndarray] = {"problem": np.arange(problem.count)}
        if not isinstance(offsets := operands.get(problem.spec.cutter), Array):
            tables = {
                name: (x.downloaded() if may_wait else x).layout
                for name, x in operands.items()
                if isinstance(x, Table)
            }
            found |= known_sizes(tables, problem.count, False, bool(problem.spec["b"].gate))
        elif may_wait or not offsets.device.is_card:
            given = offsets.library.download(offsets.owner).astype(np.int64)
            given = given.clip(0, problem.whole_length)
            cuts = np.maximum.accumulate(np.concatenate([[0], given]))
            is_packed = problem.spec.packed_axis
            found |= {"start": cuts[:-1], split: np.diff(cuts)} if is_packed else {split: given}
        has_output = (
            np.ones(problem.count, bool) & (found.get("m", 1) > 0) & (found.get("n", 1) > 0)
        )
        return {own(name): x[has_output] for name, x in found.items()}


def check_known(bounds: list[Bound], facts: Mapping[str, Any]) -> list[Bound]:
    """Refuses facts that break a bound, and returns the bounds that need other facts too.

    A fact may have a value for each problem.
    """
    left = [x for x in bounds if not terms.facts_in(x.holds) <= facts.keys()]
    for bound in (x for x in bounds if x not in left):
        for i in np.flatnonzero(terms.evaluate(bound.holds, facts, _ON_ARRAYS) == 0)[:1]:
            raise _outside(bound, {x: y[i] if np.ndim(y) else y for x, y in facts.items()})
    return left


def _outside(bound: Bound, facts: Mapping[str, int]) -> ArgumentError:
    def plain(name: str) -> str:
        return name.removeprefix(own(""))

    needed = terms.spelled(bound.holds, _SPELLINGS, plain)[1:-1]
    values = " and ".join(f"{plain(x)} is {facts[x]}" for x in sorted(terms.facts_in(bound.holds)))
    where = f" in problem {facts[own('problem')]}" if bound.differs_by_problem else ""
    return ArgumentError(
        f"the edited IR leaves the bounds of {bound.operand}{where}:"
        f" it needs {needed}, but {values}"
    )
