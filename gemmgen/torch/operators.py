"""torch.ops.gemmgen: what each operator computes, its fake-tensor rule, and its autocast.

They are registered by hand, since torch.library.custom_op adds more host time than a call takes.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gemmgen import api
from gemmgen.arrays.array import parse_dtype
from gemmgen.calls import shapes
from gemmgen.calls.options import settings_of
from gemmgen.calls.types import output_types
from gemmgen.tracing.activations import ACTIVATIONS, GATED
from gemmgen.tracing.slopes import GRADIENTS
from gemmgen.tracing.tracer import trace

library = torch.library.Library("gemmgen", "DEF")

_OPTIONS = "Tensor? bias, str? activation, str? gate, Scalar alpha, ScalarType? out_dtype"
_PLAIN = (Tensor, torch.nn.Parameter)
_BODIES: dict[Any, Callable[..., Any]] = {}


def _product(*arguments: Any) -> Tensor:
    *tensors, bias, activation, gate, alpha, dtype = arguments
    call: Callable[..., Tensor] = api.gemm_ragged if len(tensors) == 3 else api.gemm
    return call(*tensors, bias=bias, activation=activation, gate=gate, alpha=alpha, out_dtype=dtype)


def _unset_product(*arguments: Any) -> Tensor:
    *tensors, _, activation, _, _, dtype = arguments
    return _unset(tensors, 2 if activation in GATED else 1, dtype)


def _keeping(a: Tensor, b: Tensor, offsets: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    """The result and the activation's input, from one kernel."""
    bias, activation, gate, alpha, _ = options
    gate, epilogue = _keeping_epilogue(activation, gate)
    tensors = (a, b) if offsets is None else (a, b, offsets)
    sizes = [tuple(x.shape) for x in tensors]
    product = (shapes.strided_result if offsets is None else shapes.ragged_result)(*sizes)
    if gate:
        shapes.after_gate(product, sizes[1])
    result, before = _unset_keeping(a, b, offsets, *options)
    call: Callable[..., Any] = api.gemm if offsets is None else api.gemm_ragged
    out = result, *parts_of(before, gate)
    call(*tensors, out=out, bias=bias, alpha=alpha, gate=gate, epilogue=epilogue)
    return result, before


def _unset_keeping(
    a: Tensor, b: Tensor, offsets: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    tensors = (a, b) if offsets is None else (a, b, offsets)
    return _unset_product(*tensors, *options), _unset(tensors, 1, options[-1])


@cache
def _keeping_epilogue(activation: str, gate: str | None) -> tuple[str | None, Any]:
    order = settings_of({"activation": activation, "gate": gate}).gate
    return order, trace(lambda *x: (ACTIVATIONS[activation](*x), *x), 2 if order else 1)


def _activation_gradient(
    gradient: Tensor, before: Tensor, activation: str, gate: str | None
) -> Tensor:
    """One pass over memory: the epilogue of a product with nothing to sum."""
    result, rows, columns = (
        before.new_empty(before.shape),
        before.shape[:-1].numel(),
        gradient.shape[-1:].numel(),
    )
    whole = rows, before.shape[-1:].numel()
    api.gemm(
        result.new_empty(rows, 0),
        result.new_empty(0, columns),
        out=parts_of(result.view(whole), gate),
        epilogue=_gradient_epilogue(activation),
        extras=(gradient.reshape(rows, columns), *parts_of(before.reshape(whole), gate)),
    )
    return result


@cache
def _gradient_epilogue(activation: str) -> Any:
    def epilogue(zero: Any, gradient: Any, *inputs: Any) -> tuple[Any, ...]:
        return GRADIENTS[activation](zero + gradient, *inputs)

    return trace(epilogue, 4 if activation in GATED else 3)


def parts_of(before: Tensor, gate: str | None) -> tuple[Tensor, ...]:
    """An activation's inputs."""
    if gate is None:
        return (before,)
    half = before.shape[-1] // 2
    return (
        (before[..., :half], before[..., half:])
        if gate == "halves"
        else (before[..., ::2], before[..., 1::2])
    )


def _unset(tensors: Sequence[Tensor], narrowing: int, dtype: torch.dtype | None) -> Tensor:
    """Sizes may be symbolic, so nothing here tests one."""
    a, b, *offsets = tensors
    if offsets:
        batch = offsets[0].shape if a.dim() == b.dim() else ()
    else:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = *batch, *a.shape[-2:-1], *[x // narrowing for x in b.shape[1:][-1:]]
    return a.new_empty(shape, dtype=dtype or _default_type(a.dtype))


@cache
def _default_type(factors: torch.dtype) -> torch.dtype:
    return getattr(torch, output_types(parse_dtype("a", factors))[0].value)


def _autocast(operator: Callable[..., Tensor], device: str, *arguments: Any) -> Tensor:
    """As for torch.matmul, but the bias keeps its precision, since it joins float32 sums."""
    low, eligible = torch.get_autocast_dtype(device), (torch.float32, torch.float16, torch.bfloat16)
    factors = [x.to(low) if x.dtype in eligible else x for x in arguments[:2]]
    with torch.autocast(device, enabled=False):
        return operator(*factors, *arguments[2:])


def unrecorded(operator: Any, *arguments: Any) -> Any:
    """Calls one below autograd. Unless something watches it, that needs no dispatcher."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if torch._C._len_torch_dispatch_stack() or any(
        type(x) not in _PLAIN or x.is_meta for x in tensors
    ):
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)
    return _BODIES[operator](*arguments)


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmgen::{name}", fake, lib=library)
    operator = getattr(torch.ops.gemmgen, name).default
    _BODIES[operator] = real
    return operator


gemm = _define(f"gemm(Tensor a, Tensor b, {_OPTIONS}) -> Tensor", _product, _unset_product)
gemm_ragged = _define(
    f"gemm_ragged(Tensor a, Tensor b, Tensor offsets, {_OPTIONS}) -> Tensor",
    _product,
    _unset_product,
)
keeping = _define(
    f"_keeping(Tensor a, Tensor b, Tensor? offsets, {_OPTIONS}) -> (Tensor, Tensor)",
    _keeping,
    _unset_keeping,
)
activation_gradient = _define(
    "_activation_gradient(Tensor gradient, Tensor before, str activation, str? gate) -> Tensor",
    _activation_gradient,
    lambda gradient, before, activation, gate: before.new_empty(before.shape),
)
for _operator in (gemm, gemm_ragged):
    for _device in ("cpu", "cuda"):
        library.impl(
            _operator, partial(_autocast, _operator, _device), f"Autocast{_device.upper()}"
        )
