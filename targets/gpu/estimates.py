"""What the GPU families' estimates share. All count one multiprocessor's cycles."""

from collections.abc import Mapping

from gemmgen.model.dtypes import DType
from gemmgen.model.facts import PROCESSORS
from gemmgen.model.problem import Problem
from gemmgen.model.spec import Spec
from gemmgen.model.terms import known
from gemmgen.targets.chip import GpuChip
from gemmgen.targets.gpu.repack_sizes import copied_bytes

# Fitted to timings on an H200.
_CYCLES_TO_START_REPACKING = 880
_CYCLES_TO_START_FINISHING = 4600
_LATENCY_OF_A_SLICE = 35
_SUMS_FINISHED = 0.283
_REPACKING_SPEED = 0.936


def slowest(*cycles: float, norm: float) -> float:
    """Of things that overlap. Those that nearly match the slowest still get in its way."""
    most = max(*cycles, 1)
    return float(most * sum([(x / most) ** norm for x in cycles]) ** (1 / norm))


def multiply_adds(spec: Spec, chip: GpuChip) -> int:
    """The peak rate of the atom that the staged family would use."""
    dtype = spec["a"].dtype
    if dtype.size > 2:
        rounds = spec.compute == "tf32" and "tf32" in chip.multiply_adds
        return chip.multiply_adds["tf32" if rounds else dtype.real]
    kind = "half" if dtype.size == 2 else "int8" if dtype == DType.INT8 else "fp8"
    return chip.multiply_adds.get(kind, chip.multiply_adds["half"])


def memory_cycles(problem: Problem, chip: GpuChip, multiprocessors: int) -> float:
    spec = problem.spec
    factors = (problem.m + problem.n * spec.width("n")) * problem.k * spec["a"].dtype.size
    moved = problem.count * (factors + problem.m * problem.n * bytes_for_a_result(spec))
    return moved / chip.memory_bytes / multiprocessors


def bytes_for_a_result(spec: Spec) -> int:
    """What the epilogue reads and writes for each element."""
    matrices = [x for x in spec.inputs if x.axes.endswith("mn")]
    return sum(x.dtype.size * (2 if x.gate else 1) for x in (*matrices, *spec.outputs))


def repacking_cycles(call: Mapping[str, int], spec: Spec, names: str, chip: GpuChip) -> float:
    moved = 2 * known(copied_bytes(call, spec, names)) / _REPACKING_SPEED
    return _CYCLES_TO_START_REPACKING + moved / chip.memory_bytes / call[PROCESSORS] if names else 0


def finishing_cycles(problem: Problem, call: Mapping[str, int], slices: int) -> float:
    sums = problem.count * problem.m * problem.n / call[PROCESSORS]
    return _CYCLES_TO_START_FINISHING + slices * _LATENCY_OF_A_SLICE + sums / _SUMS_FINISHED
