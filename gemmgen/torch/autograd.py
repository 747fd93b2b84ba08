"""The products' Autograd kernels, which give a result its history."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmgen.arrays import torch_private
from gemmgen.arrays.torch_private import apply_at_this_level
from gemmgen.model.errors import ArgumentTypeError
from gemmgen.torch import gradients, operators
from gemmgen.torch.endings import Ending
from gemmgen.torch.operators import computed_below_autograd
from gemmgen.torch.packing import tensors_in
from gemmgen.torch.picking import is_quantized, source_of, with_source
from gemmgen.torch.product import Product, ragged
from gemmgen.torch.registry import autocast_device, direct_way, library, needs_history
from gemmgen.torch.saving import as_configured, save, saved
from gemmgen.torch.warm.routines import Routine

_MULTIPLIERS = ("alpha", "beta", "scale_a", "scale_b", "scale_d")
_direct = Routine()


def register() -> None:
    kernels: dict[Any, Callable[..., Any]] = {
        **{x: partial(_from_the_dispatcher, form) for x, form in operators.PRODUCTS.items()},
        operators.several: lambda keys, *x: tensors_in(_product(keys, ragged(*x))),
        operators.keeping: _keeping,
    }
    for operator, kernel in kernels.items():
        library.impl(operator, kernel, "Autograd", with_keyset=True)


def called(call: Product) -> Any:
    """Runs the call as its operator would, and skips the dispatcher where that adds only time."""
    a, b, offsets, bias, activation, gate, alpha, out_dtype, compute, more = call
    operands = a, b, offsets, bias
    if more is None:
        # As text, since 0.0 equals -0.0 and a result can tell them apart.
        key = torch.is_grad_enabled(), activation, gate, repr(alpha), out_dtype, compute
        if found := _direct.replayed(key, operands):
            result, outline = found
            return _apply([call, result, None, outline], a, b, bias) if outline else result
    tensors = operands if more is None else call.tensors
    if (way := direct_way(tensors)) is None:
        device = autocast_device(tensors)
        return _under_autocast(device, call) if device else call.dispatch()
    result = _product(None, call) if way == "autograd" else operators.computed(call)
    # An activation has a node of its own.
    if more is None and not (result.requires_grad and activation):
        _direct.learn(partial(_with_outline, call[4:], result.requires_grad), key, operands)
    return result


def _under_autocast(device: str, call: Product) -> Any:
    """Runs the call on lowered factors, with autocast off.

    torch.autocast would take as long to enter and leave as the call does.
    """
    torch.set_autocast_enabled(device, False)
    try:
        return called(operators.with_lowered_types(device, call))
    finally:
        torch.set_autocast_enabled(device, True)


def _with_outline(options: Sequence[Any], has_history: bool, *operands: Any) -> tuple[Any, Any]:
    call = Product._make((*operands, *options))
    return operators.computed(call), gradients.Outline.of(call) if has_history else None


def _from_the_dispatcher(form: Callable[..., Product], keys: Any, *arguments: Any) -> Any:
    return _product(keys, form(*arguments))


def _product(keys: Any, call: Product) -> Any:
    tensors = call[:4] if call.more is None else call.tensors
    if not needs_history(*tensors):
        return computed_below_autograd(keys, call)
    if call.more is not None or call.a.itemsize == 1 or call.out_dtype is not None:
        _check_differentiable(call)
    if call.activation is None and (call.more is None or not call.goes_on):
        return _with_history(call, None if keys is None else computed_below_autograd(keys, call))
    results = _in_steps(call) if _is_transformed(tensors) else _fused(keys, call)
    return results[0] if call.more is None else call.of_list(results)


def _check_differentiable(call: Product) -> None:
    for name, factor in (("a", call.a), ("b", call.b)):
        if is_quantized(factor) and needs_history(*tensors_in(factor)):
            raise ArgumentTypeError(
                f"a part of {name} requires a gradient, which a Quantized never gets; detach it"
            )
    for dtype in [call.sums_type] if call.more is None else call.result_types:
        if dtype.itemsize == 1 or call.dtype.itemsize == 1:
            raise ArgumentTypeError(
                f"a has type {call.a.dtype} and the result {dtype}, and an input requires a"
                " gradient; only types of 16 bits or more have one"
            )
    for name in () if call.more is None else _MULTIPLIERS:
        if needs_history(*tensors_in(call.alpha if name == "alpha" else call.option(name))):
            raise ArgumentTypeError(
                f"{name} requires a gradient, which a scalar or a scale never gets;"
                " detach it, or pass it in extras= and multiply by it in the epilogue"
            )


def _is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a transform, a tangent or a subclass is involved. `_keeping` lacks their rules."""
    return (
        torch_private.may_be_transformed()
        or torch_private.may_have_tangents()
        or not {type(x) for x in tensors if x is not None} <= torch_private.plain_types()
    )


