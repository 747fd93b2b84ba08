"""When int8's products need sums of 64 bits, which only `wide` configurations have."""

from gemmgen.model import facts
from gemmgen.model.config import Config, is_wide
from gemmgen.model.facts import Facts
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, is_at_most

LONGEST_NARROW_SUM = 2**31 // 128**2 - 1


def are_needed(problem: Problem) -> bool:
    return problem.spec.has_exact_sums and problem.largest_k > LONGEST_NARROW_SUM


def are_narrowed(spec: Spec, config: Config) -> bool:
    """Whether the kernel sums in 32 bits what the IR sums in 64."""
    return spec.has_exact_sums and not is_wide(config)


def conditions(call: Facts, spec: Spec, config: Config) -> list[Size]:
    longest = facts.largest("k") if spec.mode == "grouped" else "k"
    longest = facts.size(spec["a"], "k") if spec.split == "k" else longest
    return [is_at_most(call[longest], LONGEST_NARROW_SUM)] * are_narrowed(spec, config)
