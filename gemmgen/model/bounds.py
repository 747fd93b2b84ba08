"""The conditions under which edited IR stays inside its operands, as preconditions.

They take the facts of `model/facts.py`, integer scalars by their names, and where problems differ
in size the facts named here. A kernel skips a problem that fails one of that last kind.
"""

from typing import NamedTuple

from gemmgen.model import facts
from gemmgen.model.terms import Size, Term, fact, facts_in, select


def own(name: str) -> str:
    """The name of a fact about one problem: its m, n or k, its number, or its start along the axis
    that offsets cut."""
    return f"own.{name}"


OWN = tuple(map(own, ("m", "n", "k", "problem", "start")))
_IS_ONE_PROBLEM = fact(own("exists"))
"""A bundle's C leaves this 0, since it sees no problem's own sizes."""


class Bound(NamedTuple):
    """A condition that `holds` where edited IR stays inside the `operand`."""

    operand: str
    holds: Term

    @property
    def differs_by_problem(self) -> bool:
        return not facts_in(self.holds).isdisjoint(OWN)

    @property
    def precondition(self) -> Size:
        """The bound as a kernel stores it. The outer select only names the operand, since no
        alignment is 0."""
        holds = select(_IS_ONE_PROBLEM, self.holds, 1) if self.differs_by_problem else self.holds
        return select(fact(facts.base(self.operand)), holds, 0)

    @staticmethod
    def of(precondition: Size) -> "Bound | None":
        """The Bound that a precondition stores, or None if it is of another kind."""
        match precondition:
            case Term("select", (Term("fact", (str(name),)), Term() as holds, 0)):
                match holds:
                    case Term("select", (first, Term() as inner, 1)) if first == _IS_ONE_PROBLEM:
                        holds = inner
                return Bound(name.partition(".")[0], holds)
        return None
