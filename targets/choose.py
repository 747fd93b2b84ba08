"""Choosing a configuration: a pure function of the problem and the machine."""

from typing import NamedTuple

from gemmgen.model.config import Config
from gemmgen.model.problem import Problem
from gemmgen.targets.chip import Chip, CpuChip
from gemmgen.targets.cpu import choose as cpu
from gemmgen.targets.cuda import choose as cuda


class Machine(NamedTuple):
    """A chip, and how many threads or multiprocessors of it a call may use."""

    chip: Chip
    workers: int


def candidates(problem: Problem, machine: Machine, max_workspace: int | None) -> list[Config]:
    """Every configuration that can run the problem, the likely fastest first."""
    chip = machine.chip
    if isinstance(chip, CpuChip):
        return list(cpu.candidates(problem, chip, machine.workers, max_workspace))
    return list(cuda.candidates(problem, machine.workers, max_workspace))


def workers_for(problem: Problem, machine: Machine) -> int:
    """How many of the machine's workers are worth starting."""
    if isinstance(machine.chip, CpuChip):
        return cpu.useful_threads(problem, machine.chip, machine.workers)
    return machine.workers
