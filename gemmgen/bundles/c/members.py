"""The struct of a plan's arguments."""

from collections.abc import Iterator

from gemmgen.model.dtypes import INTEGERS, NIBBLES
from gemmgen.model.quantization import WHOLE
from gemmgen.model.roles import Place, argument_name, index_of
from gemmgen.model.spec import Operand, Spec

_SIZES = {"": "sizes", "offsets": "{} is that of all groups", "counts": "{} is the capacity"}
_CUTTERS = {
    "offsets": "each group's end",
    "counts": "how many rows each problem has",
    "segments": "where each problem's products end",
}


def batch_axes(spec: Spec) -> str:
    return spec["a"].batch_axes if spec.mode == "strided" else "p"


def batch_member(spec: Spec, name: str, axis: str) -> str:
    axes = batch_axes(spec)
    return f"{name}[{axes.index(axis)}]" if len(axes) > 1 else name


def needs_half_n(spec: Spec) -> bool:
    """Whether the struct has `half_n`.

    A kernel finds a gate's second half from b's own size, which for 4-bit elements counts bytes.
    """
    return spec.mode == "grouped" and spec["b"].gate == "halves" and spec["b"].block_along("n") > 1


def is_a_whole_zero_point(operand: Operand) -> bool:
    return bool(operand.role.part_of) and operand.storage == "number" and operand.dtype in INTEGERS


def stride_member(spec: Spec, operand: Operand, axis: str) -> str | None:
    """The member that holds a stride, or None where the stride is 1, or no step is taken."""
    if axis == operand.unit_axis or operand.name == spec.cutter or operand.repeats_along(axis):
        return None
    if operand.block_along(axis) == WHOLE:
        return None
    if axis in operand.batch_axes:
        return batch_member(spec, f"stride_{operand.name}", axis)
    return f"ld{operand.name}" if operand.unit_axis else f"stride_{operand.name}_{axis}"


def members(spec: Spec) -> Iterator[tuple[str, str]]:
    """Each member's declaration and comment."""
    rank = len(batch_axes(spec))
    dimension = f"[{rank}]" * (rank > 1)
    yield "size_t size", "sizeof this struct"
    summed = f", and then {len(spec.summed_axes)} to add up along" * bool(spec.summed_axes)
    yield f"int64_t batch_count{dimension}", "groups" if spec.packed_axis else "problems" + summed
    if spec.has_segments:
        yield "int64_t product_count", "the factors have a matrix for each, and k is one's"
    gated = "; n counts the columns of b, and the outputs have half as many" * bool(spec["b"].gate)
    if spec.mode == "grouped":
        yield "const int64_t *m, *n, *k", f"each problem's, on the device{gated}"
        if spec.has_segments:
            yield "const int64_t *product_m, *product_n", "each product's, as k then is"
        yield (
            "int64_t typical_m, typical_n, typical_k",
            "these guide only the speed; 0 for as planned",
        )
        if needs_half_n(spec):
            yield "const int64_t *half_n", "likewise, b's n / 2"
        if spec.has_exact_sums:
            yield "int64_t largest_k", "promised of every k, or 0; up to 131071 is faster"
        if spec.has_reductions:
            yield "int64_t largest_m, largest_n", "promised of every m and n, for the reductions"
    else:
        yield (
            "int64_t m, n, k",
            _SIZES[spec.cutter if spec.split else ""].format(spec.split) + gated,
        )
    for operand in spec.operands:
        yield from _of_operand(spec, operand, dimension)
    if any(x.storage == "table" for x in spec.operands):
        pitches = " and pitch" * (spec.mode == "grouped")
        yield "int64_t alignment", f"promised, in bytes, of every address{pitches} in a table; or 0"
    if spec.mode == "grouped":
        yield (
            "int64_t length_alignment",
            "promised likewise of each contiguous run's length" + ", or half's" * bool(gated),
        )
    yield "void *workspace", "on the device, or NULL"
    yield (
        "size_t workspace_bytes",
        "reductions need it" if spec.has_reductions else "with too little, a slower kernel runs",
    )
    yield "int threads", "on the CPU; 0 for GEMMGEN_NUM_THREADS, OMP_NUM_THREADS or the cores"


def _of_operand(spec: Spec, operand: Operand, dimension: str) -> Iterator[tuple[str, str]]:
    name = operand.name
    if operand.storage == "number":
        imaginary = f", {name}_imaginary" * (operand.dtype.parts > 1)
        kind = "int64_t" if operand.dtype in INTEGERS else "double"
        yield f"{kind} {name}{imaginary}", "from 0 to 255" * is_a_whole_zero_point(operand)
        return
    if name == spec.cutter:
        yield f"const {operand.dtype}_t *{name}", f"{_CUTTERS[name]}, on the device"
        return
    own = operand.axes.removeprefix(operand.batch_axes)
    matrix = " x ".join(x for x in own if not operand.repeats_along(x)) or "one value"
    dtype = "conjugated " * (name in spec.conjugated) + operand.dtype
    said = f"{argument_name(name)}: {dtype}, {matrix}"
    said += f", contiguous along {operand.unit_axis}" * bool(operand.unit_axis) + _blocks(operand)
    pointer = "void *" if operand.role.is_written else "const void *"
    pointer = f"const {operand.dtype}_t *" if operand.role.place == Place.INDEX else pointer
    if operand.storage == "table":
        yield f"{pointer}const *{name}", f"{said}; a table on the device"
        yield f"int64_t offset_{name}", "added to every address"
    else:
        yield f"{pointer}{name}", said
    if operand.taken and not operand.role.part_of:
        yield f"int64_t rows_{name}", f"along {operand.taken}, for {index_of(name)} to pick from"
    is_column = operand.storage == "table" and spec.mode == "grouped"
    for axis in operand.axes.removeprefix(operand.batch_axes):
        if member := stride_member(spec, operand, axis):
            yield (
                f"{'const int64_t *' if is_column else 'int64_t '}{member}",
                f"a step along {axis}"
                + ", in bytes" * (operand.dtype in NIBBLES)
                + ", from block to block" * bool(operand.role.part_of),
            )
    if operand.batch_axes and not operand.repeats_along("p"):
        yield f"int64_t stride_{name}{dimension}", "a step to the next problem"


def _blocks(operand: Operand) -> str:
    if operand.dtype in NIBBLES:
        return (
            f", two to a byte along {operand.axes[operand.block.index(2) - 2]}, the low one first"
        )
    sides = " x ".join(str(x or "all") for x in operand.block)
    return f", one for each block of {sides}" * bool(sides)
