"""The conversions that chips from sm_89 on have for e4m3 and e5m2. Each takes two elements."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm, vector

from gemmgen.dialects import types, vectors
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import DType
from gemmgen.passes import fp8

NAMES = {DType.E4M3: "e4m3", DType.E5M2: "e5m2"}
"""The formats' names in PTX."""


def widen(bytes_: Number, dtype: DType, scalar: ir.Type) -> Number:
    if dtype != DType.E4M3 or not _is_pairs(bytes_):
        return fp8.widen(bytes_, dtype, scalar)
    halves = types.lanes(2, types.element(DType.FLOAT16))
    widened = [
        nvvm.convert_f8x2_to_f16x2(
            halves,
            vectors.lanes_of(bytes_.value, (i, i + 1)),
            ir.TypeAttr.get(types.element(dtype)),
        )
        for i in range(0, bytes_.value.type.shape[0], 2)
    ]
    return Number(vectors.concatenate(widened)).to(scalar)


def narrow(x: Number, dtype: DType) -> Number:
    if dtype not in NAMES or not _is_pairs(x):
        return fp8.narrow(x, dtype)
    count = x.value.type.shape[0]
    pairs = [
        # The first operand becomes the upper byte.
        nvvm.convert_f32x2_to_f8x2(
            types.integer(16),
            vectors.lane(x.value, i + 1),
            vectors.lane(x.value, i),
            types.element(dtype),
            rnd=nvvm.FPRoundingMode.RN,
            sat=nvvm.SaturationMode.SATFINITE,
        )
        for i in range(0, count, 2)
    ]
    return Number(vector.bitcast(types.lanes(count, types.integer(8)), vectors.from_lanes(pairs)))


def _is_pairs(x: Number) -> bool:
    return isinstance(x.value.type, ir.VectorType) and x.value.type.shape[0] % 2 == 0
