"""Finds the kernel for a checked call, and launches it."""

from functools import lru_cache
from typing import NamedTuple

from gemmgen import cache
from gemmgen.arrays.array import Array, Device
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.calls.names import argument_name
from gemmgen.compiler.messages import Recipe
from gemmgen.model import fields
from gemmgen.model.config import Config
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, UnsupportedError
from gemmgen.model.kernel import Kernel
from gemmgen.model.problem import Problem
from gemmgen.runtime import cpu
from gemmgen.runtime.cards import card
from gemmgen.targets.chip import card_chip, host_chip
from gemmgen.targets.choose import Machine, candidates, sizing


class Prepared(NamedTuple):
    """A kernel, and the arguments that it gets from a Problem on a machine."""

    kernel: Kernel
    fields: dict[str, float]
    workspace_bytes: int
    repacked_bytes: int


def machine_of(device: Device) -> Machine:
    if device.kind == "cpu":
        return Machine(host_chip(), cpu.thread_count())
    found = card(device)
    return Machine(card_chip(found.architecture), found.multiprocessors)


def run(call: Call) -> None:
    if not call.problem.is_empty:
        settings, machine = call.settings, machine_of(call.device)
        launch(call, _default(call.problem, machine, settings.config, settings.max_workspace))


@lru_cache(maxsize=1024)
def _default(problem: Problem, machine: Machine, pinned: str | None, limit: int | None) -> Prepared:
    recipe = Recipe(problem.spec, choose(problem, machine, pinned, limit), machine.chip.name)
    return prepare(recipe, problem, machine, limit)


def choose(problem: Problem, machine: Machine, pinned: str | None, limit: int | None) -> Config:
    legal = {str(config): config for config in candidates(problem, machine, limit)}
    if pinned is not None and pinned not in legal:
        raise ArgumentError(
            f"config is {pinned!r}; this problem's candidates are {', '.join(legal)}"
        )
    return legal[pinned or next(iter(legal))]


def prepare(recipe: Recipe, problem: Problem, machine: Machine, limit: int | None) -> Prepared:
    kernel = cache.kernel_for(recipe)
    for needed in kernel.interface.preconditions:
        start, end = problem.alignment(needed.operand)
        if start % needed.start or end % needed.end:
            raise UnsupportedError(
                f"the rows of {argument_name(needed.operand)} start and end on multiples of"
                f" {start} and {end} bytes; this kernel needs {needed.start} and {needed.end}"
            )
    grid, repacked = sizing(problem, recipe.config, machine, limit)
    workspace = repacked + kernel.interface.workspace.size(problem.count, grid[fields.WORKERS])
    if limit is not None and workspace > limit:
        raise UnsupportedError(f"max_workspace is {limit}, but this kernel needs {workspace} bytes")
    return Prepared(kernel, {**dict(problem.fields), **grid}, workspace, repacked)


def launch(call: Call, prepared: Prepared) -> None:
    values = prepared.fields.copy()
    for name, operand in call.operands.items():
        if isinstance(operand, Array):
            values[fields.address(name)] = operand.address
        elif isinstance(operand, Table):
            operand.upload(call.stream)
            values.update(operand.fields(name))
        else:
            values[name], values[fields.imaginary(name)] = operand.value.real, operand.value.imag
    if call.device.kind == "cpu":
        cpu.launch(prepared.kernel, values, prepared.workspace_bytes)
        return
    if prepared.workspace_bytes or prepared.kernel.interface.repacked:
        # Freeing it on return is safe: the library reuses memory only in stream order.
        words = -(-prepared.workspace_bytes // DType.INT64.size)
        workspace = call.library.empty((words,), DType.INT64, call.device, call.stream)
        start = call.library.view("workspace", workspace).address
        values[fields.WORKSPACE] = start + prepared.repacked_bytes
        for copy in prepared.kernel.interface.repacked:
            values[fields.address(copy)] = start + values[fields.offset(copy)]
    card(call.device).launch(prepared.kernel, values, call.stream)
