"""Which factors are worth copying to aligned rows, and how large the copies are."""

from gemmgen.model import facts, fields
from gemmgen.model.facts import Facts
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.spec import Spec
from gemmgen.model.terms import Size, divided_up, equal, is_at_most, known, most, select

THREADS = 256
UNITS_IN_A_THREAD = 4
_MOST_BYTES_UNASKED = 2**31
_SECTOR, _LINE = 32, 128
_LINES_IN_A_LONG_ROW = 8


def repackable(call: Facts, spec: Spec) -> str:
    """The factors that repacking aligns. Wider types lose little to narrow copies."""
    names = "".join(
        factor.name
        for factor in (spec["a"], spec["b"])
        if factor.dtype.size <= 2
        and not factor.has_halved_rows
        and factor.storage == "array"
        and factor.unit_axis not in ("", spec.split)
        and known(call[facts.start(factor.name)]) < WIDEST_ACCESS
    )
    limit = known(call[facts.LIMIT])
    limit = _MOST_BYTES_UNASKED if limit == facts.NO_LIMIT else limit
    return names if known(copied_bytes(call, spec, names)) <= limit else ""


def copied_bytes(call: Facts, spec: Spec, names: str) -> Size:
    return copies(call, spec, names).get(fields.REPACKED_BYTES, 0)


def copies(call: Facts, spec: Spec, names: str) -> dict[str, Size]:
    """The fields of copies that lie at the start of the workspace."""
    values: dict[str, Size] = {}
    total: Size = 0
    for name in names:
        operand, copy = spec[name], fields.repacked(name)
        row = call[facts.size(operand, operand.unit_axis)] * operand.dtype.size
        is_long = is_at_most(_LINES_IN_A_LONG_ROW * _LINE, row)
        step = pitch = select(is_long, _rounded_up(row, _LINE), _rounded_up(row, _SECTOR))
        for dimension, axis in reversed(list(enumerate(operand.axes))):
            size = values[fields.size(copy, dimension)] = call[facts.size(operand, axis)]
            values[fields.stride(copy, dimension)] = 0
            if axis != operand.unit_axis:
                repeats = equal(call[facts.stride(operand, axis)], 0)
                values[fields.stride(copy, dimension)] = select(repeats, 0, step)
                step *= select(repeats, 1, size)
        values[fields.offset(copy)] = total
        values[fields.units(copy)] = step // WIDEST_ACCESS
        values[fields.row_units(copy)] = pitch // WIDEST_ACCESS
        total += _rounded_up(step, _LINE)
    if names:
        units = most(*(values[fields.units(fields.repacked(name))] for name in names))
        values[fields.SET_UP_BLOCKS] = units // (THREADS * UNITS_IN_A_THREAD) + 1
        values[fields.REPACKED_BYTES] = total
    return values


def _rounded_up(size: Size, unit: int) -> Size:
    return divided_up(size, unit) * unit
