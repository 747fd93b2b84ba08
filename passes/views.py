"""Follows a tensor back to the operand that it views, through its slices."""

from collections.abc import Iterable

from iree.compiler import ir

from gemmgen.dialects import gemm
from gemmgen.model.errors import ArgumentError
from gemmgen.model.spec import Operand
from gemmgen.passes.tile_program import Index, Slice
from gemmgen.passes.traversal import producer

LOADS = "iree_codegen.load_from_buffer", "bufferization.to_tensor"
"""The first takes only strided views, so the second loads scales and zero points."""


def operand_behind(memref: ir.Value) -> Operand:
    """The argument that a memref is, or is gathered from."""
    return gemm.operand_of(_ungathered(memref))


def index_behind(memref: ir.Value) -> gemm.Pick | None:
    """The op that picks a memref's rows."""
    return gemm.Pick.giving(_ungathered(memref))


def _ungathered(memref: ir.Value) -> ir.Value:
    memref = whole_memref(memref)
    gather = producer(memref, gemm.Gather.NAME)
    return gemm.Gather(gather).sources[memref.result_number] if gather else memref


def whole_memref(memref: ir.Value) -> ir.Value:
    """The view behind one of complex elements' parts, or of a gate's halves."""
    parts = producer(memref, gemm.Parts.NAME, gemm.Halves.NAME)
    return parts.operands[0] if parts else memref


def viewed_memref(value: ir.Value) -> ir.Value:
    load = producer(value, *LOADS)
    return load.operands[0] if load else value


def unsliced(value: ir.Value) -> tuple[ir.Value, list[ir.Operation]]:
    """The tensor that a value is cut from, and the slices in the order that they are taken."""
    slices: list[ir.Operation] = []
    while piece := producer(value, "tensor.extract_slice"):
        value, slices = piece.operands[0], [piece, *slices]
    return value, slices


def slice_of(op: ir.Operation) -> Slice:
    view = op.opview
    if len(view.strides):
        raise ArgumentError("the steps of a tensor.extract_slice must be constants")
    return Slice(
        mixed_indices(view.static_offsets, view.offsets),
        mixed_indices(view.static_sizes, view.sizes),
        tuple(view.static_strides),
    )


def folded_slice(read: ir.Operation, positions: list[int | None]) -> list[Slice]:
    """The slice that a read's indices stand for, if any. A read of one element needs no mask, so
    its slices are folded into those."""
    indices = tuple(read.opview.indices)
    if all(producer(x, "arith.constant") and constant_of(x) == 0 for x in indices):
        return []
    sizes = tuple(read.result.type.shape[positions.index(x)] for x in range(len(indices)))
    return [Slice(indices, sizes, (1,) * len(indices))]


def mixed_indices(static: Iterable[int], dynamic: ir.OpOperandList) -> tuple[Index, ...]:
    values = iter(dynamic)
    return tuple(next(values) if ir.ShapedType.is_dynamic_size(x) else x for x in static)


def is_whole(piece: Slice, memref: ir.Value, dimension: int) -> bool:
    """Whether a slice provably takes all of a dimension: operands agree on each named size."""
    size = piece.sizes[dimension]
    dim = None if isinstance(size, int) else producer(size, "memref.dim", "tensor.dim")
    if dim is None or not isinstance(start := piece.offsets[dimension], int) or start != 0:
        return False
    measured = viewed_memref(dim.operands[0])
    return _label(measured, constant_of(dim.operands[1])) == _label(memref, dimension)


def measures_pairs(memref: ir.Value, dimension: int) -> bool:
    """Whether a dimension has both columns of a gate, so is twice the output's."""
    operand = operand_behind(memref)
    is_wide = operand.gate and operand.axes[dimension - memref.type.rank] == "n"
    return bool(is_wide) and not producer(memref, gemm.Halves.NAME)


def _label(memref: ir.Value, dimension: int) -> tuple[str, bool]:
    axis = operand_behind(memref).axes[dimension - memref.type.rank]
    return axis, measures_pairs(memref, dimension)


def constant_of(value: ir.Value) -> int:
    constant = producer(value, "arith.constant")
    if constant is None:
        raise ArgumentError("the dimension that a dim op measures must be a constant")
    return int(constant.attributes["value"].value)
