"""What the families' heuristics share. Estimates count one core's or multiprocessor's cycles."""

from collections.abc import Mapping
from math import ceil, prod
from typing import Generic, NamedTuple, TypeVar

from gemmgen.model import facts, fields
from gemmgen.model.problem import WIDEST_ACCESS, Problem
from gemmgen.model.quantization import WHOLE
from gemmgen.model.roles import index_of
from gemmgen.model.spec import Operand, Spec
from gemmgen.model.terms import known
from gemmgen.targets.chip import CpuChip, GpuChip
from gemmgen.targets.costs import CpuCosts, GpuCosts
from gemmgen.targets.gpu.geometry import (
    CHUNK,
    LINE,
    REPACKED_ROWS,
    SECTOR,
    copied_bytes,
    copies,
    copy_of,
    needs_rows_along_k,
)
from gemmgen.targets.parts.wide_sums import LONGEST_NARROW_SUM

_MOST_BYTES_REPACKED_UNASKED = 2**31
_BYTES_THAT_STAY_IN_L1, _BYTES_THAT_STAY_IN_L2 = 2**12, 2**24
# An exact shape is a compile for each shape, so only batches this large get one unasked.
_LEAST_PROBLEMS, _LEAST_VECTORS = 1024, 2**16

SomeChip = TypeVar("SomeChip")
SomeCosts = TypeVar("SomeCosts")


class Case(NamedTuple, Generic[SomeChip, SomeCosts]):
    """A problem on a machine, with the facts of that `call`. Only estimates may read the `costs`:
    a pinned or tuned configuration must stay a candidate after a new fit."""

    problem: Problem
    call: Mapping[str, int]
    chip: SomeChip
    costs: SomeCosts


CpuCase = Case[CpuChip, CpuCosts]
GpuCase = Case[GpuChip, GpuCosts]


def needs_wide_sums(problem: Problem) -> bool:
    return problem.spec.has_exact_sums and problem.largest_k > LONGEST_NARROW_SUM


def has_whole_matrices(spec: Spec) -> bool:
    """Whether all products have one shape, and a stride steps through each one's rows."""
    return spec.mode in ("strided", "array") and not (spec.split or spec.has_picked_rows)


def repaying_axes(problem: Problem, long: str) -> str:
    """The axes on which a kernel for one size repays its compile: all but any that is `long`."""
    spec = problem.spec
    if not has_whole_matrices(spec) or long not in ("", "m", "n"):
        return ""
    # With a long axis the batch is one of vectors, which are much less work.
    if long:
        is_many = problem.products * problem.size(long) >= _LEAST_VECTORS
        return "mnk".replace(long, "") if is_many else ""
    return "mnk" if problem.products >= _LEAST_PROBLEMS else ""


def average_tiles(problem: Problem, axis: str, tile: int) -> float:
    """How many tiles of this size an average problem has along an axis."""
    count = problem.size(axis) / tile
    if axis == "k" and problem.spec.is_joined:
        # Each member starts a step of its own.
        each = max(problem.member_k, 1)
        return max(1, problem.k / each * ceil(each / tile))
    if problem.spec.split == axis:
        return max(1, count + 0.5)
    if problem.spec.mode != "grouped":
        return max(1, ceil(count))
    most = ceil(problem.largest["mn".index(axis)] / tile) if axis != "k" else count + 1
    return max(1, min(count + 0.5, most))


def slowest(*cycles: float, norm: float) -> float:
    """The time of things that overlap. Those that nearly match the slowest still get in its way."""
    most = max(*cycles, 1)
    return float(most * sum([(x / most) ** norm for x in cycles]) ** (1 / norm))


def bytes_for_a_result(spec: Spec) -> int:
    """What the epilogue reads and writes for each element."""
    matrices = [x for x in spec.inputs if x.axes.endswith("mn")]
    return sum(x.dtype.size * (2 if x.gate else 1) for x in (*matrices, *spec.whole_outputs))


def moving_cycles(case: GpuCase, size: float) -> float:
    """The time in which the whole GPU moves so many bytes to or from memory."""
    return size / (case.chip.memory_bytes * case.costs.memory_speed) / case.call[facts.PROCESSORS]


def memory_cycles(case: GpuCase) -> float:
    """The time to move each operand once."""
    problem, spec = case.problem, case.problem.spec
    rows = {"a": problem.m, "b": problem.n * spec.width("n")}
    factors = sum(
        x * matrices(problem, name) * element_bytes(spec, name) for name, x in rows.items()
    )
    results = problem.count * problem.m * problem.n * bytes_for_a_result(spec)
    return moving_cycles(case, factors * problem.k + results)


def element_bytes(spec: Spec, name: str) -> float:
    """Of a factor, with its share of any scales and zero points."""
    parts = (x for x in spec.parts_of(name) if x.block and WHOLE not in x.block)
    return spec[name].dtype.bits / 8 + sum(x.dtype.size / prod(x.block) for x in parts)


