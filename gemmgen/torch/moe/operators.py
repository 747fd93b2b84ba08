"""The operators that carry the passes of `experts` through autograd and compilers."""

from ast import literal_eval
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.torch_library import has_tangent
from gemmgen.arrays.torch_private import apply_at_this_level, may_have_tangents
from gemmgen.model.errors import UnsupportedError
from gemmgen.torch import settings
from gemmgen.torch.batching import entry_of
from gemmgen.torch.formats import arrays_of, assembled, format_of
from gemmgen.torch.moe import passes
from gemmgen.torch.moe.epilogues import Activation, activation_of
from gemmgen.torch.moe.passes import Kept, Layer
from gemmgen.torch.moe.routing import Routes
from gemmgen.torch.registry import below_autograd, define, library, needs_history

# Quantized weights have their codes as `up` and `down`.
_TENSORS = (
    "Tensor x, Tensor ids, Tensor weights, Tensor up, Tensor down, Tensor? up_bias,"
    " Tensor? down_bias, Tensor? up_scale, Tensor? down_scale, Tensor? up_scales,"
    " Tensor? up_zeros, Tensor? down_scales, Tensor? down_zeros"
)
# One text holds the rest, since PyTorch's time for a call grows as the square of its arguments.
_COMMON = f"{_TENSORS}, str form"
_TENSOR_COUNT, _COMMON_COUNT = (x.count(",") + 1 for x in (_TENSORS, _COMMON))
_options_in = lru_cache(maxsize=256)(literal_eval)


def result_of(layer: Layer, function: Sequence[str | None], keeps: bool) -> Tensor:
    """Calls the forward operator. Dynamo traces this.

    The `function` has the arguments of `activation_of`.
    """
    tensors, formats = apart(layer[:-1])
    options = *formats, layer.quantizes, *function, settings.now()
    return _forward(*tensors, ",".join([repr(x) for x in options]), keeps)[0]


def apart(operands: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[str | None, ...]]:
    """A Layer's operands as `_TENSORS` has them, and the formats of its weights."""
    x, ids, weights, up, down, *terms = operands
    (up, *up_parts, up_format), (down, *down_parts, down_format) = _parts(up), _parts(down)
    return (x, ids, weights, up, down, *terms, *up_parts, *down_parts), (up_format, down_format)


def _parts(x: Any) -> tuple[Any, ...]:
    return (*arrays_of(x), format_of(x)) if isinstance(x, Quantized) else (x, None, None, None)


def joined(tensors: Sequence[Any], formats: Sequence[str | None], quantizes: bool) -> Layer:
    """The Layer that `apart` took apart."""
    x, ids, weights, up, down, *terms = tensors[: len(Layer._fields) - 1]
    up = assembled(up, tensors[-4], tensors[-3], formats[0]) if formats[0] else up
    down = assembled(down, tensors[-2], tensors[-1], formats[1]) if formats[1] else down
    return Layer._make((x, ids, weights, up, down, *terms, quantizes))


def _read(arguments: Sequence[Any]) -> tuple[Layer, Activation, str]:
    """The layer, its activation and the settings' text, from what `result_of` gave an operator."""
    up_format, down_format, quantizes, *function, held = _options_in(arguments[_TENSOR_COUNT])
    layer = joined(arguments[:_TENSOR_COUNT], (up_format, down_format), quantizes)
    return layer, activation_of(*function), held


def _forward_body(*arguments: Any) -> tuple[Tensor, ...]:
    (layer, activation, held), keeps = _read(arguments), arguments[-1]
    with settings.holding(held), torch.no_grad():
        if not keeps:
            return passes.inferred(layer, activation), *_nothing_kept(layer)
        result, kept = passes.forward(layer, activation)
        return result, *kept


def _nothing_kept(layer: Layer) -> Kept:
    return Kept.of(layer.x.new_empty(0), layer.ids.new_empty(0, dtype=torch.int32), None)


def _unset_forward(*arguments: Any) -> tuple[Tensor, ...]:
    layer, keeps = _read(arguments)[0], arguments[-1]
    x, ids, _, up, *_ = layer
    if not keeps:
        return x.new_empty(x.shape), *_nothing_kept(layer)
    inputs, memory = x.new_empty(ids.numel(), up.shape[1]), Routes.memory_for(ids, up.shape[0])
    return x.new_empty(x.shape), *Kept.of(inputs, memory, layer.unset_hidden(ids.numel()))


