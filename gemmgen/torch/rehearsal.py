"""Runs the plain calls' own checks on stand-ins, for tensors that may have no memory or sizes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gemmgen.arrays import torch_private
from gemmgen.arrays.placeholder import Placeholder, outline_of
from gemmgen.calls.bind import bind
from gemmgen.model.errors import ArgumentError
from gemmgen.model.roles import ARGUMENTS
from gemmgen.torch.epilogues import trace_from
from gemmgen.torch.packing import mapped, packed, tensors_in, unpacked
from gemmgen.torch.picking import source_of

ShapeOf = Callable[[Tensor], Sequence[Any]]


def check(given: dict[str, Any], shape_of: ShapeOf) -> None:
    """Raises what `gemm`, or with offsets `gemm_ragged`, would for these arguments.

    A symbolic size is checked at its example, which adds no guard.
    """
    arrays, integers, reals, form = _described(given, shape_of, example_of)
    if None not in (*integers, *reals) and not any(None in x[0] for x in arrays):
        _result_types(arrays, integers, reals, form)


def reduced_type(given: dict[str, Any], factors: torch.dtype, output: int) -> torch.dtype:
    """The type of an output that the epilogue reduces."""
    if factors.is_floating_point:
        return torch.float64 if factors == torch.float64 else torch.float32
    described = _described(
        given, lambda x: x.shape, lambda x: 2 if (y := example_of(x)) is None else y
    )
    return _result_types(*described)[output]


def _described(given: dict[str, Any], shape_of: ShapeOf, example: Callable[[Any], Any]) -> Any:
    """The arguments, packed, with each tensor's shape and type in its place."""
    given, device = {**given}, source_of(given["a"]).device
    for name in given.keys() & ARGUMENTS:
        if "number" in ARGUMENTS[name].storages:
            given[name] = mapped(lambda x: x if shape_of(x) else _as_read(x), given[name])
        for x in tensors_in(given[name]):
            if x.device != device:
                raise ArgumentError(f"{name} is on {x.device}, but a is on {device}")
    tensors, *numbers, form = packed(given)
    arrays = tuple((tuple(map(example, shape_of(x))), x.dtype) for x in tensors)
    return arrays, *[tuple(map(example, x)) for x in numbers], form


def example_of(number: Any) -> Any:
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat))
    return torch_private.example_of(number) if is_symbolic else number


def number_like(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return 1j if dtype.is_complex else 1.0
    return True if dtype == torch.bool else 1


def _as_read(x: Tensor) -> Any:
    """The plain calls read a 0-d tensor on the host as a number."""
    return number_like(x.dtype) if x.is_cpu else x


@lru_cache(maxsize=256)
def _result_types(arrays: Any, *rest: Any) -> list[torch.dtype]:
    options = unpacked([Placeholder(*x) for x in arrays], *rest)
    options["epilogue"] = options.get("epilogue") and trace_from(options["epilogue"])
    given = {name: options.pop(name, None) for name in ("a", "b", "offsets", "c")}
    made = bind(
        "strided" if given["offsets"] is None else "ragged", given, options, dry=True
    ).result
    return [
        getattr(torch, outline_of(x)[1].value) for x in (made if type(made) is tuple else [made])
    ]