def matrices(problem: Problem, name: str) -> int:
    """How many of a factor there are: one, if the whole batch shares it."""
    strides = [problem.strides(name)[axis] for axis in problem.spec[name].batch_axes]
    return 1 if set(strides) == {0} and not problem.spec[name].taken.strip("mnk") else problem.count


def repackable(call: Mapping[str, int], spec: Spec, picks: bool = False) -> str:
    """The factors that a kernel may load faster from a copy. One whose loader `picks` rows at full
    speed needs no copy of those."""
    names = "".join(x for x in "ab" if _may_repay_a_copy(call, spec, spec[x], picks))
    limit = call[facts.LIMIT]
    # Under batch_invariant, no other kernel may stand in for one that needs a copy.
    is_unasked = limit == facts.NO_LIMIT and not spec.is_batch_invariant
    limit = _MOST_BYTES_REPACKED_UNASKED if is_unasked else limit
    return names if known(copied_bytes(call, spec, names)) <= limit else ""


def _may_repay_a_copy(call: Mapping[str, int], spec: Spec, factor: Operand, picks: bool) -> bool:
    """Wide types are slow enough to multiply that unaligned rows cost them little."""
    if factor.name in spec.quantized and spec.dtype.size > 1:
        return False  # It is widened as it is loaded.
    if factor.storage == "table" and spec.is_joined:
        return False
    is_tf32 = spec.compute == "tf32"
    axis = copy_of(factor, spec.split, is_tf32).unit_axis
    # A copy's wide loads pass L1 by, and all blocks would then wait for the same few lines of L2.
    is_wide = factor.dtype.size >= 4 and not is_tf32 and factor.storage == "array"
    if axis and is_wide and known(copied_bytes(call, spec, factor.name)) <= _BYTES_THAT_STAY_IN_L1:
        return False
    if not axis or (factor.storage == "table" and not call[facts.KNOWS_SIZES]):
        return False
    # A copy holds a matrix once where its stride is 0, so all must have the same rows.
    if factor.taken and spec[index_of(factor.name)].batch_axes:
        return False
    needs_k = needs_rows_along_k(factor, is_tf32)
    if not factor.unit_axis or (needs_k and axis == "k" != factor.unit_axis):
        return True
    is_slow = factor.picked == "k" or bool(factor.picked and not picks)
    is_irregular = is_slow or call[facts.start(factor.name)] < WIDEST_ACCESS
    return is_irregular and (needs_k or factor.dtype.size == 2)


def repacking_cycles(case: GpuCase, names: str) -> float:
    """A factor with no unit stride is read with its gaps. A tile takes its time even if thin.

    Without a copy, each member of a contraction would fetch two sectors for each such element.
    """
    problem, call, _, costs = case
    if names and problem.spec["a"].storage == "table":
        return _table_repacking_cycles(case, names)
    total = costs.repacking_start * bool(names)
    for name in (x for x in "ab" if x not in names and problem.spec.summed_axes):
        factor = problem.spec[name]
        size = 0 if factor.unit_axis else known(copied_bytes(call, problem.spec, name))
        if size > _BYTES_THAT_STAY_IN_L2:
            total += moving_cycles(case, size * (2 * SECTOR // factor.dtype.size - 1))
    for name in names:
        sizes = copies(call, problem.spec, name)
        whole = known(sizes[fields.REPACKED_BYTES]) * (2 if problem.spec[name].unit_axis else 3)
        tiles = known(sizes.get(fields.tiles(fields.repacked(name)), 0))
        elements = tiles * REPACKED_ROWS * LINE / problem.spec[name].dtype.size
        singly = elements * costs.repacked_element / call[facts.PROCESSORS]
        total += max(moving_cycles(case, whole) / costs.repacking_speed, singly)
    return total


def _table_repacking_cycles(case: GpuCase, names: str) -> float:
    """No launch starts beside this one. A warp takes the time of a whole chunk for the least."""
    problem, _, chip, costs = case
    spec, moved = problem.spec, 0.0
    for factor in (spec[x] for x in names):
        size = factor.dtype.size * prod(problem.size(x) * spec.width(x) for x in factor.axes)
        moved += 2 * problem.count * (size + CHUNK / 2) / costs.repacking_speed
    looks = ceil(problem.count / chip.warp_size) * len(names) * (spec.mode == "grouped")
    return costs.table_repacking_start + looks * costs.scan_latency + moving_cycles(case, moved)


def finishing_cycles(case: GpuCase, slices: int) -> float:
    problem, call, _, costs = case
    sums = problem.count * problem.m * problem.n / call[facts.PROCESSORS]
    return costs.finishing_start + slices * costs.slice_latency + sums / costs.finished_sums
