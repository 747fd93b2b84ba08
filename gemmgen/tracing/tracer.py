"""Calls a function with stand-ins for its arrays, and records what it does with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import repeat
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gemmgen.model.errors import ArgumentError, ArgumentTypeError, Error
from gemmgen.model.formula import (
    ARGUMENT,
    CONSTANT,
    FUNCTIONS,
    MOST_ARGUMENTS,
    MOST_STEPS,
    Formula,
    Reduction,
    Step,
    check_count,
)
from gemmgen.tracing import advice
from gemmgen.tracing.reduced import Reduced
from gemmgen.tracing.rewrites import REWRITES

# Steps that no result needs are dropped only at the end, which an endless loop never reaches.
_MOST_RECORDED_STEPS = 4 * MOST_STEPS


class Trace(NamedTuple):
    formula: Formula
    returns_tuple: bool


_Raw = tuple[str, tuple[int, ...], str]
"""A Step. Every call with an epilogue traces it, and a plain tuple is far quicker to make."""


def trace(function: Callable[..., Any], arguments: int) -> Trace:
    tape = _Tape(_arguments(arguments))
    try:
        returned = function(*map(Tracer, repeat(tape), range(arguments)))
    except Error:
        raise
    except Exception as error:
        raise advice.failure(error, arguments) from error
    if type(returned) is Tracer:
        return _trace_of(tape.place_of(returned), tuple(tape))
    is_tuple = isinstance(returned, tuple)
    results = returned if is_tuple else (returned,)
    if not results or not all(isinstance(x, Tracer | Reduced) or np.isscalar(x) for x in results):
        raise ArgumentTypeError(
            f"epilogue returned {returned!r}; it must return a value, or a tuple of values"
        )
    places = tuple([tape.place_of(x._whole if type(x) is Reduced else x) for x in results])
    reductions = tuple([x._reduction if type(x) is Reduced else None for x in results])
    return _trace_of(places if is_tuple else places[0], tuple(tape), reductions * any(reductions))


@cache
def _arguments(count: int) -> dict[_Raw, int]:
    check_count(count, MOST_ARGUMENTS, "arguments, with its extras")
    return {(ARGUMENT, (), str(place)): place for place in range(count)}


@lru_cache(maxsize=256)
def _trace_of(
    returned: int | tuple[int, ...],
    steps: tuple[_Raw, ...],
    reductions: tuple[Reduction | None, ...] = (),
) -> Trace:
    results = returned if isinstance(returned, tuple) else (returned,)
    needed = set(results)
    for place in reversed(range(len(steps))):
        needed.update(steps[place][1] if place in needed else ())
    moved = {place: new for new, place in enumerate(sorted(needed))}
    kept = (steps[place] for place in moved)
    formula = Formula(
        tuple(Step(name, tuple([moved[i] for i in inputs]), text) for name, inputs, text in kept),
        tuple(moved[x] for x in results),
        reductions,
    )
    formula.check_size()
    return Trace(formula, results is returned)


class _Tape(dict[_Raw, int]):
    """The steps that have been recorded, each with its place."""

    def add(self, step: _Raw) -> int:
        place = self.setdefault(step, len(self))
        if place > _MOST_RECORDED_STEPS:
            raise ArgumentError(
                f"epilogue had not returned after {_MOST_RECORDED_STEPS} steps,"
                f" and the limit is {MOST_STEPS}; do a part of its work outside the call"
            )
        return place

    def place_of(self, value: Any) -> int:
        if type(value) is Tracer:
            if value._tape is not self:
                raise advice.refusal("uses a value kept from another call", "compute it anew")
            return value._place
        is_plain = type(value) is float or (type(value) is int and -(2**63) <= value < 2**63)
        return self.add((CONSTANT, (), repr(value if is_plain else _constant(value))))


def _constant(value: Any) -> complex:
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    if isinstance(value, int | float):
        return float(value)
    if isinstance(value, complex):
        return complex(value)
    raise advice.reduced() if isinstance(value, Reduced) else advice.foreign_value(value)


def _operators(name: str) -> tuple[Any, Any]:
    """An operator and its reflection, at half the cost of the way through NumPy."""

    def forward(own: Tracer, other: Any) -> Tracer:
        tape = own._tape
        return Tracer(tape, tape.add((name, (own._place, tape.place_of(other)), "")))

    def reflected(own: Tracer, other: Any) -> Tracer:
        tape = own._tape
        return Tracer(tape, tape.add((name, (tape.place_of(other), own._place), "")))

    return forward, reflected


class Tracer(NDArrayOperatorsMixin):
    """Stands for every element of an array at once."""

    def __init__(self, tape: _Tape, place: int) -> None:
        self._tape, self._place = tape, place

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")

    def apply(self, name: str, *operands: Any) -> Any:
        """The function that NumPy or SciPy has by this name."""
        if name not in FUNCTIONS:
            return REWRITES[name](*(x if isinstance(x, Tracer) else _constant(x) for x in operands))
        tape = self._tape
        return Tracer(tape, tape.add((name, tuple(map(tape.place_of, operands)), "")))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or not (name in FUNCTIONS or name in REWRITES):
            raise advice.unknown_call(name if method == "__call__" else f"{name}.{method}")
        if not keywords:
            return self.apply(name, *inputs)
        (out,) = keywords.pop("out", (None,))
        if keywords or not (out is None or isinstance(out, Tracer)):
            raise advice.keywords(name, list(keywords) or ["out"])
        result = self.apply(name, *inputs)
        if out is None:
            return result
        # As with arrays, `x += 1` changes x under all its names.
        out._place = self._tape.place_of(result)
        return out

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        name = function.__name__
        if name in ("sum", "max", "amax"):
            return getattr(Tracer, name.removeprefix("a"))(*arguments, **keywords)
        if name not in FUNCTIONS and name not in REWRITES:
            raise advice.unknown_call(name)
        if name == "clip":
            named = {key.removeprefix("a_"): x for key, x in keywords.items()}
            return Tracer.clip(*arguments, **named)
        if keywords:
            raise advice.keywords(name, list(keywords))
        if name == "where" and len(arguments) != 3:
            raise advice.refusal("calls np.where for indices", "write np.where(condition, a, b)")
        return self.apply(name, *arguments)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        raised = np.positive(self) if min is None else np.maximum(self, min)
        return raised if max is None else np.minimum(raised, max)

    def sum(self, axis: Any = None, *others: Any, **keywords: Any) -> Reduced:
        return Reduced(self.copy(), "sum", axis, [*keywords, *map(repr, others)])

    def max(self, axis: Any = None, *others: Any, **keywords: Any) -> Reduced:
        return Reduced(self.copy(), "max", axis, [*keywords, *map(repr, others)])

    def conj(self) -> Any:
        return self.apply("conjugate", self)

    conjugate = conj

    @property
    def real(self) -> Any:
        return self.apply("real", self)

    @property
    def imag(self) -> Any:
        return self.apply("imag", self)

    def __copy__(self) -> Tracer:
        return Tracer(self._tape, self._place)

    copy = __copy__

    def __repr__(self) -> str:
        return "<a traced value>"

    def __bool__(self) -> NoReturn:
        raise advice.branch()

    def __float__(self) -> NoReturn:
        raise advice.python_number()

    def _take_elements(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise advice.elements()

    __int__ = __index__ = __complex__ = __round__ = __float__
    __getitem__ = __setitem__ = __iter__ = __len__ = __array__ = _take_elements

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else advice.attribute(name)

    @classmethod
    def __torch_function__(cls, function: Any, *arguments: Any, **keywords: Any) -> NoReturn:
        raise advice.torch_call(getattr(function, "__name__", "a function"))
