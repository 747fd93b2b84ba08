"""Choosing a configuration and its grid: pure functions of the problem and the machine."""

from math import sqrt
from typing import NamedTuple

import msgspec

from gemmgen.model import fields
from gemmgen.model.config import (
    Config,
    CpuConfig,
    HopperConfig,
    StagedConfig,
    TinyConfig,
    TinyCpuConfig,
)
from gemmgen.model.problem import Problem
from gemmgen.targets.chip import Chip, CpuChip
from gemmgen.targets.cpu import choose as cpu
from gemmgen.targets.cuda.hopper import choose as hopper
from gemmgen.targets.gpu import repack_sizes
from gemmgen.targets.gpu.staged import choose as staged
from gemmgen.targets.gpu.staged import grid as staged_grid
from gemmgen.targets.gpu.tiny import choose as tiny
from gemmgen.targets.ranking import Candidate


class Machine(NamedTuple):
    """A chip, and how many threads or multiprocessors of it a call may use."""

    chip: Chip
    workers: int


class Sizing(NamedTuple):
    """The fields that size the launches, and the workspace that repacked factors take."""

    fields: dict[str, int]
    repacked_bytes: int = 0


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
    return sorted(found, key=lambda candidate: (not candidate.is_eager, candidate.cycles))


def _found(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Candidate]:
    chip, workers = machine
    if isinstance(chip, CpuChip):
        return list(cpu.candidates(problem, chip, workers, max_workspace))
    return [
        *tiny.candidates(problem, chip, workers),
        *hopper.candidates(problem, chip, workers, max_workspace),
        *staged.candidates(problem, chip, workers, max_workspace),
    ]


def candidates(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Config]:
    return [candidate.config for candidate in rank(problem, machine, max_workspace)]


def sizing(problem: Problem, config: Config, machine: Machine, max_workspace: int | None) -> Sizing:
    chip, workers = machine
    if isinstance(config, CpuConfig | TinyCpuConfig):
        assert isinstance(chip, CpuChip)
        return Sizing(cpu.grid(problem, config, chip, workers))
    assert not isinstance(chip, CpuChip)
    match config:
        case TinyConfig():
            return Sizing(tiny.grid(problem, config))
        case StagedConfig():
            grid = staged_grid.grid(problem, config, chip, workers, max_workspace)
        case HopperConfig():
            grid = {
                fields.WORKERS: workers,
                fields.SET_UP_BLOCKS: -(-problem.count // chip.warp_size),
            }
    copies = repack_sizes.copies(problem, config.repacked)
    return Sizing(grid | copies.fields, copies.size)
