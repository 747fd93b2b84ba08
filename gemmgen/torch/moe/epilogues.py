"""An expert's activation, gate and epilogue as one function, and the epilogues made from that."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmgen.calls.options import settings_of
from gemmgen.model.errors import ArgumentError
from gemmgen.model.formula import Formula
from gemmgen.model.spec import Gate
from gemmgen.torch.epilogues import trace_from
from gemmgen.tracing.derivatives import formula_of, pulled_back, replayed
from gemmgen.tracing.tracer import Trace, trace


class Activation(NamedTuple):
    """What an expert applies between its two products.

    `options` give it in a plain call, and the `formula` takes the gate and up, or one value.
    """

    options: tuple[tuple[str, Any], ...]
    gate: Gate | None
    formula: Formula

    @property
    def inputs(self) -> int:
        return 2 if self.gate else 1


@lru_cache(maxsize=256)
def activation_of(name: str | None, gate: str | None, epilogue: str | None) -> Activation:
    """The Activation for these options of `experts`. The `epilogue` is a trace, as text."""
    given = {"activation": name, "gate": gate, "epilogue": epilogue and trace_from(epilogue)}
    options = {option: x for option, x in given.items() if x is not None}
    settings = settings_of(options)
    if settings.returns_tuple or settings.reduced:
        raise ArgumentError("epilogue returns a tuple or a reduction; in experts it must not")
    steps = [x for x in (name and formula_of(name), settings.epilogue) if x]

    def whole(*values: Any) -> Any:
        for step in steps:
            values = tuple(replayed(step, values))
        return values[0]

    formula = trace(whole, 2 if settings.gate else 1).formula
    return Activation(tuple(options.items()), settings.gate, formula)


@lru_cache(maxsize=256)
def keeping(activation: Activation) -> Trace:
    """The epilogue that gives the activation, and then its inputs."""
    return trace(lambda *x: (*replayed(activation.formula, x), *x), activation.inputs)


@lru_cache(maxsize=256)
def backward(
    activation: Activation, for_down: bool, for_weights: bool, for_bias: bool, is_rounded: bool
) -> Trace:
    """The epilogue of the backward pass's first product.

    It takes the unweighted gradient of the activation, the routing weight and the inputs. It gives
    the inputs' gradients, and then as asked the weighted activation, the routing weight's gradient
    and the bias's. So no expert's output need be kept, nor any activation, unless that `is_rounded`
    by quantizing. Then it is taken after the inputs.
    """

    def gradients(unweighted: Any, weight: Any, *rest: Any) -> tuple[Any, ...]:
        inputs = rest[: activation.inputs]
        (activated,) = rest[-1:] if is_rounded else replayed(activation.formula, inputs)
        found = pulled_back(activation.formula, inputs, [unweighted * weight])
        of_inputs = [np.zeros_like(unweighted) if x is None else x for x in found]
        return (
            *of_inputs,
            *[activated * weight] * for_down,
            *[(unweighted * activated).sum(-1)] * for_weights,
            *[x.sum(-2) for x in of_inputs] * for_bias,
        )

    return trace(gradients, 2 + activation.inputs + is_rounded)


WEIGHTED = trace(lambda zero, row, weight: zero + row * weight, 3)
WEIGHTED_SUM = trace(lambda zero, row, weight: (zero + row * weight).sum(-2), 3)
WEIGHTED_IF_CHOSEN = trace(
    lambda x, weight, expert, experts: np.where((expert >= 0) & (expert < experts), x * weight, 0),
    4,
)
