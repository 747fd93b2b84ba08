"""Fits a kernel to a Problem, from the kernel's own description."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gemmgen.model import fields, terms
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.facts import LIMIT, facts_of
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Problem


class Prepared(NamedTuple):
    """A kernel, and the arguments that it gets from a Problem on a machine."""

    kernel: Kernel
    fields: dict[str, float]
    workspace_bytes: int
    repacked_bytes: int


def prepare(kernel: Kernel, problem: Problem, processors: int, limit: int | None) -> Prepared:
    fitted = _fitted(kernel, problem, facts_of(problem, processors, limit))
    if isinstance(fitted, str):
        raise UnsupportedError(fitted)
    return fitted


def first_to_fit(
    kernels: Iterable[Kernel], problem: Problem, processors: int, limit: int | None
) -> Prepared | None:
    facts = facts_of(problem, processors, limit)
    fitted = (_fitted(kernel, problem, facts) for kernel in kernels)
    return next((x for x in fitted if isinstance(x, Prepared)), None)


def _fitted(kernel: Kernel, problem: Problem, facts: Mapping[str, int]) -> Prepared | str:
    """Or why it does not fit."""
    interface = kernel.interface
    for needed in interface.preconditions:
        if not terms.evaluate(needed, facts):
            shown = terms.spelled(needed, {}, lambda name: f"{name}={facts[name]}")
            return f"this kernel needs {shown}"
    derived = terms.evaluate_in_turn(interface.derived, facts)
    workspace = terms.evaluate(interface.workspace_bytes, {**facts, **derived})
    if workspace > facts[LIMIT]:
        return f"max_workspace is {facts[LIMIT]}, but this kernel needs {workspace} bytes"
    values: dict[str, float] = {**dict(problem.fields), **derived}
    return Prepared(kernel, values, workspace, derived[fields.REPACKED_BYTES])
