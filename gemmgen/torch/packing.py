"""Nested arguments as an operator can take them: tensors, numbers, and a text of all the rest."""

from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.model.formula import Index
from gemmgen.torch.formats import arrays_of, assembled, format_of

TENSORS = (Tensor, torch.fx.Proxy)
NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)

Packed = tuple[list[Any], list[Any], list[Any], str]
"""Tensors, integers, reals, and the form. Numbers stay out of that, since they may be symbolic."""


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = TENSORS) -> Any:
    """`value`, with the function applied to each tensor in it, or to each thing of another kind."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is tuple or isinstance(value, list):
        each = [mapped(function, x, kind) for x in value]
        return each if isinstance(value, list) else tuple(each)
    if isinstance(value, dict):
        return {name: mapped(function, x, kind) for name, x in value.items()}
    if isinstance(value, Taken):
        source, index = mapped(function, (value.source, value.index), kind)
        return Taken(source, index, value.axis)
    if isinstance(value, Quantized):
        return value.with_parts(*mapped(function, value.parts, kind))
    return value


def tensors_in(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def packed(value: Any) -> Packed:
    lists: tuple[list[Any], list[Any], list[Any]] = [], [], []
    return *lists, _form(value, *lists)


def _form(value: Any, tensors: list[Any], integers: list[Any], reals: list[Any]) -> str:
    """The value as a Python literal, with its tensors and numbers moved to the lists.

    Bytes stand for those, and for whatever else a literal cannot spell. Dynamo traces this.
    """

    def of_each(values: Sequence[Any]) -> str:
        return "".join([_form(x, tensors, integers, reals) + "," for x in values])

    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, TENSORS):
        tensors.append(value)
        return "b'tensor'"
    if isinstance(value, (int, torch.SymInt)):
        integers.append(value)
        return "b'integer'"
    if isinstance(value, (float, torch.SymFloat)):
        reals.append(value)
        return "b'real'"
    if isinstance(value, complex):
        reals.extend([value.real, value.imag])
        return "b'complex'"
    if isinstance(value, Index):
        return f"b'{value.name}'"
    if isinstance(value, torch.dtype):
        return f"b'{value}'"
    if isinstance(value, Taken):
        return f"(b'taken',{of_each([value.source, value.index])}{value.axis})"
    if isinstance(value, Quantized):
        return f"(b'quantized',{of_each([*arrays_of(value), format_of(value)])})"
    if isinstance(value, dict):
        return "{" + "".join([f"'{name}':{of_each([x])}" for name, x in value.items()]) + "}"
    return f"[{of_each(value)}]" if isinstance(value, list) else f"({of_each(value)})"


def unpacked(tensors: Any, integers: Any, reals: Any, form: str) -> Any:
    return _reader(form)(iter(tensors or ()), iter(integers or ()), iter(reals or ()))


_Reader = Callable[[Iterator[Any], Iterator[Any], Iterator[Any]], Any]
_LEAVES: dict[bytes, _Reader] = {
    b"tensor": lambda tensors, integers, reals: next(tensors),
    b"integer": lambda tensors, integers, reals: next(integers),
    b"real": lambda tensors, integers, reals: next(reals),
    b"complex": lambda tensors, integers, reals: complex(next(reals), next(reals)),
}


@lru_cache(maxsize=256)
def _reader(form: str) -> _Reader:
    return _reader_of(literal_eval(form))


def _reader_of(node: Any) -> _Reader:
    match node:
        case (b"taken", *arrays, axis):
            of_arrays = _reader_of(arrays)
            return lambda *lists: Taken(*of_arrays(*lists), axis=axis)  # type: ignore[misc]
        case (b"quantized", *parts):
            of_parts = _reader_of(parts)
            return lambda *lists: assembled(*of_parts(*lists))
        case tuple() | list():
            each, kind = [*map(_reader_of, node)], type(node)
            return lambda *lists: kind([read(*lists) for read in each])
        case dict():
            of_values = _reader_of([*node.values()])
            return lambda *lists: dict(zip(node, of_values(*lists), strict=True))
        case bytes() if node in _LEAVES:
            return _LEAVES[node]
        case bytes():
            module, _, name = node.decode().rpartition(".")
            node = getattr(torch, name) if module else Index[name]
    return lambda *lists: node
