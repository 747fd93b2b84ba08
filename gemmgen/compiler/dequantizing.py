"""The body of the linalg.generic that widens one element of a quantized factor."""

from collections.abc import Mapping

from iree.compiler.dialects import arith

from gemmgen.dialects import types
from gemmgen.dialects.numbers import Number
from gemmgen.model.dtypes import UNSIGNED, DType
from gemmgen.model.quantization import scales_of, working_type, zeros_of
from gemmgen.model.spec import Spec


def dequantized(spec: Spec, name: str, elements: Mapping[str, Number]) -> Number:
    """The widened element of the named factor. Beside a quantized factor of 8 bits, the other is
    widened too, though it has no scales."""
    dtypes = {x.name: x.dtype for x in (spec[name], *spec.parts_of(name))}
    scales, zeros = scales_of(name), zeros_of(name)
    has_whole_zeros = dtypes.get(zeros) != DType.FLOAT32
    working = types.element(working_type(spec.widened, dtypes.get(scales), has_whole_zeros))

    def value_of(operand: str) -> Number:
        if dtypes[operand] in UNSIGNED:
            return Number(arith.uitofp(working, elements[operand].value))
        return elements[operand].to(working)

    x = value_of(name)
    x = x - value_of(zeros) if zeros in dtypes else x
    x = x * value_of(scales) if scales in dtypes else x
    return x.to(types.element(spec.widened))
