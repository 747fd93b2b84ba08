"""Runs a Formula inside another trace, forwards or backwards.

At ties and kinks the gradients are PyTorch's. A maximum or minimum with a number is its clamp,
which passes the gradient at the bound; one of two values gives each a half.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, reduce
from math import pi, sqrt
from operator import add, or_
from typing import Any, NamedTuple

import numpy as np

from gemmgen.model.formula import ARGUMENT, CONSTANT, Formula, Kind
from gemmgen.tracing.activations import ACTIVATIONS, GATED
from gemmgen.tracing.tracer import Tracer, trace


def replayed(formula: Formula, arguments: Sequence[Tracer]) -> list[Tracer]:
    """The formula's results on these arguments."""
    values = _values(formula, arguments)
    return [values[x] for x in formula.results]


def pulled_back(
    formula: Formula,
    arguments: Sequence[Tracer],
    gradients: Sequence[Tracer | None],
    *,
    numbers: Collection[int] = (),
    kinds: Sequence[Kind] = (),
) -> list[Tracer | None]:
    """Each argument's gradient, given each result's, or None where none flows.

    The arguments whose places are in `numbers` count as constants. If any value is complex, the
    arguments' `kinds` are needed.
    """
    walk = _Walk(formula, _values(formula, arguments), numbers, kinds)
    for place, gradient in zip(formula.results, gradients, strict=True):
        if gradient is not None:
            walk.send(place, _Flow(gradient))
    found: list[Tracer | None] = [None] * len(arguments)
    for place, step in reversed([*enumerate(formula.steps)]):
        if (flow := walk.arrived(place)) is None:
            continue
        if step.function == ARGUMENT:
            found[int(step.text)] = flow.masked()
        else:
            walk.pass_on(place, flow)
    return found


@cache
def formula_of(activation: str) -> Formula:
    """A named activation, to replay or pull back. Unlike a clamp, relu has no slope at 0."""
    function = _relu if activation == "relu" else ACTIVATIONS[activation]
    return trace(function, 2 if activation in GATED else 1).formula


def _relu(x: Any) -> Any:
    return np.where(x <= 0.0, 0.0, x)


def _values(formula: Formula, arguments: Sequence[Tracer]) -> list[Any]:
    tape, values = arguments[0]._tape, list[Any]()
    for step in formula.steps:
        if step.function == ARGUMENT:
            values.append(arguments[int(step.text)])
        elif step.function == CONSTANT:
            values.append(Tracer(tape, tape.place_of(step.number)))
        else:
            values.append(arguments[0].apply(step.function, *[values[x] for x in step.inputs]))
    return values


class _Flow(NamedTuple):
    """A gradient that is 0 where its `condition` fails.

    The zeros are put in last, since the slopes on an untaken side may be infinite or NaN.
    """

    value: Any
    condition: Any = None

    def masked(self) -> Any:
        return self.value if self.condition is None else np.where(self.condition, self.value, 0.0)

    def within(self, condition: Any) -> "_Flow":
        both = condition if self.condition is None else self.condition & condition
        return _Flow(self.value, both)


_Share = tuple[int, Any] | tuple[int, Any, Any]
"""An earlier step, its part of a gradient, and perhaps the condition under which it gets that."""


