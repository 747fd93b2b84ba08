"""A worker's way through a run of whole problems."""

from dataclasses import replace

from gemmgen.dialects.control import IntVariable, loop, repeat_while
from gemmgen.dialects.values import Int
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.small.columns import CopiedColumns
from gemmgen.targets.cpu.small.emitter import SmallTile
from gemmgen.targets.cpu.small.geometry import PROBLEMS_AT_ONCE
from gemmgen.targets.parts.guards import holds
from gemmgen.targets.parts.scan import gathered_sizes
from gemmgen.targets.parts.scope import Group, Scope


def multiply_problems(scope: Scope, chip: CpuChip, start: Int, end: Int) -> None:
    if all(x.operand.storage == "array" for x in scope.program.factors("m")):
        with loop(start, end) as number:
            _multiply(_problem(scope, number), chip)
        return
    with loop(start, end, PROBLEMS_AT_ONCE) as first:
        stop = end.at_most(first + PROBLEMS_AT_ONCE)
        scope = replace(scope, arguments=CopiedColumns(scope.arguments, first, stop))
        with loop(first, stop) as number:
            _multiply(_problem(scope, number), chip)


def _problem(scope: Scope, number: Int) -> Scope:
    if not (gather := scope.program.gather):
        return scope.at({"p": number})
    sizes = gathered_sizes(scope, gather, None if gather.uniform else number)
    return scope.at({"p": number}, Group(Int.of(0), sizes))


def _multiply(problem: Scope, chip: CpuChip) -> None:
    """Nearly every problem is one tile, and LLVM would prepare much for two loops over them."""
    m, n, (rows, columns) = IntVariable(0), IntVariable(0), map(problem.size, "mn")
    exists, tile = columns > 0, problem.program.tile
    for guard in problem.program.guards:
        exists &= holds(guard, problem)
    with repeat_while(lambda: exists & (m.get() * tile["m"] < rows)):
        SmallTile(problem.at({"m": m.get(), "n": n.get()}), chip).emit()
        is_last = (n.get() + 1) * tile["n"] >= columns
        m.set(m.get() + is_last.select(1, 0))
        n.set(is_last.select(0, n.get() + 1))
