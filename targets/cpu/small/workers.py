"""What each worker thread of the small cpu family does: it takes runs of whole problems."""

from dataclasses import replace

from gemmgen.dialects.control import IntVariable, loop, repeat_while
from gemmgen.dialects.values import Int
from gemmgen.model.config import SmallCpuConfig
from gemmgen.model.kernel import Field, Workspace
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.claims import Claims
from gemmgen.targets.cpu.finishing import is_short
from gemmgen.targets.cpu.small.columns import CopiedColumns
from gemmgen.targets.cpu.small.emitter import SmallTile
from gemmgen.targets.cpu.small.geometry import DEALT_RUNS, PROBLEMS_AT_ONCE, SHAPE
from gemmgen.targets.cpu.workers import claim_whole_tiles
from gemmgen.targets.parts.guards import holds
from gemmgen.targets.parts.scan import gathered_sizes
from gemmgen.targets.parts.scope import Group, Scope


def claim_problems(scope: Scope, chip: CpuChip, config: SmallCpuConfig, worker: Int) -> Workspace:
    program = scope.program
    factors = [x for axis in "mn" for x in program.factors(axis)]
    is_plain = all(x.is_plain and not x.widening for x in factors)
    if not (is_plain and is_short(program) and program.result.is_plain):
        return claim_whole_tiles(scope, chip, worker, None)  # The IR has been edited.
    for name in SHAPE if not program.gather or program.gather.uniform else ():
        scope.arguments.slot(Field(name))
    claims = Claims(scope, worker, scope.arguments.integer(DEALT_RUNS))
    with claims.runs_below(scope.stop("p")) as (start, end):
        _multiply_run(scope, chip, start, end)
    return Workspace()


def _multiply_run(scope: Scope, chip: CpuChip, start: Int, end: Int) -> None:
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
    """Compute a problem's tiles in one loop. Nearly every problem is one tile, and LLVM would
    prepare much for two loops over them."""
    m, n, (rows, columns) = IntVariable(0), IntVariable(0), map(problem.size, "mn")
    exists, tile = columns > 0, problem.program.tile
    for guard in problem.program.guards:
        exists &= holds(guard, problem)
    with repeat_while(lambda: exists & (m.get() * tile["m"] < rows)):
        SmallTile(problem.at({"m": m.get(), "n": n.get()}), chip).emit()
        is_last = (n.get() + 1) * tile["n"] >= columns
        m.set(m.get() + is_last.select(1, 0))
        n.set(is_last.select(0, n.get() + 1))
