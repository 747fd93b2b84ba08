"""MLIR types, and their sizes."""

from collections.abc import Sequence

from iree.compiler import ir

from gemmgen.model.dtypes import DType

_SPELLINGS = {
    DType.FLOAT16: "f16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT32: "f32",
    DType.FLOAT64: "f64",
    DType.COMPLEX64: "complex<f32>",
    DType.COMPLEX128: "complex<f64>",
    DType.E4M3: "f8E4M3FN",
    DType.E5M2: "f8E5M2",
    DType.E4M3_FNUZ: "f8E4M3FNUZ",
    DType.E5M2_FNUZ: "f8E5M2FNUZ",
    DType.E8M0: "f8E8M0FNU",
    DType.E2M1: "f4E2M1FN",
    DType.UINT4: "i4",
    DType.INT8: "i8",
    DType.INT32: "i32",
    DType.INT64: "i64",
}
_DTYPES = {spelling: dtype for dtype, spelling in _SPELLINGS.items()}


def element(dtype: DType) -> ir.Type:
    """The type of one element. A bool is the byte that holds it. Only the ops on a byte say whether
    it has a sign."""
    return ir.Type.parse(_SPELLINGS[DType.INT8 if dtype in (DType.BOOL, DType.UINT8) else dtype])


def held(dtype: DType) -> ir.Type:
    """The type in which a kernel moves each part of an element. LLVM has no fp8."""
    return integer(8) if dtype.size == 1 else element(dtype.real)


def dtype_of(type_: ir.Type) -> DType:
    """The element type of a scalar, vector, tensor or memref."""
    return _DTYPES[str(scalar_of(type_))]


def scalar_of(type_: ir.Type) -> ir.Type:
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def index() -> ir.Type:
    return ir.IndexType.get()


def lanes(count: int, scalar: ir.Type) -> ir.Type:
    return ir.VectorType.get([count], scalar)


def shaped_like(type_: ir.Type, scalar: ir.Type) -> ir.Type:
    return lanes(type_.shape[0], scalar) if isinstance(type_, ir.VectorType) else scalar


def pointer(address_space: int = 0) -> ir.Type:
    return ir.Type.parse(f"!llvm.ptr<{address_space}>")


def tensor(rank: int, scalar: ir.Type) -> ir.Type:
    return ir.RankedTensorType.get([ir.ShapedType.get_dynamic_size()] * rank, scalar)


def view(axes: str, unit_axis: str, scalar: ir.Type) -> ir.Type:
    """A memref with run-time sizes and strides, but for the one stride that is known to be 1."""
    unknown = ir.ShapedType.get_dynamic_stride_or_offset()
    layout = ir.StridedLayoutAttr.get(0, [1 if axis == unit_axis else unknown for axis in axes])
    shape = [ir.ShapedType.get_dynamic_size()] * len(axes)
    return ir.MemRefType.get(shape, scalar, layout if axes else None)


def blocked_view(sides: Sequence[int], scalar: ir.Type) -> ir.Type:
    """A memref whose map divides each index by a block's side. One of 0 spans its axis."""
    numbers = range(len(sides))
    terms = (f"(d{i} floordiv {x}) * s{i}" for i, x in enumerate(sides) if x)
    indices, strides = (", ".join(f"{letter}{i}" for i in numbers) for letter in "ds")
    layout = f"affine_map<({indices})[{strides}] -> ({' + '.join(terms) or 0})>"
    return ir.Type.parse(f"memref<{'?x' * len(sides)}{scalar}, {layout}>")
