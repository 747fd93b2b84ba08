"""A cell is a band of sizes whose problems all follow one route. One Problem stands for it.

That problem is made from the band alone, so a choice never depends on which size came first.
"""

from math import gcd, prod

from gemmgen.model import fields
from gemmgen.model.problem import WIDEST_ACCESS, Kind, Placement, Problem
from gemmgen.model.recorded import in_one_step
from gemmgen.model.spec import Operand
from gemmgen.targets.gpu.geometry import LINE
from gemmgen.targets.parts.wide_sums import LONGEST_NARROW_SUM

# Eight bands between powers of two. Up to 2048, no band then crosses a multiple of 128.
BAND_BITS = 4
_KIND_COUNT_BITS, _LIGHT_BITS = 3, 2
# Multiplications that a GPU ends within about the latency of a launch.
_SLIGHT = 2**24
# Added to the alignment of a stride, which then equals no run of small sizes.
_FAR = 2**24


@in_one_step
def rounded(size: int, bits: int = BAND_BITS) -> int:
    """The size, rounded up to so many significant bits."""
    dropped = size.bit_length() - bits
    return -(-size >> dropped) << dropped if dropped > 0 else size


def cell_of(problem: Problem, exact: str) -> Problem:
    """The largest problem of the cell. Along the `exact` axes, a cell has only one size."""
    spec, output = problem.spec, problem.spec["d"]
    own = {axis: problem.product_size(axis) for axis in "mnk"} | {"p": problem.count}
    if len(output.batch_axes) > 1:
        own |= {axis: problem.shape("d")[axis] for axis in output.batch_axes}
    sizes = {axis: x if axis in exact else rounded(x) for axis, x in own.items()}
    longest = dict(zip("mnk", (*problem.largest, problem.largest_k), strict=True))
    varying = [x for x in "mnk" if spec.mode == "grouped" and own[x] != longest[x]]
    # No problem need have a table's average, and few calls would share a narrow band of each size.
    fewer = BAND_BITS - min(len(varying), 2)
    bits = {x: fewer for x in varying if x not in problem.guessed + exact}
    sizes |= {axis: _middle(own[axis], x) for axis, x in bits.items()}
    if len(bits) > 1 and sizes["p"] * prod(rounded(x, 1) for x in longest.values()) <= _SLIGHT:
        # Ranking a cell takes as long as a thousand such launches, so they share few.
        bits = dict.fromkeys(bits, 1)
        sizes |= {axis: _middle(longest[axis], 1) for axis in bits}
    count = prod(size for axis, size in sizes.items() if axis not in "mnk")
    sizes |= {axis: rounded(problem.shape("a")[axis]) for axis in spec.summed_axes}
    members = rounded(problem.members)
    placements = tuple(
        _placement(operand, x, sizes, exact)
        for operand, x in zip(spec.operands, problem.placements, strict=True)
    )
    bounds = [_bound(axis, x, bits.get(axis, BAND_BITS)) for axis, x in longest.items()]

    def size_of(operand: Operand, axis: str) -> int:
        if spec.has_segments and operand.is_of_a_factor and axis == "p":
            return members
        return sizes[axis] * (count if axis == spec.packed_axis else 1) * _width(operand, axis)

    values = [(fields.COUNT, count)] + [
        (fields.size(operand.name, dimension), size_of(operand, axis))
        for operand in (spec[name] for name in "abd" if spec[name].storage == "array")
        for dimension, axis in enumerate(operand.axes)
    ]
    m, n, k = (sizes[x] for x in "mnk")
    if spec.is_joined:
        values += [(fields.MEMBERS, members), (fields.MEMBER_K, k)]
        k = -(-members * k // (max(count, 1) if spec.has_segments else 1))
    layout = (bounds[0], bounds[1]), problem.alignments, placements, tuple(values)
    kinds = _banded(*problem.kinds) if problem.kinds else ()
    rest = problem.is_empty, problem.guessed, bounds[2], kinds
    return Problem(spec, count, m, n, k, *layout, *rest, max_sms=problem.max_sms)


def _banded(heavy: Kind, light: Kind) -> tuple[Kind, Kind]:
    """The heavy kind is a real problem, whose waves of tiles a wide band would miscount. The light
    one is an average."""
    counts = [rounded(x.problems, _KIND_COUNT_BITS) for x in (heavy, light)]
    return (
        Kind(counts[0], *(rounded(x) for x in heavy[1:])),
        Kind(counts[1], *(_middle(x, _LIGHT_BITS) for x in light[1:])),
    )


@in_one_step
def _middle(size: int, bits: int) -> int:
    """Of the size's band."""
    return rounded(size, bits) - (1 << max((size - 1).bit_length() - bits, 0)) // 2


def _bound(axis: str, size: int, bits: int) -> int:
    return _longest_sum(size, bits) if axis == "k" else rounded(size, bits)


@in_one_step
def _longest_sum(k: int, bits: int) -> int:
    """No band crosses the length at which int8's sums need 64 bits."""
    bound = rounded(k, bits)
    return min(bound, LONGEST_NARROW_SUM) if k <= LONGEST_NARROW_SUM else bound


def _placement(operand: Operand, given: Placement, sizes: dict[str, int], exact: str) -> Placement:
    """Strides stay as they are while they leave no gap between exact sizes. Of the others, all that
    matters is whether they are 0, and how they align rows."""
    strides = dict(zip(operand.axes, given.strides, strict=True))
    left = {axis: x for axis, x in strides.items() if x is not None}
    length = operand.dtype.size
    while axis := next((x for x in reversed(left) if left[x] == length), ""):
        del left[axis]
        strides[axis] = length
        if axis not in exact:
            break
        length *= sizes[axis] * _width(operand, axis)
    for axis, stride in left.items():
        # A whole problem apart, no more than a load's alignment counts.
        strides[axis] = _aligned_alike(
            stride, WIDEST_ACCESS if axis in operand.batch_axes else LINE
        )
    return Placement(given.base, tuple(strides.values()))


@in_one_step
def _aligned_alike(stride: int, most: int) -> int:
    return stride and _FAR + gcd(stride, most)


def _width(operand: Operand, axis: str) -> int:
    return 2 if operand.gate and axis == "n" else 1