def _backward_body(*arguments: Any) -> list[Tensor]:
    (layer, activation, held), (*kept, gradient, needed) = (
        _read(arguments),
        arguments[_COMMON_COUNT:],
    )
    with settings.holding(held), torch.no_grad():
        found = passes.backward(layer, activation, Kept(*kept), gradient, {*needed.split()})
    return [found[name] for name in needed.split()]


def _unset_backward(*arguments: Any) -> list[Tensor]:
    layer = _read(arguments)[0]
    tensors = {name: getattr(layer, name) for name in arguments[-1].split()}
    return [
        torch.empty_like(x) if name in ("up", "down") else x.new_empty(x.shape)
        for name, x in tensors.items()
    ]


class _Forward(torch.autograd.Function):
    """The node of a layer. A list hides its results from autograd."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *arguments: Any) -> Tensor:
        ctx.form, ctx.keeps = arguments[_TENSOR_COUNT:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments[:_TENSOR_COUNT], *results[1:])
        return results[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        common, kept = (*saved[:_TENSOR_COUNT], ctx.form), saved[_TENSOR_COUNT:]
        names = Layer._fields[: Layer._fields.index("up_scale")]
        asked = zip(names, ctx.needs_input_grad[1:], strict=False)
        needed, found = [name for name, is_asked in asked if is_asked], {}
        if gradient is not None:
            if not ctx.keeps:
                # A graph that was recorded with gradients off may be run with them on.
                with torch.no_grad():
                    _, *kept = _forward(*common, True)
            each = _backward(*common, *kept, gradient, " ".join(needed))
            found = dict(zip(needed, each, strict=True))
        return None, *map(found.get, names), *[None] * (_COMMON_COUNT + 1 - len(names))


class _Backward(torch.autograd.Function):
    """The node of a layer's gradients, which keeps a second derivative from passing for zero."""

    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise UnsupportedError("experts has no second derivative; build the layer from gemm_ragged")


def _with_history(operator: Any, keys: Any, *arguments: Any) -> Any:
    """An operator's Autograd kernel."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    refuse_tangents(tensors)
    results = below_autograd(operator, keys, *arguments)
    if not needs_history(*tensors):
        return results
    if operator is _backward:
        return [*apply_at_this_level(_Backward, [*results], *arguments)]
    return apply_at_this_level(_Forward, [*results], *arguments), *results[1:]


def refuse_tangents(tensors: Sequence[Tensor]) -> None:
    if may_have_tangents() and any(map(has_tangent, tensors)):
        raise UnsupportedError("an input has a forward-mode gradient, which experts would lose")


def _one_by_one(operator: Any, info: Any, axes: Any, *arguments: Any) -> Any:
    """An operator's rule for vmap."""

    def entry(i: int) -> Any:
        pairs = zip(arguments, axes, strict=True)
        return operator(*[x if axis is None else entry_of(x, axis, i) for x, axis in pairs])

    entries = [entry(i) for i in range(max(info.batch_size, 1))]
    stacks = (torch.stack(x)[: info.batch_size] for x in zip(*entries, strict=True))
    return type(entries[0])(stacks), 0


def _flops(*arguments: Any, out_val: Any = None) -> Any:
    """The FLOPs of the forward pass. Dropped choices count too."""
    x, ids, _, up, down, *_ = _read(arguments)[0]
    return 2 * ids.numel() * x.shape[1] * (up.shape[1] + down.shape[2])


def _backward_flops(*arguments: Any, out_val: Any = None) -> Any:
    (x, ids, _, up, down, *_), needed = _read(arguments)[0], arguments[-1].split()
    of_down, of_up = 1 + ("down" in needed), ("x" in needed) + ("up" in needed)
    return 2 * ids.numel() * x.shape[1] * (down.shape[2] * of_down + up.shape[1] * of_up)


_KEPT = ", ".join(f"Tensor {name}" for name in Kept._fields)
_forward = define(
    f"experts({_COMMON}, bool keeps) -> (Tensor{', Tensor' * len(Kept._fields)})",
    _forward_body,
    _unset_forward,
)
_backward = define(
    f"_experts_backward({_COMMON}, {_KEPT}, Tensor gradient, str needed) -> Tensor[]",
    _backward_body,
    _unset_backward,
)
for _operator in (_forward, _backward):
    library.impl(_operator, partial(_with_history, _operator), "Autograd", with_keyset=True)
    torch.library.register_vmap(_operator, partial(_one_by_one, _operator), lib=library)
register_flop_formula(torch.ops.gemmgen.experts, get_raw=True)(_flops)
register_flop_formula(torch.ops.gemmgen._experts_backward, get_raw=True)(_backward_flops)
