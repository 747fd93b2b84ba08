"""The types of the scalars that multiply: when they must be real, whole or floating-point."""

from collections.abc import Iterator, Mapping

from gemmgen.calls.operands import Scalar, Value, number_of
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentTypeError
from gemmgen.model.problem import Problem
from gemmgen.model.roles import argument_name, role_of

_LARGEST_TERM = 2**61
_LARGEST_INT8 = 128


def check_real(operands: Mapping[str, Value], a: DType) -> None:
    for name, x in operands.items():
        if isinstance(x, Scalar) and x.layout.parts > (
            1 if role_of(name).types.is_real else a.parts
        ):
            raise ArgumentTypeError(
                f"{argument_name(name)} is {x.value!r}; where a has type {a}, it must be real"
            )


def as_integers(operands: Mapping[str, Value]) -> dict[str, Scalar]:
    """Replacements for floats like 1.0, since only integers give an int32 output."""
    whole = ((name, x) for name, x in _multipliers(operands) if x.real % 1 == 0)
    return {name: number_of(name, int(x.real)) for name, x in whole}


def as_floats(problem: Problem, operands: Mapping[str, Value]) -> dict[str, Scalar]:
    """Replacements for integers that could take int8's arithmetic past its 64 bits.

    An int32 output wraps anyway, and an epilogue may need its integers.
    """
    if not problem.spec.has_exact_sums or problem.spec.epilogue:
        return {}

    def largest(name: str) -> int:
        is_of_the_product = "a" in role_of(name).multiplies
        return problem.largest_k * _LARGEST_INT8**2 if is_of_the_product else _LARGEST_INT8

    return {
        name: number_of(name, float(x.real))
        for name, x in _multipliers(operands)
        if abs(x) * largest(name) > _LARGEST_TERM
    }


def _multipliers(operands: Mapping[str, Value]) -> Iterator[tuple[str, complex]]:
    for name, x in operands.items():
        if isinstance(x, Scalar) and role_of(name).multiplies:
            yield name, x.value
