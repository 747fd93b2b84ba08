"""Choosing a configuration: a pure function of the problem and the machine."""

from collections.abc import Mapping
from functools import lru_cache
from math import sqrt
from typing import NamedTuple

import msgspec

from gemmgen.model.config import (
    Config,
    CpuConfig,
    HopperConfig,
    StagedConfig,
    TinyConfig,
    TinyCpuConfig,
)
from gemmgen.model.facts import Capacity, facts_of
from gemmgen.model.problem import Alignment, Problem
from gemmgen.model.spec import Spec
from gemmgen.targets import wide_sums
from gemmgen.targets.chip import Chip, CpuChip, GpuChip
from gemmgen.targets.cpu import choose as cpu
from gemmgen.targets.cuda.hopper import choose as hopper
from gemmgen.targets.gpu.staged import choose as staged
from gemmgen.targets.gpu.tiny import choose as tiny
from gemmgen.targets.heuristics import shortlist
from gemmgen.targets.heuristics.ranking import Candidate


class Machine(NamedTuple):
    """A chip, and how much of it a call may use. `card` is the GPU's name, if one is there."""

    chip: Chip
    capacity: Capacity
    card: str = ""


def rank(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Candidate]:
    """Every configuration that can run the problem, the default first."""
    found = _found(problem, machine, max_workspace)
    if problem.guessed:
        # The guess is half of the bound, but all problems may as well reach it.
        sizes = {axis: max(1, 2 * problem.size(axis) - 2) for axis in problem.guessed}
        others = _found(msgspec.structs.replace(problem, **sizes), machine, max_workspace)
        found = [
            x._replace(cycles=sqrt(x.cycles * y.cycles)) for x, y in zip(found, others, strict=True)
        ]
    if not isinstance(machine.chip, CpuChip):
        few = _shortlist(shortlist.typical(problem), machine, max_workspace)
        if any(_shortlisted_as(x.config) in few for x in found):
            found = [
                x
                if isinstance(x.config, TinyConfig)
                else x._replace(is_eager=_shortlisted_as(x.config) in few)
                for x in found
            ]
    return sorted(found, key=lambda candidate: (not candidate.is_eager, candidate.cycles))


def _shortlisted_as(config: Config) -> Config:
    """The storer for unaligned rows depends on their exact pitch, which a typical problem lacks."""
    is_bulk = isinstance(config, HopperConfig) and config.storer == "bulk"
    return msgspec.structs.replace(config, storer="rows") if is_bulk else config


@lru_cache(maxsize=1024)
def _shortlist(typical: Problem, machine: Machine, max_workspace: int | None) -> frozenset[Config]:
    assert not isinstance(machine.chip, CpuChip)
    estimates = []
    for sample in shortlist.samples(typical):
        call = facts_of(sample, machine.capacity, max_workspace)
        estimates.append({x.config: x.cycles for x in _for_any_shape(sample, call, machine.chip)})
    return frozenset(map(_shortlisted_as, shortlist.shortlist(estimates)))


def _found(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Candidate]:
    chip, call = machine.chip, facts_of(problem, machine.capacity, max_workspace)
    if isinstance(chip, CpuChip):
        return list(cpu.candidates(problem, call, chip))
    return [*tiny.candidates(problem, call, chip), *_for_any_shape(problem, call, chip)]


def _for_any_shape(problem: Problem, call: Mapping[str, int], chip: GpuChip) -> list[Candidate]:
    narrow = () if wide_sums.are_needed(problem) else hopper.candidates(problem, call, chip)
    return [*narrow, *staged.candidates(problem, call, chip)]


def general(problem: Problem, machine: Machine) -> Config:
    """One that runs any problem of this Spec, at any alignment and with no workspace."""
    hardest = msgspec.structs.replace(
        problem,
        alignments=(Alignment(1, 1),) * len(problem.alignments),
        largest_k=wide_sums.LONGEST_NARROW_SUM + 1,
    )
    return next(
        config
        for config in candidates(hardest, machine, 0)
        if isinstance(config, CpuConfig)
        or (isinstance(config, StagedConfig) and not config.repacked)
    )


def exact_axes(config: Config, spec: Spec) -> str:
    """Those along which its kernel takes only one size."""
    if isinstance(config, TinyCpuConfig):
        return config.exact_axes(spec)
    return config.exact if isinstance(config, TinyConfig) else ""


def candidates(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Config]:
    return [candidate.config for candidate in rank(problem, machine, max_workspace)]
