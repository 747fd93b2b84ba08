"""Lowers `gemm.fill_tail`: the output that lies past a ragged batch's last offset."""

from collections.abc import Iterable
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from gemmgen.dialects import gemm, types, vectors
from gemmgen.dialects.control import loop, when
from gemmgen.dialects.numbers import Number
from gemmgen.dialects.values import Int
from gemmgen.targets.parts.arguments import View
from gemmgen.targets.parts.scope import Scope


class Share(NamedTuple):
    """One thread's part of some work: every `step`th item from `first`."""

    first: Int
    step: Int | int


def fill_tails(scope: Scope, covered: Int, rows: Share, runs: Share, run_bytes: int) -> None:
    """Write each output past what is `covered`. Rows are written in runs of `run_bytes`, which must
    divide them, or else by elements."""
    program, arguments = scope.program, scope.arguments
    down, across = program.down, program.across
    for tail in program.tails:
        operand, output = gemm.operand_of(tail.output), _whole(scope, tail.output)
        run = 1 if operand.block else max(1, run_bytes // operand.dtype.size)
        pitch = run * operand.block_along(across)
        source = None if tail.source is None else _whole(scope, tail.source)
        origin = {"m": Int.of(0), "n": Int.of(0), program.split: covered.to(64)}
        sizes = {axis: arguments.size(operand, axis) for axis in "mn"}
        is_needed = covered < sizes[program.split]
        if source and not (tail.conjugate or source.picks or output.picks):
            is_needed &= ~source.start.address().equals(output.start.address())
        with (
            when(is_needed),
            loop(origin[down] + rows.first, sizes[down], rows.step) as row,
            loop(origin[across] + runs.first * pitch, sizes[across], runs.step * pitch) as column,
        ):
            if source:
                places = ({down: row, across: column + i} for i in range(run))
                values = _copied(source, places, tail.conjugate)
            else:
                value = Number.constant(tail.value, types.held(operand.dtype)).value
                values = vectors.splat(value, run * operand.dtype.parts)
            position = {down: row, across: column}
            output.store(output.at(position), values, output.holds(position))


def _whole(scope: Scope, view: ir.Value) -> View:
    return scope.arguments.array(gemm.operand_of(view), gemm.Pick.giving(view))


def _copied(source: View, places: Iterable[dict[str, Int]], conjugate: bool) -> ir.Value:
    elements = [source.masked(x, source.load(source.at(x), 1)) for x in places]
    real, *imaginary = (
        vectors.from_lanes([vectors.lane(x, part) for x in elements])
        for part in range(source.dtype.parts)
    )
    return vectors.interleave([real, *(arith.negf(x) if conjugate else x for x in imaginary)])
