"""A Quantized as an operator can take it: its tensors, and a text of all the rest."""

from ast import literal_eval
from functools import lru_cache
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gemmgen.arrays.quantized import Quantized
from gemmgen.model.dtypes import DType


def format_of(x: Quantized) -> str:
    """All of a Quantized but its tensors, as a Python literal.

    Dynamo traces this, and may have made its numbers symbolic.
    """
    zero = x.zeros if isinstance(x.zeros, (int, float)) else None
    numbers = [*x.block, x.packed_axis, zero]
    if is_dynamo_compiling():
        numbers = [None if y is None else guard_scalar(y) for y in numbers]
    rows, columns, axis, zero = numbers
    return f"({rows},{columns}),{axis},'{x.element.value if x.element else ''}','{zero}'"


def arrays_of(x: Quantized) -> tuple[Any, Any, Any]:
    """The values, the scales and the zero points, which are None unless they are an array."""
    return x.values, x.scales, None if isinstance(x.zeros, (int, float)) else x.zeros


def assembled(values: Any, scales: Any, zeros: Any, text: str) -> Quantized:
    """The Quantized that `arrays_of` and `format_of` took apart."""
    hollow = _hollow(text)
    return hollow.with_parts(values, scales, hollow.zeros if zeros is None else zeros)


@lru_cache(maxsize=256)
def _hollow(text: str) -> Quantized:
    made = Quantized.__new__(Quantized)
    made.block, made.packed_axis, element, zero = literal_eval(text)
    made.element = DType(element) if element else None
    made.zeros = None if zero == "None" else int(zero) if zero.isdigit() else float(zero)
    return made
