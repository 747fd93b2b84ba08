"""The few configurations that a card's default comes from, whatever m is.

A kernel is a compile, so a program that sweeps m must not meet every tile that there is.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from math import gcd, inf

import msgspec

from gemmgen.model import fields
from gemmgen.model.config import Config
from gemmgen.model.problem import Placement, Problem
from gemmgen.model.spec import Operand
from gemmgen.targets.gpu.geometry import LINE
from gemmgen.targets.heuristics.cells import rounded
from gemmgen.targets.heuristics.estimates import needs_wide_sums
from gemmgen.targets.parts.wide_sums import LONGEST_NARROW_SUM

_MOST_KERNELS = 8
_ROWS = (2, 24, 64, 100, 150, 200, 256, 300, 370, 512, 700, 1024, 1500, 2048, 4000, 12000, 10**6)
# An estimate that is this many times the best is as bad as none.
_WORST = 10.0


def typical(problem: Problem) -> Problem:
    """The problem that stands for all that differ from this in m, or a little in other sizes."""
    sizes = problem.count, problem.n, problem.k
    count, n, k = (max(1, rounded(x, bits)) for x, bits in zip(sizes, (2, 4, 2), strict=True))
    placements = (
        Placement(x.base, tuple(map(partial(_typical_stride, operand), operand.axes, x.strides)))
        for operand, x in zip(problem.spec.operands, problem.placements, strict=True)
    )
    longest = (LONGEST_NARROW_SUM + 1) * needs_wide_sums(problem)
    layout = problem.alignments, tuple(placements)
    joining = tuple((name, rounded(x, 2)) for name, x in problem.joining)
    found = Problem(
        problem.spec, count, 0, n, k, (0, n), *layout, joining, False, largest_k=longest
    )
    return msgspec.structs.replace(found, max_sms=problem.max_sms)


def samples(typical: Problem) -> list[Problem]:
    return [_with_rows(typical, m) for m in _ROWS]


def shortlist(estimates: Sequence[Mapping[Config, float]]) -> frozenset[Config]:
    """A few configurations, each picked for doing the most for the samples' estimates."""
    offered = dict.fromkeys(config for each in estimates for config in each)
    slowdowns = {
        config: [min(each.get(config, inf) / min(each.values()), _WORST) for each in estimates]
        for config in offered
    }
    chosen, so_far = set(), [_WORST] * len(estimates)
    for _ in range(min(_MOST_KERNELS, len(offered))):
        # Ties go to what is the nearest to the best everywhere.
        config = min(
            slowdowns, key=lambda x: (sum(map(min, so_far, slowdowns[x])), sum(slowdowns[x]))
        )
        so_far = list(map(min, so_far, slowdowns.pop(config)))
        chosen.add(config)
    return frozenset(chosen)


def _typical_stride(operand: Operand, axis: str, stride: int | None) -> int | None:
    """All that matters of a stride: whether it is 0, and how it aligns rows that are not m long."""
    is_a_pitch = axis not in operand.batch_axes and operand.unit_axis != "m"
    return stride and (gcd(stride, LINE) if is_a_pitch else None)


def _with_rows(problem: Problem, m: int) -> Problem:
    spec = problem.spec
    sizes = {"p": problem.count, "m": m, "n": problem.n, "k": problem.member_k}
    sizes[spec.summed_axes[:1] or "p"] = problem.members if spec.is_joined else problem.count
    if spec.packed_axis:
        sizes[spec.packed_axis] *= problem.count
    values = [
        (fields.size(operand.name, dimension), sizes.get(axis, 1))
        for operand in (spec["a"], spec["b"])
        for dimension, axis in enumerate(operand.axes)
    ]
    values += (fields.COUNT, problem.count), *problem.joining
    return msgspec.structs.replace(problem, m=m, largest=(m, problem.n), fields=tuple(values))
