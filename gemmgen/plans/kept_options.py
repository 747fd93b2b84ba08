"""The options that a plan keeps for the calls that leave them out."""

from collections.abc import Mapping
from typing import Any

from gemmgen.model.formula import Index
from gemmgen.model.spec import numbered
from gemmgen.plans.outline import Outline
from gemmgen.tracing.tracer import Trace


def fixed_options(planned: Outline) -> dict[str, Any]:
    """Those that no call may change."""
    sketch = planned.sketch
    activation, gate, formula, extras, (conj_a, conj_b), compute = sketch.arithmetic
    arguments = (2 if gate and not activation else 1) + len(extras)
    return {
        "activation": activation,
        "gate": gate,
        "epilogue": formula and Trace(formula, arguments, sketch.returns_tuple),
        "conj_a": conj_a,
        "conj_b": conj_b,
        "batch_axis": sketch.batch_axis,
        "compute": compute,
        "config": sketch.config,
        "max_workspace": sketch.max_workspace,
    }


def kept_options(planned: Outline) -> dict[str, Any]:
    """All that hold no array."""
    spec, numbers = planned.problem.spec, {x: y.value for x, y in planned.sketch.numbers.items()}
    options = fixed_options(planned) | {"stream": planned.stream, "check": planned.check}
    options |= {x: numbers[x] for x in ("alpha", "beta", "scale_a", "scale_b") if x in numbers}
    extras = [Index.__members__.get(name, numbers.get(name)) for name in spec.extras]
    options["extras"] = None if None in extras else tuple(extras)
    scales = [numbers.get(numbered("scale_d", i)) for i in range(len(spec.outputs))]
    for name, each in (("scale_d", scales), ("out_dtype", [x.dtype for x in spec.outputs])):
        options[name] = tuple(each) if planned.sketch.returns_tuple else each[0]
    return options


def with_given(kept: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {**kept, **{name: _like(kept.get(name), x) for name, x in given.items()}}


def _like(kept: Any, given: Any) -> Any:
    """An integer in place of a float, or a bool in place of either, needs no other kernel."""
    if type(kept) is type(given) is tuple and len(kept) == len(given):
        return tuple(map(_like, kept, given))
    if type(kept) is int and type(given) is bool:
        return int(given)
    is_small_integer = isinstance(given, int) and abs(given) < 2**63
    return float(given) if isinstance(kept, float) and is_small_integer else given
