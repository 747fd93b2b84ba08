"""What each worker thread of the tiny cpu family does."""

from gemmgen.dialects.control import loop, when
from gemmgen.dialects.values import Int
from gemmgen.model.config import TinyCpuConfig
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.kernel import Workspace
from gemmgen.targets.chip import CpuChip
from gemmgen.targets.cpu.claims import Claims, Solo
from gemmgen.targets.cpu.tiny.along_rows import AlongRows
from gemmgen.targets.cpu.tiny.along_the_batch import AlongTheBatch
from gemmgen.targets.parts.order import Order
from gemmgen.targets.parts.scope import Scope
from gemmgen.targets.parts.walkers import make_walker, with_uniform_sizes


def claim_problems(scope: Scope, chip: CpuChip, config: TinyCpuConfig, worker: Int) -> Workspace:
    program, lanes = scope.program, config.lanes
    if any("k" in access.trimmed for axis in "mn" for access in program.factors(axis)):
        raise UnsupportedError(f"{config} cannot slice along k; pin another family with config=")
    if config.in_strips:
        walker = make_walker(scope, Solo(), Order())
        with Claims(scope, worker).each(walker.seek) as number:
            AlongRows(walker.tile(number), chip).emit(is_strip=True)
        return Workspace()
    scope = with_uniform_sizes(scope).at(dict.fromkeys("mn", Int.of(0)))
    count = scope.stop("p")
    with Claims(scope, worker).each_below(count // lanes) as number:
        problems = [scope.at({"p": number * lanes + i}) for i in range(lanes)]
        if lanes > 1:
            AlongTheBatch(problems, chip, config).emit()
        else:
            emitter = AlongRows(problems[0], chip)
            emitter.look_ahead(scope.at({"p": (number + 1).at_most(count - 1)}))
            emitter.emit()
    if lanes > 1:
        with when(worker.equals(0)), loop(count & -lanes, count) as number:
            AlongTheBatch([scope.at({"p": number})], chip, config).emit()
    return Workspace()
