"""Puts arguments that are lists in the shapes that a Pattern tells apart."""

from collections.abc import Sequence
from typing import Any

from gemmgen.arrays.libraries import is_array
from gemmgen.arrays.quantized import Quantized, of_lists
from gemmgen.calls.patterns import Values
from gemmgen.model.errors import Error


class _Entries(list[Any]):
    """The codes of a list of Quantized, and that list."""

    given: Sequence[Quantized]


SEQUENCES = list, tuple, _Entries


def lists_quantized(values: Values) -> bool:
    for x in values:  # noqa: SIM110
        if type(x) is list and x and type(x[0]) is Quantized:
            return True
    return False


def wrapped(value: Any) -> Any:
    """An argument in a shape that `flattened` takes for one operand.

    A tuple of matrices, such as `unbind` gives, gets another tuple around it. A list of Quantized
    becomes one Quantized of lists.
    """
    if type(value) not in SEQUENCES or not value:
        return value
    if is_array(value[0]):
        return (value,) if type(value) is tuple else value
    if type(value[0]) is Quantized and is_array(value[0].values):
        return _of_lists(value)
    return tuple([_of_lists(x) for x in value]) if type(value) is tuple else value


def _of_lists(value: Any) -> Any:
    """A list of Quantized as one Quantized. A wrong list is left for the full call to refuse."""
    try:
        listed = of_lists("", value)
    except Error:
        return value
    if listed is None:
        return value
    listed.values = _Entries(listed.values)
    listed.values.given = value
    return listed


def as_given(result: Any) -> Any:
    """A call's result, with the caller's own list in place of each Quantized made from one."""
    if type(result) is Quantized:
        return result.values.given if type(result.values) is _Entries else result
    has_several = type(result) is tuple and not is_array(result[0])
    return tuple(map(as_given, result)) if has_several else result


def first_entries(value: Any) -> Any:
    """The argument, with an array in place of each list."""
    return tuple(map(_first_entry, value)) if type(value) is tuple else _first_entry(value)


def _first_entry(value: Any) -> Any:
    if type(value) is Quantized:
        return value.with_parts(*map(_first_entry, value.parts))
    return value[0] if type(value) in SEQUENCES else value
