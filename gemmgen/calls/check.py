"""`check=True`: reads offsets and tables back from the device, and says what is wrong in them."""

from collections.abc import Mapping

import numpy as np

from gemmgen.arrays.array import Array
from gemmgen.arrays.pointers import check_sizes
from gemmgen.arrays.table import Table
from gemmgen.calls import table_shapes
from gemmgen.calls.names import argument_name
from gemmgen.calls.overlap import check_outputs
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Problem
from gemmgen.runtime.cards import card

Operands = Mapping[str, Array | Table]


def check_contents(problem: Problem, inputs: Operands, outputs: Operands, stream: int) -> None:
    device = outputs["d"].device
    if device.is_card:
        if card(device).is_capturing(stream):
            raise ArgumentError("check is True, but a graph being captured cannot be waited for")
        card(device).wait_for(stream)
    if isinstance(offsets := inputs.get("offsets"), Array):
        _check_offsets(problem, offsets)
    elif problem.count and isinstance(outputs["d"], Table):
        _check_tables(problem, inputs, outputs)


def _check_offsets(problem: Problem, offsets: Array) -> None:
    split = problem.spec.split
    cut = problem.shape("b" if split == "n" else "a")[split]
    ends = offsets.library.download(offsets.owner).astype(np.int64)
    starts = np.concatenate([[0], ends[:-1]])
    for i in np.flatnonzero(ends < starts)[:1]:
        raise ArgumentError(f"offsets[{i}] is {ends[i]}, but its group starts at {starts[i]}")
    for i in np.flatnonzero(ends > cut)[:1]:
        raise ArgumentError(f"offsets[{i}] is {ends[i]}, but {split} ends at {cut}")


def _check_tables(problem: Problem, inputs: Operands, outputs: Operands) -> None:
    operands, is_gated = {**inputs, **outputs}, bool(problem.spec["b"].gate)
    tables = {name: x.downloaded() for name, x in operands.items() if isinstance(x, Table)}
    for name, table in tables.items():
        check_sizes(table, f"{argument_name(name)}'s shape")
        _check_addresses(argument_name(name), table)
    layouts = {name: table.layout for name, table in tables.items()}
    sizes = table_shapes.known_sizes(layouts, problem.count, False, is_gated)
    for name in (x for x in inputs if x not in tables):
        table_shapes.check_covers(name, problem.shape(name), sizes, is_gated)
    check_outputs({x: tables[x] for x in outputs}, {x: tables.get(x, y) for x, y in inputs.items()})


def _check_addresses(name: str, table: Table) -> None:
    assert table.host_rows is not None
    starts, shapes, strides = np.split(
        table.host_rows.values.reshape(table.problems, -1),
        [1, 1 + len(table.shape)],
        axis=1,
    )
    is_used = (shapes > 0).all(axis=1)
    for i in np.flatnonzero(is_used & (np.asarray(table.addresses) == 0))[:1]:
        raise ArgumentError(f"{name}[{i}] has a null address")
    needed = max(table.promised_alignment or 1, table.dtype.size * (table.device.kind != "cpu"))
    pitches = np.where(strides == table.dtype.size, 0, strides)
    for i in np.flatnonzero(is_used & (np.hstack([starts, pitches]) % needed).any(axis=1))[:1]:
        raise ArgumentError(
            f"{name}[{i}] starts at {starts[i, 0]:#x} with strides of {strides[i].tolist()} bytes;"
            f" its start and pitch must be multiples of {needed}"
        )
