"""Prefetches a table's rows: the first block to read one waits for memory at each lookup."""

from gemmgen.dialects import gemm
from gemmgen.dialects.control import when
from gemmgen.dialects.values import Int
from gemmgen.targets.gpu.hardware import Hardware
from gemmgen.targets.parts.scope import Scope

# Beyond the problems of the blocks now running, and near enough to stay in L2.
_PROBLEMS_AHEAD = 4096


def prefetch_later_rows(hardware: Hardware, scope: Scope, problem: Int, is_wanted: Int) -> None:
    """Bring into L2 what a later block will look up."""
    gather = scope.program.gather
    tables = [
        x
        for x in map(gemm.operand_of, gather.sources if gather else ())
        if x.storage == "table" and not (scope.program.is_joined and x.is_of_a_factor)
    ]
    if not tables:
        return
    later = problem.to(64) + _PROBLEMS_AHEAD
    with when(is_wanted & (later < scope.stop("p"))):
        for table in tables:
            for varies, entry in scope.arguments.table_row(table, later):
                # Constant columns share one address, whose slice of L2 would become the limit.
                with when(varies):
                    hardware.prefetch(entry)
