"""The shape rules of calls whose operands are tables."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from gemmgen.arrays.array import blocks_in
from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.shapes import check_size
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import LARGEST_SIZE
from gemmgen.model.quantization import WHOLE
from gemmgen.model.roles import Broadcasting, argument_name, role_of, whole_of

_TYPICAL_UNKNOWN_SIZE = 512

Known = dict[str, np.ndarray]


def table_axes(operand: str, table: TableLayout) -> str:
    return role_of(operand).axes if table.axes is None else table.axes


def known_sizes(
    tables: Mapping[str, TableLayout], problems: int, is_uniform: bool, is_gated: bool
) -> Known:
    """Each problem's m, n and k, where the host knows them, once they are seen to agree.

    n counts the output's columns.
    """
    known: dict[str, tuple[str, np.ndarray]] = {}
    for operand, table in tables.items():
        name, role = argument_name(operand), role_of(operand)
        check_count(name, table, problems)
        if (
            role.broadcasting == Broadcasting.LINES
            and problems
            and table.axes not in ("", *role.axes)
        ):
            raise ArgumentError(
                f"{name} has entries of shape {_entry(table, 0)}; each must have one value, one a"
                " row (m, 1) or one a column (1, n)"
            )
        for dimension, axis in enumerate(table_axes(operand, table)):
            sizes = table.elements(dimension)
            if is_uniform and problems and not isinstance(table.shape[dimension], int):
                raise _varying(name, table, sizes)
            if axis == "_" and problems and table.shape[dimension] != 1:
                raise ArgumentError(
                    f"{name} has entries of shape {_entry(table, 0)}, but is a reduction, whose"
                    f" entries have one {('row', 'column')[dimension]}"
                )
            if sizes is None or axis == "_" or role.part_of:
                continue
            check_size(f"a dimension in {name}", int(sizes.max(initial=0)))
            is_halved = is_gated and axis == "n"
            if is_halved and role.is_before_the_gate:
                sizes = _after_gate(name, table, sizes)
            other, expected = known.setdefault(axis, (operand, sizes))
            for i in np.flatnonzero(sizes != expected)[:1]:
                raise ArgumentError(
                    f"{argument_name(other)}[{i}] has shape {_entry(tables[other], i)} and"
                    f" {name}[{i}] has shape {_entry(table, i)}: {'after the gate ' * is_halved}"
                    f"{axis} is {expected[i]} in one and {sizes[i]} in the other"
                )
    for operand in (x for x in tables if role_of(x).part_of):
        _check_blocks(operand, tables[operand], tables[whole_of(operand)])
    return {axis: sizes for axis, (_, sizes) in known.items()}


def _check_blocks(operand: str, part: TableLayout, whole: TableLayout) -> None:
    """Refuses scales or zero points that are not one for each block."""
    for dimension, side in enumerate(part.block):
        given, sizes = part.sizes(dimension), whole.elements(dimension)
        if given is None or (sizes is None and side != WHOLE):
            continue
        for i in np.flatnonzero(given != blocks_in(cast(int, sizes), side))[:1]:
            shape, block = _entry(whole, i), tuple(x or None for x in part.block)
            needed = tuple(
                None if x is None and y else blocks_in(x or 0, y)
                for x, y in zip(shape, part.block, strict=True)
            )
            raise ArgumentError(
                f"{argument_name(operand)}[{i}] has shape {_entry(part, i)}; for {shape} elements"
                f" in blocks of {block}, it must have shape {needed}"
            )


def check_count(name: str, table: TableLayout, problems: int) -> None:
    check_size(f"the length of {name}", table.problems)
    if table.problems != problems:
        raise ArgumentError(
            f"{name} has {table.problems} entries, but there are {problems} problems"
        )


def check_covers(
    operand: str,
    given: Mapping[str, np.ndarray | int],
    known: Mapping[str, np.ndarray | int],
    is_gated: bool,
) -> None:
    """Refuses an input of the epilogue whose rows or columns are not each problem's."""
    for axis in (x for x in "mn" if x in given and x in known):
        width = 2 if is_gated and axis == "n" and role_of(operand).is_before_the_gate else 1
        sizes, expected = np.broadcast_arrays(np.atleast_1d(given[axis]), known[axis] * width)
        for i in np.flatnonzero(sizes != expected)[:1]:
            raise ArgumentError(
                f"{argument_name(operand)} has {sizes[i]} {'rows' if axis == 'm' else 'columns'}"
                f" for problem {i}, whose {axis} is {expected[i]}"
            )


def typical_size(
    tables: Mapping[str, TableLayout], known: Mapping[str, np.ndarray], axis: str
) -> int:
    if axis in known:
        return -(-int(known[axis].sum()) // max(len(known[axis]), 1))
    largest = largest_size(tables, known, axis)
    # Never 0, which would mean that the call has no output, on the strength of a promise.
    return _TYPICAL_UNKNOWN_SIZE if largest == LARGEST_SIZE else largest // 2 + 1


def largest_size(
    tables: Mapping[str, TableLayout], known: Mapping[str, np.ndarray], axis: str
) -> int:
    if axis in known:
        return int(known[axis].max(initial=0))
    promised = [
        most * side
        for name, table in tables.items()
        for own, most, side in zip(
            table_axes(name, table), table.max_shape or (), table.block or (1, 1), strict=False
        )
        if own == axis and side != WHOLE
    ]
    return min([*promised, LARGEST_SIZE])


def _after_gate(name: str, table: TableLayout, columns: np.ndarray) -> np.ndarray:
    for i in np.flatnonzero(columns % 2)[:1]:
        raise ArgumentError(
            f"{name}[{i}] has shape {_entry(table, i)};"
            " with a gate it needs an even number of columns"
        )
    return np.asarray(columns // 2)


def _varying(name: str, table: TableLayout, sizes: np.ndarray | None) -> ArgumentError:
    advice = "gemm_array takes one shape for all, and gemm_grouped one for each"
    if sizes is None:
        return ArgumentError(f"{name} has its sizes in an array; {advice}")
    i = int(np.argmax(sizes != sizes[0]))
    return ArgumentError(
        f"{name}[{i}] has shape {_entry(table, i)},"
        f" but {name}[0] has shape {_entry(table, 0)}; {advice}"
    )


def _entry(table: TableLayout, problem: int) -> tuple[int | None, ...]:
    columns = (table.elements(dimension) for dimension in range(len(table.shape)))
    return tuple(None if sizes is None else int(sizes[problem]) for sizes in columns)
