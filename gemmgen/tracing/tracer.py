"""Calls a function with stand-ins for its arrays, and records what it does with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    Step,
    check_count,
)
from gemmgen.tracing import advice
from gemmgen.tracing.rewrites import REWRITES

# Steps that no result needs are dropped only at the end, which an endless loop never reaches.
_MOST_RECORDED_STEPS = 4 * MOST_STEPS


class Trace(NamedTuple):
    formula: Formula
    returns_tuple: bool


def trace(function: Callable[..., Any], arguments: int) -> Trace:
    check_count(arguments, MOST_ARGUMENTS, "arguments, with its extras")
    tape = _Tape()
    given = [Tracer(tape, tape.add(Step(ARGUMENT, text=str(i)))) for i in range(arguments)]
    try:
        returned = function(*given)
    except Error:
        raise
    except Exception as error:
        raise advice.failure(error, arguments) from error
    results = returned if isinstance(returned, tuple) else (returned,)
    if not results or not all(isinstance(x, Tracer) or np.isscalar(x) for x in results):
        raise ArgumentTypeError(
            f"epilogue returned {returned!r}; it must return a value, or a tuple of values"
        )
    formula = tape.formula([tape.place_of(x) for x in results])
    formula.check_size()
    return Trace(formula, isinstance(returned, tuple))


class _Tape:
    def __init__(self) -> None:
        self._places: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        place = self._places.setdefault(step, len(self._places))
        if place > _MOST_RECORDED_STEPS:
            raise ArgumentError(
                f"epilogue had not returned after {_MOST_RECORDED_STEPS} steps,"
                f" and the limit is {MOST_STEPS}; do a part of its work outside the call"
            )
        return place

    def place_of(self, value: Any) -> int:
        if isinstance(value, Tracer):
            if value._tape is not self:
                raise advice.refusal("uses a value kept from another call", "compute it anew")
            return value._place
        return self.add(Step(CONSTANT, text=repr(_constant(value))))

    def formula(self, results: Sequence[int]) -> Formula:
        steps, needed = list(self._places), set(results)
        for place in reversed(range(len(steps))):
            needed.update(steps[place].inputs if place in needed else ())
        moved = {place: new for new, place in enumerate(sorted(needed))}
        kept = (steps[place] for place in moved)
        return Formula(
            tuple(Step(x.function, tuple([moved[i] for i in x.inputs]), x.text) for x in kept),
            tuple(moved[x] for x in results),
        )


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
    raise advice.foreign_value(value)


class Tracer(NDArrayOperatorsMixin):
    """Stands for every element of an array at once."""

    def __init__(self, tape: _Tape, place: int) -> None:
        self._tape, self._place = tape, place

    def apply(self, name: str, *operands: Any) -> Any:
        """The function that NumPy or SciPy has by this name."""
        if name not in FUNCTIONS:
            return REWRITES[name](*(x if isinstance(x, Tracer) else _constant(x) for x in operands))
        tape = self._tape
        return Tracer(tape, tape.add(Step(name, tuple([tape.place_of(x) for x in operands]))))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or not (name in FUNCTIONS or name in REWRITES):
            raise advice.unknown_call(name if method == "__call__" else f"{name}.{method}")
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
