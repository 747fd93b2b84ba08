"""Calls a gate with a stand-in for its input, and records what it computes.

The stand-in tells neither its elements nor its number of rows, so what is recorded holds for every
input. Dynamo traces all of this, and so guards whatever the gate reads.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import functional

from gemmgen.transformers.operations import OPERATIONS

Expression = tuple[Any, ...]
"""`(operation, operands, keywords)`, or `(COLUMNS, gate, place)` for one part of the input.

An operand is an expression or a constant, and a keyword is a name and a constant.
"""
COLUMNS = "columns"
WHOLE = (COLUMNS, None, 0)

_NO_ELEMENTS = torch.empty(0, device="meta")


class _Unknown(BaseException):
    """The gate did what cannot be recorded. Its own `except Exception` must not hide that."""


def record(
    gate: Callable[[Tensor], Tensor], width: int, dtype: torch.dtype, like: Tensor
) -> Expression | None:
    """What `gate` makes of rows of this width and type, or None if that is not known.

    `like` is on their device, and requires a gradient if they do.
    """
    # Dynamo hides an autograd.Function whose input requires no gradient.
    call = _Call(like[:0] if is_dynamo_compiling() else _NO_ELEMENTS, dtype)
    try:
        result = gate(call.stand_in(WHOLE, _constant(width), dtype))
    except (_Unknown, Exception):
        # A fault of the gate's own is raised again when it is called.
        return None
    if not isinstance(result, _StandIn) or result.call is not call:
        return None
    expression = result.expression
    if is_dynamo_compiling():
        return expression
    # A gate that keeps a value must be given real ones.
    kept = weakref.ref(call)
    del call, result
    return None if kept() else expression


class _Call:
    """What the stand-ins of one recording share."""

    def __init__(self, base: Tensor, dtype: torch.dtype) -> None:
        self.base, self.dtype, self.has_gradients = base, dtype, torch.is_grad_enabled()

    def stand_in(self, expression: Expression, width: int, dtype: torch.dtype) -> _StandIn:
        # Gradients are off under no_grad, and in an autograd.Function, which has its own.
        if torch.is_grad_enabled() != self.has_gradients:
            raise _Unknown
        made: _StandIn = self.base.as_subclass(_StandIn)
        made.call, made.expression, made.width, made.element = self, expression, width, dtype
        return made


class _Shape:
    """A stand-in's shape, which tells only the width."""

    def __init__(self, width: int) -> None:
        self._width = width

    def __getitem__(self, axis: Any) -> int:
        _require(axis in (1, -1))
        return self._width

    def __eq__(self, other: object) -> NoReturn:
        raise _Unknown


def _require(condition: bool) -> None:
    if not condition:
        raise _Unknown


def _constant(value: Any) -> Any:
    if value is None or value is False or isinstance(value, str):
        return value
    # Only `inplace` is ever True.
    _require(value is not True and isinstance(value, (int, float)))
    value = guard_scalar(value) if is_dynamo_compiling() else value
    # Expressions are told apart by ==, under which -0.0 would pass for 0.0.
    _require(value != 0 or math.copysign(1, value) > 0)
    return value


def _applied(name: str, *operands: Any, **keywords: Any) -> _StandIn:
    x = operands[0] if type(operands[0]) is _StandIn else operands[1]
    dtype, recorded = x.element, []
    for operand in operands:
        if type(operand) is not _StandIn:
            recorded.append(_constant(operand))
            continue
        recorded.append(operand.expression)
        if operand.element is not dtype:
            dtype = torch.promote_types(dtype, operand.element)
    named = tuple([(key, _constant(x)) for key, x in keywords.items()]) if keywords else ()
    return x.call.stand_in((name, tuple(recorded), named), x.width, dtype)


def _cast(x: _StandIn, dtype: Any) -> _StandIn:
    """Records a cast to a type that holds the input's values, which changes only roundings."""
    _require(dtype in (x.call.dtype, torch.float32, torch.float64))
    _require(dtype.itemsize >= x.call.dtype.itemsize)
    return x.call.stand_in(x.expression, x.width, dtype)


