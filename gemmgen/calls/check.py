"""Says what is wrong in indices and tables: always where the host holds them, and with
`check=True` also where they must first be read back from a card."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from gemmgen.arrays.array import Array
from gemmgen.arrays.pointers import check_sizes
from gemmgen.arrays.table import Table
from gemmgen.calls import table_shapes
from gemmgen.calls.indices import check_index, limits_of
from gemmgen.calls.operands import Scalar, Value
from gemmgen.calls.overlap import check_outputs
from gemmgen.calls.segments import check_members, segment_sizes
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Problem
from gemmgen.model.roles import argument_name, multiplier_of, role_of
from gemmgen.runtime.cards import card

Operands = Mapping[str, Value]


def check_contents(problem: Problem, operands: Operands, stream: int, may_wait: bool) -> None:
    out = operands["d"]
    assert not isinstance(out, Scalar)
    if out.device.is_card:
        if not may_wait:
            return
        if card(out.device).is_capturing(stream):
            raise ArgumentError("check is True, but a graph being captured cannot be waited for")
        card(out.device).wait_for(stream)
    for name, limit in limits_of(problem).items():
        index = cast(Array, operands[name])
        check_index(name, index.library.download(index.owner), limit)
    if problem.count and isinstance(operands["a"], Table):
        if may_wait:
            operands = _checked_download(problem, operands)
        if problem.spec.has_segments and problem.spec.mode == "grouped":
            ends = cast(Array, operands["segments"])
            layouts = {name: x.layout for name, x in operands.items() if isinstance(x, Table)}
            check_members(layouts, ends.library.download(ends.owner), bool(problem.spec["b"].gate))
        _check_nulls(problem, operands)


def _checked_download(problem: Problem, operands: Operands) -> Operands:
    is_gated = bool(problem.spec["b"].gate)
    tables = {name: x.downloaded() for name, x in operands.items() if isinstance(x, Table)}
    for name, table in tables.items():
        check_sizes(table, f"{argument_name(name)}'s shape")
        _check_alignment(argument_name(name), table)
    layouts = {name: table.layout for name, table in tables.items()}
    sizes_of = segment_sizes if problem.spec.has_segments else table_shapes.known_sizes
    sizes = sizes_of(layouts, problem.count, False, is_gated)
    arrays = {name: x for name, x in operands.items() if isinstance(x, Array)}
    for name in (x for x in arrays if not problem.spec[x].reduced):
        table_shapes.check_covers(name, problem.shape(name), sizes, is_gated)
    inputs = {name: x for name, x in tables.items() if name not in problem.spec.written}
    check_outputs({x: y for x, y in tables.items() if x not in inputs}, {**inputs, **arrays})
    return {**operands, **tables}


def _check_nulls(problem: Problem, operands: Operands) -> None:
    """Refuses a null address, unless its matrix is never read, as BLAS allows."""
    tables = {name: x for name, x in operands.items() if isinstance(x, Table)}
    for name, table in ((x, y) for x, y in tables.items() if y.null_entries.size):
        if isinstance(x := operands.get(multiplier_of(name)), Scalar) and x.value == 0:
            continue
        is_a_member = problem.spec.has_segments and role_of(name).is_of_a_factor
        result = table if is_a_member else tables.get("d", table)
        is_read = table.has_elements() & result.has_elements()
        for i in table.null_entries[is_read[table.null_entries]][:1]:
            raise ArgumentError(
                f"{argument_name(name)}[{i}] has a null address, but its problem is not empty"
            )


def _check_alignment(name: str, table: Table) -> None:
    assert table.host_rows is not None
    starts, _, strides = np.split(
        table.host_rows.values.reshape(table.problems, -1), [1, 1 + len(table.shape)], axis=1
    )
    needed = max(table.promised_alignment or 1, table.dtype.size * (table.device.kind != "cpu"))
    pitches = np.where(strides == table.dtype.size, 0, strides)
    is_misaligned = (np.hstack([starts, pitches]) % needed).any(axis=1)
    for i in np.flatnonzero(table.has_elements() & is_misaligned)[:1]:
        raise ArgumentError(
            f"{name}[{i}] starts at {starts[i, 0]:#x} with strides of {strides[i].tolist()} bytes;"
            f" its start and pitch must be multiples of {needed}"
        )