class _Walk:
    """The gradients that have reached each step, on the way from the results to the arguments."""

    def __init__(
        self, formula: Formula, values: list[Any], numbers: Collection[int], kinds: Sequence[Kind]
    ) -> None:
        self._steps, self._values = formula.steps, values
        self._kinds = formula.kinds(kinds) if kinds else [Kind.REAL] * len(values)
        self._flows: list[list[_Flow]] = [[] for _ in values]
        self._varies: list[bool] = []
        for step in formula.steps:
            is_array = step.function == ARGUMENT and int(step.text) not in numbers
            self._varies.append(is_array or any(self._varies[x] for x in step.inputs))

    def send(self, place: int, flow: _Flow) -> None:
        if self._varies[place] and self._kinds[place] >= Kind.REAL:
            is_narrowed = self._kinds[place] == Kind.REAL and Kind.COMPLEX in self._kinds
            self._flows[place].append(flow._replace(value=flow.value.real) if is_narrowed else flow)

    def arrived(self, place: int) -> _Flow | None:
        if not (flows := self._flows[place]):
            return None
        conditions = list({id(x.condition): x.condition for x in flows}.values())
        if len(conditions) == 1:
            return _Flow(reduce(add, [x.value for x in flows]), conditions[0])
        either = None if any(x is None for x in conditions) else reduce(or_, conditions)
        return _Flow(reduce(add, [x.masked() for x in flows]), either)

    def pass_on(self, place: int, flow: _Flow) -> None:
        for earlier, value, *condition in self._shares(place, flow.value):
            share = flow._replace(value=value)
            self.send(earlier, share.within(*condition) if condition else share)

    def _shares(self, place: int, gradient: Any) -> Iterator[_Share]:
        (function, inputs, _), result = self._steps[place], self._values[place]
        first, last = inputs[0], inputs[-1]
        x, y = self._values[first], self._values[last]
        match function:
            case "add":
                yield from ((first, gradient), (last, gradient))
            case "subtract":
                yield from ((first, gradient), (last, -gradient))
            case "multiply":
                yield first, gradient * self._conjugate(last)
                yield last, gradient * self._conjugate(first)
            case "divide" if self._exponents(last):
                yield first, gradient * (1.0 / y)
                yield from self._of_logarithm(last, -(gradient * self._conjugate(place)))
            case "divide":
                scaled = gradient / self._conjugate(last)
                yield from ((first, scaled), (last, -(scaled * self._conjugate(place))))
            case "log":
                yield from self._of_logarithm(first, gradient)
            case "exp" if self._kinds[place] == Kind.COMPLEX:
                yield first, gradient * result.conj()
            case "exp" if power := self._as_power(first):
                base, exponent = self._values[power[0]], self._values[power[1]]
                yield power[0], gradient * (exponent * np.exp((exponent - 1) * np.log(base)))
            case "where":
                yield from ((inputs[1], gradient, x != 0), (last, gradient, x == 0))
            case "maximum" | "minimum":
                low, high = (x, y) if function == "minimum" else (y, x)
                if self._varies[first] and self._varies[last]:
                    shared = np.where(x == y, gradient * 0.5, gradient)
                    yield from ((first, shared, ~(high < low)), (last, shared, ~(low < high)))
                else:
                    yield from ((first, gradient, low <= high), (last, gradient, high <= low))
            case "absolute" if self._kinds[first] == Kind.COMPLEX:
                yield first, gradient * (x / result), result != 0
            case "absolute":
                yield first, np.where(x < 0, -gradient, gradient), result > 0
            case "imag" if self._kinds[first] == Kind.COMPLEX:
                yield first, gradient * 1j
            case _ if function in _UNARY:
                yield first, _UNARY[function](gradient, x, result)

    def _conjugate(self, place: int) -> Any:
        value = self._values[place]
        return value.conj() if self._kinds[place] == Kind.COMPLEX else value

    def _of_logarithm(self, place: int, gradient: Any) -> Iterator[_Share]:
        """Passes on the gradient of a value's logarithm.

        An exponential in that value may be infinite while its part of the whole is 1, as in a
        sigmoid. The plain chain rule would then multiply 0 by infinity.
        """
        whole, exponents = self._values[place], self._exponents(place)
        if not exponents:
            yield place, gradient / whole
            return
        for term, exponent in exponents:
            if exponent is None:
                yield term, gradient * (1.0 / whole)
            else:
                part = self._values[term]
                yield exponent, gradient * np.where(part == whole, 1.0, part * (1.0 / whole))

    def _exponents(self, place: int) -> list[tuple[int, int | None]]:
        """A real value's one or two terms, each with its exponent, if either is an exponential."""
        step = self._steps[place]
        found = [
            (x, self._exponent(x)) for x in (step.inputs if step.function == "add" else [place])
        ]
        is_real = self._kinds[place] == Kind.REAL
        return found if is_real and any(x is not None for _, x in found) else []

    def _exponent(self, place: int) -> int | None:
        """The x of exp(x), or of a constant times that."""
        step = self._steps[scaled[0] if (scaled := self._as_scaled(place)) else place]
        return (
            step.inputs[0] if step.function == "exp" and not self._as_power(*step.inputs) else None
        )

    def _as_power(self, exponent: int) -> tuple[int, int] | None:
        """The x and the c of c * log(x), whose exp has a slope even at 0."""
        if (scaled := self._as_scaled(exponent)) and self._steps[scaled[0]].function == "log":
            return self._steps[scaled[0]].inputs[0], scaled[1]
        return None

    def _as_scaled(self, place: int) -> tuple[int, int] | None:
        """The x and the c of a constant c times x."""
        function, inputs, _ = self._steps[place]
        for x, factor in (inputs, inputs[::-1]) if function == "multiply" else ():
            if not self._varies[factor]:
                return x, factor
        return None


_UNARY: dict[str, Callable[[Any, Any, Any], Any]] = {
    "negative": lambda gradient, x, result: -gradient,
    "conjugate": lambda gradient, x, result: gradient.conj(),
    "real": lambda gradient, x, result: gradient,
    "exp": lambda gradient, x, result: gradient * result,
    "sqrt": lambda gradient, x, result: gradient / (2.0 * result),
    "sin": lambda gradient, x, result: gradient * np.cos(x),
    "cos": lambda gradient, x, result: -(gradient * np.sin(x)),
    "tanh": lambda gradient, x, result: gradient * (1.0 - result * result),
    "erf": lambda gradient, x, result: gradient * (np.exp(-(x * x)) * (2 / sqrt(pi))),
    "erfc": lambda gradient, x, result: gradient * (np.exp(-(x * x)) * (-2 / sqrt(pi))),
}
"""Any function that has no rule is constant between its steps, and passes nothing on."""