def _in_steps(call: Product) -> list[Tensor]:
    """The results from a product and then elementwise operators, which each have every rule."""
    return Ending.of(call, is_computed=True).results(call.linear.dispatch())


def _fused(keys: Any, call: Product) -> Any:
    ending = Ending.of(call, is_computed=False)
    is_read = call.more is None or ending.reads_the_sums(call)
    if call.activation == "relu" and not (call.more and call.goes_on):
        # Its slope shows in its result, which so stands for its input.
        sums = computed_below_autograd(keys, call)
        results = [sums.detach()]
    elif (is_read or call.outputs) and torch_private.may_have_observers():
        # A checkpoint's policy looks for the documented operator, and keeps only what it returns.
        sums = computed_below_autograd(keys, call.linear)
        with torch.no_grad():
            results = Ending.of(call, is_computed=True).results(sums)
    elif is_read:
        *results, sums = operators.kept_below_autograd(keys, call)
    else:
        results, sums = tensors_in(computed_below_autograd(keys, call)), _hollow_sums(call)
    # With two nodes, the sums are freed before the product's gradients are allocated.
    return ending.with_history(_with_history(call, sums), results)


def _hollow_sums(call: Product) -> Tensor:
    """A tensor with the sums' shape and no memory, through which their gradient passes."""
    shape = call.sums_shape
    return source_of(call.a).new_empty_strided(shape, [0] * len(shape), dtype=call.sums_type)


def _keeping(keys: Any, *arguments: Any) -> list[Tensor]:
    call = ragged(*arguments)
    if not needs_history(*call.tensors):
        return operators.kept_below_autograd(keys, call)
    return tensors_in([call.dispatch(), call.linear.dispatch()])


def _with_history(call: Product, result: Tensor | None) -> Tensor:
    """The sums, with their node in autograd's graph. A `result` of None is computed in that node.

    The tangent is computed here, since `jvp` runs with an outer transform's switched off.
    """
    tangent = _tangent(call) if torch_private.may_have_tangents() else None
    made = [call, result, tangent, gradients.Outline.of(call)]
    if call.more is None:
        return apply_at_this_level(_Product, made, call.a, call.b, call.bias)
    sources = map(source_of, (call.a, call.b, call.bias, call.option("c")))
    return apply_at_this_level(_Product, made, *sources)


def _tangent(call: Product) -> Tensor | None:
    primals, tangents = dict[str, Any](), dict[str, Any]()
    for name, x in {"a": call.a, "b": call.b, "bias": call.bias, "c": call.option("c")}.items():
        if x is not None:
            primal, tangent = forward_ad.unpack_dual(source_of(x))
            primals[name] = with_source(x, primal)
            tangents |= {} if tangent is None else {name: with_source(x, tangent)}
    primal = call.changed(config=None, a=primals["a"], b=primals["b"], bias=None, c=None, beta=None)
    changes = [{name: tangents.pop(name)} for name in "ab" if name in tangents]
    if tangents:
        beta = {"beta": call.option("beta")} if "c" in tangents else {}
        changes[:1] = [(changes or [{"alpha": 0}])[0] | tangents | beta]
    terms = [primal.changed(**x).dispatch() for x in changes]
    return sum(terms[1:], terms[0]) if terms else None


class _Product(torch.autograd.Function):
    """The node of a product's sums, before any activation.

    A list hides the result from autograd. A direct call's result is computed here, where gradients
    are off and nothing need be detached.
    """

    @staticmethod
    def forward(ctx: Any, made: list[Any], a: Tensor, b: Tensor, *addends: Any) -> Tensor:
        call, result, ctx.tangent, ctx.outline = made
        # Each factor is needed only for the other's gradient.
        kept = call.a if b.requires_grad else None, call.b if a.requires_grad else None
        if call.more is None:
            save(ctx, (*kept, call.offsets), is_flat=True)
        else:
            save(ctx, (*kept, call.offsets, gradients.others_of(call)), is_flat=False)
        return operators.computed(call) if result is None else result

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        tangent, ctx.tangent = ctx.tangent, None
        return tangent

    @staticmethod
    @as_configured
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.outline.gradients(gradient, ctx.needs_input_grad[1:], *saved(ctx))


_apply = torch_private.applier(_Product)