def _part(x: _StandIn, gate: str, place: int) -> _StandIn:
    _require(x.expression == WHOLE and x.width % 2 == 0)
    return x.call.stand_in((COLUMNS, gate, place), x.width // 2, x.element)


def _chunk(x: _StandIn, chunks: int, dim: int = 0) -> tuple[_StandIn, _StandIn]:
    _require(chunks == 2 and dim in (1, -1))
    return _part(x, "halves", 0), _part(x, "halves", 1)


def _split(x: _StandIn, sizes: Any, dim: int = 0) -> tuple[_StandIn, _StandIn]:
    half = x.width // 2
    _require(sizes == half if isinstance(sizes, int) else list(sizes) == [half, half])
    return _chunk(x, 2, dim)


def _sliced(x: _StandIn, index: Any) -> _StandIn:
    _require(isinstance(index, tuple) and len(index) == 2 and isinstance(index[1], slice))
    rows, columns = index
    _require(rows is ... or (isinstance(rows, slice) and rows == slice(None)))
    start, step = _constant(columns.start) or 0, _constant(columns.step) or 1
    stop = x.width if columns.stop is None else _constant(columns.stop)
    half = x.width // 2
    if step == 2:
        _require(start in (0, 1) and stop == x.width)
        return _part(x, "interleaved", start)
    _require(step == 1 and (start, stop) in ((0, half), (half, x.width)))
    return _part(x, "halves", start // half)


def _size(x: _StandIn, dim: int) -> int:
    return _Shape(x.width)[dim]


def _operation(name: str) -> Any:
    return lambda *operands, **keywords: _applied(name, *operands, **keywords)


def _reflection(name: str) -> Any:
    return lambda x, y: _applied(name, y, x)


_METHODS: dict[str, Any] = {
    **{name: _operation(name) for name in OPERATIONS},
    **{f"__{name}__": _operation(name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{f"__r{name}__": _operation(name) for name in ("add", "mul")},
    "__rsub__": _reflection("sub"),
    "__truediv__": _operation("div"),
    "__rtruediv__": _reflection("div"),
    "__getitem__": _sliced,
    "chunk": _chunk,
    "split": _split,
    "to": _cast,
    "float": lambda x: _cast(x, torch.float32),
    "type_as": lambda x, other: _cast(x, other.element),
}


def _rules_by_name() -> dict[str, list[tuple[Any, Any]]]:
    """The known functions, each with its rule. Dynamo cannot find all of them as a dict's keys."""
    rules: dict[str, list[tuple[Any, Any]]] = {}
    for home in (functional, torch, Tensor):
        for name, rule in (_METHODS | {"size": _size}).items():
            if callable(function := getattr(home, name, None)):
                rules.setdefault(function.__name__, []).append((function, rule))
    return rules


_RULES = _rules_by_name()
# Dynamo reports an operator as one of these, and in PyTorch 2.11 cannot hash its name.
_OPERATORS = [(getattr(operator, x), rule) for x, rule in _METHODS.items() if hasattr(operator, x)]


class _StandIn(Tensor):
    """A value within a gate, as the expression that computes it.

    It is a tensor, so that PyTorch reports every use of it, autograd.Function's included.
    """

    call: _Call
    expression: Expression
    width: int
    element: torch.dtype

    def __repr__(self) -> str:
        return "<a stand-in for a gate's input>"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, operands: Any = (), keywords: Any = None
    ) -> Any:
        if function == Tensor.dtype.__get__:
            return operands[0].element
        if function == Tensor.shape.__get__:
            return _Shape(operands[0].width)
        for known, rule in _OPERATORS:
            if function is known:
                return rule(*operands, **(keywords or {}))
        for known, rule in _RULES.get(function.__name__, ()):
            if function is known:
                return rule(*operands, **(keywords or {}))
        raise _Unknown


# A method of its own is several times quicker than the way through __torch_function__.
# Dynamo's `len` refuses a tensor with a `size` of its own.
for _name, _rule in _METHODS.items():
    if hasattr(Tensor, _name):
        setattr(_StandIn, _name, _rule)
