"""The options that a plan keeps for the calls that leave them out."""

from collections.abc import Mapping
from typing import Any

from gemmgen.calls.options import Settings
from gemmgen.model.formula import Index
from gemmgen.model.spec import Spec, numbered


def kept_options(spec: Spec, settings: Settings, numbers: Mapping[str, complex]) -> dict[str, Any]:
    """Those that hold no array."""
    options = settings._asdict()
    del options["out_dtypes"]
    options |= {x: numbers[x] for x in ("alpha", "beta", "scale_a", "scale_b") if x in numbers}
    extras = [Index.__members__.get(name, numbers.get(name)) for name in spec.extras]
    options["extras"] = None if None in extras else tuple(extras)
    is_tuple = settings.epilogue and settings.epilogue.returns_tuple
    scales = [numbers.get(numbered("scale_d", i)) for i in range(len(spec.outputs))]
    for name, each in (("scale_d", scales), ("out_dtype", [x.dtype for x in spec.outputs])):
        options[name] = tuple(each) if is_tuple else each[0]
    return options


def with_given(kept: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    return {**kept, **{name: _like(kept.get(name), x) for name, x in given.items()}}


def _like(kept: Any, given: Any) -> Any:
    """An integer in place of a float needs no other kernel."""
    if isinstance(kept, tuple) and isinstance(given, tuple) and len(kept) == len(given):
        return tuple(map(_like, kept, given))
    is_small_integer = isinstance(given, int) and abs(given) < 2**63
    return float(given) if isinstance(kept, float) and is_small_integer else given
