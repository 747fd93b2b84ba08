"""The shape rules of calls whose operands are tables."""

from collections.abc import Mapping

import numpy as np

from gemmgen.arrays.table_layout import TableLayout
from gemmgen.calls.shapes import LARGEST_SIZE, check_size
from gemmgen.model.errors import ArgumentError

TABLE_AXES = {"a": "mk", "b": "kn", "c": "mn", "d": "mn", "bias": "n"}
_TYPICAL_UNKNOWN_SIZE = 512


def argument_name(operand: str) -> str:
    return "out" if operand == "d" else operand


def known_sizes(
    tables: Mapping[str, TableLayout], problems: int, is_uniform: bool
) -> dict[str, np.ndarray]:
    """Each problem's m, n and k, where the host knows them, once they are seen to agree."""
    known: dict[str, tuple[str, np.ndarray]] = {}
    for operand, table in tables.items():
        name = argument_name(operand)
        check_count(name, table, problems)
        for dimension, axis in enumerate(TABLE_AXES[operand]):
            sizes = table.sizes(dimension)
            if is_uniform and problems and not isinstance(table.shape[dimension], int):
                raise _varying(name, table, sizes)
            if sizes is None:
                continue
            check_size(f"a dimension in {name}", int(sizes.max(initial=0)))
            other, expected = known.setdefault(axis, (operand, sizes))
            for i in np.flatnonzero(sizes != expected)[:1]:
                raise ArgumentError(
                    f"{argument_name(other)}[{i}] has shape {_entry(tables[other], i)} and"
                    f" {name}[{i}] has shape {_entry(table, i)}:"
                    f" {axis} is {expected[i]} in one and {sizes[i]} in the other"
                )
    return {axis: sizes for axis, (_, sizes) in known.items()}


def check_count(name: str, table: TableLayout, problems: int) -> None:
    check_size(f"the length of {name}", table.problems)
    if table.problems != problems:
        raise ArgumentError(
            f"{name} has {table.problems} entries, but there are {problems} problems"
        )


def check_widths(widths: np.ndarray, n: np.ndarray | int) -> None:
    """A bias is as wide as each problem's result."""
    widths, expected = np.broadcast_arrays(widths, n)
    for i in np.flatnonzero(widths != expected)[:1]:
        raise ArgumentError(
            f"bias has {widths[i]} columns for problem {i}, whose n is {expected[i]}"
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
        table.max_shape[TABLE_AXES[name].index(axis)]
        for name, table in tables.items()
        if table.max_shape and axis in TABLE_AXES[name]
    ]
    return min([*promised, LARGEST_SIZE])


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
    columns = (table.sizes(dimension) for dimension in range(len(table.shape)))
    return tuple(None if sizes is None else int(sizes[problem]) for sizes in columns)
