"""Lowers `gemm.fill_tail`: the output that lies past a ragged batch's last offset."""

from collections.abc import Iterable
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import gemm, types, vectors
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int, Pointer
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope


class Share(NamedTuple):
    """One thread's part of some work: every `step`th item from `first`."""

    first: Int
    step: Int | int


def fill_tails(scope: Scope, covered: Int, rows: Share, runs: Share, run_bytes: int) -> None:
    """Rows are written in runs of `run_bytes`, which must divide them, or else by elements."""
    program, arguments = scope.program, scope.arguments
    down, across = program.down, program.across
    for tail in program.tails:
        operand = gemm.operand_of(tail.output)
        output, run = arguments.array(operand), max(1, run_bytes // operand.dtype.size)
        source = None if tail.source is None else arguments.array(gemm.operand_of(tail.source))
        origin = {"m": Int.of(0), "n": Int.of(0), program.split: covered.to(64)}
        sizes = {axis: arguments.size(operand, axis) for axis in "mn"}
        is_needed = covered < sizes[program.split]
        if source and not tail.conjugate:
            is_needed &= ~source.start.address().equals(output.start.address())
        with (
            when(is_needed),
            loop(origin[down] + rows.first, sizes[down], rows.step) as row,
            loop(origin[across] + runs.first * run, sizes[across], runs.step * run) as column,
        ):
            if source:
                places = (source.at({down: row, across: column + i}) for i in range(run))
                values = _copied(source, places, tail.conjugate)
            else:
                values = vectors.zeros(run * operand.dtype.parts, types.held(operand.dtype))
            output.store(output.at({down: row, across: column}), values)


def _copied(source: View, places: Iterable[Pointer], conjugate: bool) -> ir.Value:
    elements = [source.load(place, 1) for place in places]
    real, *imaginary = (
        vectors.from_lanes([vectors.lane(x, part) for x in elements])
        for part in range(source.dtype.parts)
    )
    return vectors.interleave([real, *(arith.negf(x) if conjugate else x for x in imaginary)])
