"""Which factors are worth copying to aligned rows, and how large the copies are."""

from typing import NamedTuple

from gemmgen.model import fields
from gemmgen.model.problem import WIDEST_ACCESS, Problem

THREADS = 256
UNITS_IN_A_THREAD = 4
_MOST_BYTES_UNASKED = 2**31
_SECTOR, _LINE = 32, 128
_LINES_IN_A_LONG_ROW = 8


class Copies(NamedTuple):
    """The copies lie at the start of the workspace, and take `size` bytes."""

    fields: dict[str, int]
    size: int


def repackable(problem: Problem, max_workspace: int | None) -> str:
    """The factors that repacking aligns. Wider types lose little to narrow copies."""
    spec = problem.spec
    names = "".join(
        factor.name
        for factor in (spec["a"], spec["b"])
        if factor.dtype.size <= 2
        and not factor.has_halved_rows
        and factor.storage == "array"
        and factor.unit_axis not in ("", spec.split)
        and problem.alignment(factor.name).start < WIDEST_ACCESS
    )
    limit = _MOST_BYTES_UNASKED if max_workspace is None else max_workspace
    return names if copies(problem, names).size <= limit else ""


def copies(problem: Problem, names: str) -> Copies:
    values, total, most = {}, 0, 0
    for name in names:
        operand, copy = problem.spec[name], fields.repacked(name)
        shape, strides = problem.shape(name), problem.strides(name)
        row = shape[operand.unit_axis] * operand.dtype.size
        step = pitch = _rounded_up(row, _LINE if row >= _LINES_IN_A_LONG_ROW * _LINE else _SECTOR)
        for dimension, axis in reversed(list(enumerate(operand.axes))):
            moves = axis != operand.unit_axis and strides[axis] != 0
            values[fields.size(copy, dimension)] = shape[axis]
            values[fields.stride(copy, dimension)] = step * moves
            step *= shape[axis] if moves else 1
        values[fields.offset(copy)] = total
        values[fields.units(copy)] = step // WIDEST_ACCESS
        values[fields.row_units(copy)] = pitch // WIDEST_ACCESS
        total, most = total + _rounded_up(step, _LINE), max(most, step // WIDEST_ACCESS)
    if names:
        values[fields.SET_UP_BLOCKS] = most // (THREADS * UNITS_IN_A_THREAD) + 1
    return Copies(values, total)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
