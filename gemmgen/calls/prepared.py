"""Fits a kernel to a Problem, from the kernel's own description."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gemmgen.calls.bounds import Unchecked, check_known
from gemmgen.model import fields, terms
from gemmgen.model.bounds import Bound
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.facts import LIMIT, Capacity, facts_of
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Problem
from gemmgen.model.recorded import settled

Reason = Callable[[], str]
"""Says why a kernel does not fit, only when asked, since words would settle recorded facts."""


class Prepared(NamedTuple):
    """A kernel, and the arguments that it gets from a Problem on a machine.

    Of edited IR's bounds, the `unchecked` are left for each call.
    """

    kernel: Kernel
    fields: dict[str, float]
    workspace_bytes: int
    repacked_bytes: int
    unchecked: Unchecked | None = None


def prepare(kernel: Kernel, problem: Problem, capacity: Capacity, limit: int | None) -> Prepared:
    fitted = _fitted(kernel, problem, facts_of(problem, capacity, limit))
    if not isinstance(fitted, Prepared):
        raise UnsupportedError(fitted())
    return fitted


def first_to_fit(
    kernels: Iterable[Kernel], problem: Problem, capacity: Capacity, limit: int | None
) -> Prepared | None:
    facts = facts_of(problem, capacity, limit)
    fitted = (_fitted(kernel, problem, facts) for kernel in kernels)
    return next((x for x in fitted if isinstance(x, Prepared)), None)


def _fitted(kernel: Kernel, problem: Problem, facts: Mapping[str, int]) -> Prepared | Reason:
    """The kernel fitted to a problem, or the Reason that it does not fit.

    Edited IR that leaves an operand raises instead, as no other kernel would do better.
    """

    def shown(name: str) -> str:
        return f"{name}={facts[name]}"

    interface = kernel.interface
    bounds = [x for x in map(Bound.of, interface.preconditions) if x]
    left = [] if problem.is_empty else check_known(bounds, settled(facts) if bounds else {})
    for needed in interface.preconditions:
        if not Bound.of(needed) and not terms.evaluate(needed, facts, terms.RECORDED):
            return lambda: f"this kernel needs {terms.spelled(needed, {}, shown)}"
    derived = terms.evaluate_in_turn(interface.derived, facts)
    workspace = terms.evaluate(interface.workspace_bytes, {**facts, **derived})
    if workspace > facts[LIMIT]:
        return lambda: f"max_workspace is {facts[LIMIT]}, but this kernel needs {workspace} bytes"
    values: dict[str, float] = {**dict(problem.fields), **derived}
    unchecked = Unchecked(left, *settled((problem, facts))) if left else None
    return Prepared(kernel, values, workspace, derived[fields.REPACKED_BYTES], unchecked)
