"""The operator that runs a Stage in one pass over memory: the epilogue of a product of nothing."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gemmgen import api
from gemmgen.torch import settings, stages
from gemmgen.torch.packing import mapped, packed, unpacked
from gemmgen.torch.registry import define, direct_way, may_record
from gemmgen.torch.stages import Derived, Stage
from gemmgen.tracing.derivatives import replayed
from gemmgen.tracing.tracer import trace


def parts_of(x: Tensor, gate: str | None) -> tuple[Tensor, ...]:
    """Views of a tensor's gate and up columns, or with no gate the tensor alone."""
    if gate is None:
        return (x,)
    if gate == "halves":
        return tuple(x.split_with_sizes((x.shape[-1] // 2,) * 2, -1))
    return x[..., ::2], x[..., 1::2]


def applied(derived: Derived, offered: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """The result of a Stage, which has gradients of its own and rules for the transforms."""
    stage, arguments = derived.stage, [offered[i] for i in derived.places]
    if not may_record() and direct_way([x for x in arguments if isinstance(x, Tensor)]):
        return _computed(stage, arguments, dtype)
    return dispatched(stage, arguments, dtype)


def dispatched(stage: Stage, arguments: Sequence[Any], dtype: torch.dtype) -> Tensor:
    others = packed([settings.of_a_backward_pass(), *arguments[1:]])
    return operator(arguments[0], *others, stages.text_of(stage), dtype)


def given(first: Tensor, *rest: Any) -> tuple[Stage, list[Any], torch.dtype]:
    """The Stage, the arguments and the type that `dispatched` gave the operator."""
    *others, text, dtype = rest
    return stages.stage_from(text), [first, *unpacked(*others)[1:]], dtype


def shape_of(stage: Stage, first: Any, width: int) -> tuple[Any, ...]:
    """The shape of a value of that width."""
    shape, own = first.shape, stage.arguments[0]
    return shape if own == width else (*shape[:-1], shape[-1] // own * width)


def _unset(stage: Stage, arguments: Sequence[Any], dtype: torch.dtype) -> Tensor:
    return arguments[0].new_empty(shape_of(stage, arguments[0], stage.results[0]), dtype=dtype)


def _computed(stage: Stage, arguments: Sequence[Any], dtype: torch.dtype) -> Tensor:
    if may_record():
        arguments = mapped(Tensor.detach, arguments)
    result = _unset(stage, arguments, dtype)
    values, widths = [*arguments, result], (*stage.arguments, *stage.results)
    rows = result.shape[:-1]
    if len(rows) != 1 and all(x.shape[:-1] == rows for x in values if isinstance(x, Tensor)):
        values = mapped(lambda x: x.reshape(rows.numel(), x.shape[-1:].numel()), values)
    parts = [
        part
        for x, width in zip(values, widths, strict=True)
        for part in (parts_of(x, stage.gate) if width == 2 else (x,))
    ]
    extras, out = tuple(parts[: -widths[-1]]), tuple(parts[-widths[-1] :])
    *rows, columns = out[0].shape
    factors = result.new_empty(*rows, 0), result.new_empty(0, columns)
    api.gemm(*factors, out=out, epilogue=_epilogue(stage, len(extras)), extras=extras)
    return result


def _as_recorded(*arguments: Any) -> Tensor:
    with settings.holding(unpacked(*arguments[1:-2])[0]):
        return _computed(*given(*arguments))


@lru_cache(maxsize=1024)
def _epilogue(stage: Stage, extras: int) -> Any:
    def epilogue(zero: Any, *values: Any) -> tuple[Any, ...]:
        # An epilogue must use its product. Unlike a sum, this keeps the sign of a zero.
        first, *others = replayed(stage.formula, values)
        return first - zero, *others

    return trace(epilogue, 1 + extras)


operator = define(
    "_elementwise(Tensor first, Tensor?[] tensors, SymInt[] integers, float[] reals, str form,"
    " str stage, ScalarType dtype) -> Tensor",
    _as_recorded,
    lambda *arguments: _unset(*given(*arguments)),
)
