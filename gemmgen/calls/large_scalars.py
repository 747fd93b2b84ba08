"""Finds an integer alpha or beta that could take int8's arithmetic past its 64 bits."""

from collections.abc import Mapping

from gemmgen.calls.operands import Scalar, Value
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import Problem

_LARGEST_TERM = 2**61
_LARGEST_INT8 = 128


def as_floats(problem: Problem, operands: Mapping[str, Value]) -> dict[str, Scalar]:
    """Their replacements. An int32 output wraps anyway, and an epilogue may need its integers."""
    spec = problem.spec
    if not spec.has_exact_sums or spec.epilogue:
        return {}
    multiplied = {"alpha": problem.largest_k * _LARGEST_INT8**2, "beta": _LARGEST_INT8}
    return {
        name: Scalar(float(x.value.real), DType.FLOAT64)
        for name, largest in multiplied.items()
        if isinstance(x := operands.get(name), Scalar) and abs(x.value) * largest > _LARGEST_TERM
    }
