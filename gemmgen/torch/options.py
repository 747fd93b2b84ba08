"""Reads the functions' arguments as a Product. Dynamo traces all of this."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from gemmgen.arrays import torch_private
from gemmgen.arrays.array import parse_dtype
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.calls.options import SUBSCRIPTS, Options, settings_of
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.formula import Index
from gemmgen.torch.epilogues import text_of, trace_from
from gemmgen.torch.formats import arrays_of
from gemmgen.torch.packing import NUMBERS, TENSORS
from gemmgen.torch.picking import is_quantized, source_of, with_source
from gemmgen.torch.product import Product

_WRAPPED = Taken, Quantized
_ARRAYS = (*TENSORS, *_WRAPPED)
_NAMES = tuple(Options.__annotations__)
_ONLY_PLAIN = {
    "out": "the result is a new tensor",
    "counts": "the result is a new tensor",
    "stream": "use torch.cuda.stream",
}


def product_of(given: tuple[Any, ...], c: Any, options: dict[str, Any]) -> Product:
    """The Product of a function's checked arguments. `given` has its first fields."""
    a, b, offsets, bias, activation, gate, alpha, out_dtype = given
    if activation is not None or gate is not None:
        check_names(activation, gate)
    if (
        c is None
        and not options
        and isinstance(a, TENSORS)
        and isinstance(b, TENSORS)
        and (bias is None or isinstance(bias, TENSORS))
        and isinstance(alpha, NUMBERS)
        and (out_dtype is None or isinstance(out_dtype, torch.dtype))
    ):
        return Product(*given)
    more = _without_defaults(options)
    if c is not None:
        more["c"] = _array("c", c)
    if offsets is not None and isinstance(bias, (list, tuple)) and len(bias):
        bias = torch.stack([tensor("bias", x) for x in bias])
    a, b, bias = _factor("a", a), _factor("b", b), None if bias is None else _array("bias", bias)
    if _is_set("conj_a", more.pop("conj_a", False)):
        a = with_source(a, source_of(a).conj())
    if _is_set("conj_b", more.pop("conj_b", False)):
        b = with_source(b, source_of(b).conj())
    for name in ("beta", "scale_a", "scale_b"):
        if name in more:
            more[name] = _value(name, more[name])
    out_dtype = _read_the_ending(more, sums_taken(activation, gate), out_dtype)
    compute, alpha = more.pop("compute", "strict"), _value("alpha", alpha)
    if not isinstance(compute, str):
        raise ArgumentTypeError(f"compute is {compute!r}; it must be 'strict' or 'tf32'")
    if "segments" in more:
        tensor("segments", more["segments"])
    if "config" in more:
        more["config"] = config_text(more["config"])
    if "max_workspace" in more:
        more["max_workspace"] = _value("max_workspace", more["max_workspace"])
    if _is_set("check", more.pop("check", False)):
        more["check"] = True
    if batch_axis := more.pop("batch_axis", 0):
        a, b = _with_batch_first(a, b, offsets, more, batch_axis)
    is_wrapped = any(isinstance(x, _WRAPPED) for x in (a, b, bias))
    is_simple = len(more) == 0 and not is_wrapped and isinstance(alpha, NUMBERS)
    own = a, b, offsets, bias, activation, gate, alpha, out_dtype, compute
    return Product(*own, None if is_simple else more)  # type: ignore[arg-type]


def check_names(activation: Any, gate: Any) -> None:
    for name, value in (("activation", activation), ("gate", gate)):
        if value is not None and not isinstance(value, str):
            raise ArgumentTypeError(f"{name} is {value!r}; it must be a name, or None")


def sums_taken(activation: Any, gate: Any) -> int:
    """How many arguments an epilogue takes before its extras: gate and up, or one value."""
    return 2 if gate and not activation else 1


def constant(name: str, describe: Callable[..., Any], *arguments: Any) -> Any:
    """`describe(*arguments)`, which Dynamo need not be able to trace."""
    if is_dynamo_compiling():
        return torch_private.while_compiling(name, describe, *arguments)
    return describe(*arguments)


def tensor(name: str, value: Any) -> Any:
    if not isinstance(value, TENSORS):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    return value


def dtype_of(given: Any, name: str = "out_dtype") -> Any:
    if given is None or isinstance(given, torch.dtype):
        return given
    return getattr(torch, constant(name, _type_name, name, given))


def config_text(config: Any) -> Any:
    return config if isinstance(config, str) else constant("config", _config_text, config)


def outputs_of(text: str) -> int:
    """The length of the tuple that an epilogue returns, or 0 for a lone value."""
    formula, returns_tuple = trace_from(text)
    return len(formula.results) * returns_tuple


def _type_name(name: str, given: Any) -> str:
    return parse_dtype(name, given).value


