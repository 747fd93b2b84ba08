"""Elementwise work on whole tensors, as plain data, and the work that gives its derivatives."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from gemmgen.model.formula import ARGUMENT, Formula, Kind
from gemmgen.torch.epilogues import trace_from
from gemmgen.tracing.derivatives import formula_of, pulled_back, replayed
from gemmgen.tracing.tracer import trace

_cached = lru_cache(maxsize=1024)
Kinds = tuple[Kind, ...]
"""The kind of each of a Stage's arguments, where any is complex. Otherwise it is empty."""


class Stage(Struct, frozen=True, cache_hash=True):
    """A formula on tensors and numbers. The first is a tensor, and the others broadcast against it.

    Each argument and each result has a width: 1 for a tensor, 0 for a number, and 2 for a tensor
    whose columns are a gate's and an up's, which are two of the formula's values.
    """

    formula: Formula
    arguments: tuple[int, ...]
    results: tuple[int, ...]
    gate: str | None


class Derived(NamedTuple):
    """A Stage with one result, and which of the values that it was offered it takes."""

    stage: Stage
    places: tuple[int, ...]

    @property
    def is_a_copy(self) -> bool:
        return len(self.stage.formula.steps) == len(self.places) == self.stage.results[0] == 1


text_of: Callable[[Stage], str] = _cached(lambda stage: msgspec.json.encode(stage).decode())
stage_from: Callable[[str], Stage] = _cached(partial(msgspec.json.decode, type=Stage))


@_cached
def after_product(
    activation: str | None,
    gate: str | None,
    epilogue: str | None = None,
    extras: tuple[int, ...] = (),
    scales: tuple[int | None, ...] = (None,),
    tail: str = "",
) -> Stage:
    """What a kernel does to its sums, before any reduction.

    It takes those, then `extras` of these widths, and then each result's scale, unless its width is
    None. With a `tail`, it also takes whether an element lies before the last offset. Past that the
    results are zero, but for a tail of "c" the first is what the sums are there.
    """

    def finished(sums: list[Any], *others: list[Any]) -> list[Any]:
        given = iter([x for (x,) in others])
        values = replayed(formula_of(activation), sums) if activation else sums
        if epilogue:
            values = replayed(trace_from(epilogue).formula, values + [next(given) for _ in extras])
        values = [x if y is None else x * next(given) for x, y in zip(values, scales, strict=True)]
        if tail:
            is_live, first = next(given), sums[0] if tail == "c" else 0.0
            values = [np.where(is_live, x, 0.0 if i else first) for i, x in enumerate(values)]
        return values

    widths = (2 if gate else 1, *extras, *[x for x in scales if x is not None], *[1] * bool(tail))
    return Stage(_traced(finished, widths), widths, (1,) * len(scales), gate)


@_cached
def one_result(stage: Stage, result: int) -> Derived:
    def chosen(*arguments: list[Any]) -> list[Any]:
        return _grouped(replayed(stage.formula, _flat(arguments)), stage.results)[result]

    return _derived(chosen, stage.arguments, stage.gate)


@_cached
def backwards(stage: Stage, given: tuple[int, ...], wanted: int, kinds: Kinds) -> Derived | None:
    """The gradient of one argument, or None if it has none.

    It is offered the gradients of the `given` results, and then the arguments.
    """
    flows: list[Any] = []

    def gradient(*values: list[Any]) -> list[Any]:
        known = dict(zip(given, values, strict=False))
        gradients = [known.get(i, [None] * width) for i, width in enumerate(stage.results)]
        found = _pulled_back(stage, values[len(given) :], _flat(gradients), kinds)[wanted]
        flows.extend(x for x in found if x is not None)
        return [0.0 if x is None else x for x in found]

    widths = (*[stage.results[i] for i in given], *stage.arguments)
    derived = _derived(gradient, widths, stage.gate)
    return derived if flows else None


@_cached
def read_backwards(stage: Stage, wanted: tuple[int, ...], kinds: Kinds) -> frozenset[int]:
    """The arguments that the gradients of the `wanted` ones are computed from."""
    results = tuple(range(len(stage.results)))
    each = filter(None, [backwards(stage, results, x, kinds) for x in wanted])
    return frozenset(x - len(results) for one in each for x in one.places if x >= len(results))


@_cached
def forwards(stage: Stage, given: tuple[int, ...], kinds: Kinds) -> Derived:
    """The tangent of a Stage's one result.

    It is offered the tangents of the `given` arguments, and then the arguments. The gradients are
    linear in the result's, so pulling the tangents back through them pushes those forwards.
    """
    (width,), count = stage.results, len(given)

    def gradients(gradient: list[Any], *arguments: list[Any]) -> list[Any]:
        found = _pulled_back(stage, arguments, gradient, kinds)
        return [0.0 if x is None else x for i in given for x in found[i]]

    formula = _traced(gradients, (width, *stage.arguments))

    def tangent(*values: list[Any]) -> list[Any]:
        tangents, arguments = _flat(values[:count]), _flat(values[count:])
        # No value of the result's gradient is read.
        inputs, fixed = tangents[:1] * width + arguments, range(width, width + len(arguments))
        all_kinds = (Kind.COMPLEX, *kinds) if kinds else ()
        found = pulled_back(formula, inputs, tangents, numbers=fixed, kinds=all_kinds)
        return [0.0 if x is None else x for x in found[:width]]

    widths = (*[stage.arguments[i] for i in given], *stage.arguments)
    return _derived(tangent, widths, stage.gate)


def _pulled_back(
    stage: Stage, arguments: Sequence[list[Any]], gradients: list[Any], kinds: Kinds
) -> list[list[Any]]:
    places = _grouped(range(_count(stage.arguments)), stage.arguments)
    numbers = [x[0] for x, width in zip(places, stage.arguments, strict=True) if not width]
    found = pulled_back(stage.formula, _flat(arguments), gradients, numbers=numbers, kinds=kinds)
    return _grouped(found, stage.arguments)


def _derived(
    function: Callable[..., list[Any]], widths: Sequence[int], gate: str | None
) -> Derived:
    """A function's Stage, which takes only what it reads, and the first argument for its shape."""
    formula, groups = _traced(function, widths), _grouped(range(_count(widths)), widths)
    read = {0, *(int(x.text) for x in formula.steps if x.function == ARGUMENT)}
    places = tuple(i for i, group in enumerate(groups) if read.intersection(group))
    moved = {str(old): str(new) for new, old in enumerate(_flat([groups[i] for i in places]))}
    steps = (x._replace(text=moved[x.text]) if x.function == ARGUMENT else x for x in formula.steps)
    formula = Formula(tuple(steps), formula.results)
    kept = tuple(widths[i] for i in places)
    return Derived(Stage(formula, kept, (len(formula.results),), gate), places)


def _traced(function: Callable[..., list[Any]], widths: Sequence[int]) -> Formula:
    """The Formula of a function that takes a list of values for each argument."""
    return trace(lambda *x: tuple(function(*_grouped(x, widths))), _count(widths)).formula


def _count(widths: Sequence[int]) -> int:
    return sum(x or 1 for x in widths)


def _grouped(values: Sequence[Any], widths: Sequence[int]) -> list[list[Any]]:
    ends = accumulate(x or 1 for x in widths)
    return [[*values[end - (x or 1) : end]] for x, end in zip(widths, ends, strict=True)]


def _flat(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return [x for group in groups for x in group]