def _config_text(config: Any) -> str | None:
    return settings_of({"config": config}).config


def _without_defaults(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name in _ONLY_PLAIN and value is not None:
            raise ArgumentTypeError(
                f"{name} is given, which only the plain calls take; {_ONLY_PLAIN[name]}"
            )
        if name not in _NAMES and name not in _ONLY_PLAIN and name != SUBSCRIPTS:
            known = ", ".join([x for x in _NAMES if x not in _ONLY_PLAIN])
            raise ArgumentTypeError(f"{name} is not an option; the options are {known}")
    return {name: x for name, x in options.items() if x is not None}


def check_parts(name: str, x: Quantized) -> None:
    for part, array in zip(("values", "scales", "zeros"), arrays_of(x), strict=True):
        if array is not None:
            tensor(f"{name}.{part}", array)


def _factor(name: str, value: Any) -> Any:
    whole = value
    if isinstance(value, Taken):
        whole = value.source
        tensor(f"{name}'s index", value.index)
    if isinstance(whole, Quantized):
        check_parts(name, whole)
    else:
        tensor(name, whole)
    return value


def _array(name: str, value: Any) -> Any:
    if is_quantized(value):
        raise ArgumentTypeError(f"{name} is Quantized, which only a factor can be")
    return _factor(name, value)


def _value(name: str, value: Any) -> Any:
    """The value of an option that may be a number or an array, checked."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, NUMBERS):
        return value
    if not isinstance(value, _ARRAYS):
        raise ArgumentTypeError(
            f"{name} is a {type(value).__name__}; it must be a number or a tensor"
        )
    return _array(name, value)


def _is_set(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be True or False")
    return bool(value)


def _read_the_ending(more: dict[str, Any], sums: int, out_dtype: Any) -> Any:
    """Checks the epilogue and what has an entry for each extra or output. Returns a lone type."""
    extras, outputs = more.pop("extras", ()), 0
    if not isinstance(extras, (tuple, list)):
        raise ArgumentTypeError(f"extras is a {type(extras).__name__}; it must be a tuple")
    if len(extras):
        each = enumerate(extras)
        more["extras"] = tuple(
            [x if isinstance(x, Index) else _value(f"extras[{i}]", x) for i, x in each]
        )
    if "epilogue" in more:
        more["epilogue"] = text_of(more["epilogue"], sums + len(extras))
        outputs = constant("epilogue", outputs_of, more["epilogue"])
    if not outputs:
        if "scale_d" in more:
            more["scale_d"] = _value("scale_d", more["scale_d"])
        return dtype_of(out_dtype)
    more["out_dtype"] = tuple([dtype_of(x) for x in for_each("out_dtype", out_dtype, outputs)])
    if "scale_d" in more:
        scales = for_each("scale_d", more["scale_d"], outputs)
        more["scale_d"] = tuple([None if x is None else _value("scale_d", x) for x in scales])
    return None


def for_each(name: str, given: Any, outputs: int) -> tuple[Any, ...]:
    """The values of an option that has one for each of several outputs."""
    if given is not None and (not isinstance(given, tuple) or len(given) != outputs):
        shown = f"tuple of {len(given)}" if isinstance(given, tuple) else type(given).__name__
        raise ArgumentError(
            f"{name} is a {shown}, but epilogue returns a tuple of {outputs}; it must be one too"
        )
    return (None,) * outputs if given is None else given


def _with_batch_first(a: Any, b: Any, offsets: Any, more: dict[str, Any], axis: Any) -> Any:
    if axis != -1 or offsets is not None:
        rule = "it must be 0 or -1" if offsets is None else "only gemm takes another than 0"
        raise ArgumentError(f"batch_axis is {axis!r}; {rule}")
    for name, x in (("a", a), ("b", b), ("c", more.get("c"))):
        if is_quantized(x):
            raise ArgumentError(
                f"{name} is Quantized, so its batch comes first, and batch_axis is 0"
            )
        if x is not None and len(x.shape) != 3:
            raise ArgumentError(
                f"{name} has shape {tuple(x.shape)}; with batch_axis=-1 it must be 3-D"
            )
    more["batch_axis"] = -1
    if "c" in more:
        more["c"] = last_axis_first(more["c"])
    if "extras" in more:
        more["extras"] = tuple([last_axis_first(x) for x in more["extras"]])
    return last_axis_first(a), last_axis_first(b)


def last_axis_first(x: Any) -> Any:
    if not isinstance(x, _ARRAYS) or len(x.shape) == 0:
        return x
    missing = max(0, 3 - len(x.shape))
    moved = source_of(x)[(None,) * missing].movedim(-1, 0)
    if isinstance(x, Taken):
        return Taken(moved, x.index, (x.axis + missing + 1) % moved.dim())
    return moved
