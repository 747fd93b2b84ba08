"""The operators that multiply: what each computes, its fake-tensor rule, autocast and FLOPs."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmgen import api
from gemmgen.calls import shapes
from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.torch import settings, stages
from gemmgen.torch.elementwise import parts_of
from gemmgen.torch.packing import mapped, tensors_in
from gemmgen.torch.picking import source_of, with_source
from gemmgen.torch.product import Product, ragged, strided
from gemmgen.torch.registry import define, keys_below, library, may_record
from gemmgen.tracing.activations import GATED
from gemmgen.tracing.derivatives import replayed
from gemmgen.tracing.tracer import Trace, trace

_OWN = "Tensor? bias, str? activation, str? gate, Scalar alpha, ScalarType? out_dtype, str compute"
_DOCUMENTED = (
    f'{_OWN}="strict", Tensor[]? tensors=None, SymInt[]? integers=None, float[]? reals=None,'
    " str? form=None"
)
_PRIVATE = (
    f"Tensor a, Tensor b, Tensor? offsets, {_OWN}, Tensor[] tensors, SymInt[]? integers,"
    " float[]? reals, str? form"
)
LOWERED = torch.float32, torch.float16, torch.bfloat16
"""The types that autocast converts."""
_DEFAULTS = tuple(Product._field_defaults.values())[1:]


def computed(call: Product) -> Any:
    """The result with no history, unseen by any mode or transform."""
    if call.more is None:
        return _run(call, {} if call.bias is None and call[4:] == _DEFAULTS else call.options)
    options = call.options
    if "batch_axis" in call.more:
        call.check()
        out = call.unset_results()
        options["out"] = tuple(out) if call.outputs else out[0]
    return _run(call, options)


def _run(call: Product, options: dict[str, Any]) -> Any:
    if "settings" in options:
        with settings.holding(options.pop("settings")):
            return _run(call, options)
    a, b, offsets, bias = call[:4]
    if may_record():
        if call.more is not None:
            a, b, options = mapped(Tensor.detach, (a, b, options))
        else:
            a, b = a.detach(), b.detach()
            if bias is not None:
                options["bias"] = bias.detach()
    return (
        api.gemm(a, b, **options) if offsets is None else api.gemm_ragged(a, b, offsets, **options)
    )


def _unset(call: Product) -> list[Tensor]:
    call.check()
    return call.unset_results()


def _kept(call: Product) -> list[Tensor]:
    """The results, and then the sums that their activation or epilogue took, from one kernel."""
    a, b, offsets, _, activation, gate, *_, more = call
    if more is not None:
        shape = call.sums_shape  # It has been checked.
    elif offsets is None:
        shape = shapes.strided_result(tuple(a.shape), tuple(b.shape))
    else:
        shape = shapes.ragged_result(tuple(a.shape), tuple(b.shape), tuple(offsets.shape))
    gate = gate or ("halves" if activation in GATED else None)
    sums = source_of(a).new_empty(shape, dtype=call.sums_type)
    parts, options = parts_of(sums, gate), call.options
    if more is None:
        results = [torch.empty_like(parts[0], memory_format=torch.contiguous_format)]
        options["epilogue"] = _keeping_epilogue(activation, gate, None, 0, (None,))
    else:
        results = call.unset_results()
        ending = more.get("epilogue"), len(more.get("extras", ())), tuple(call.reductions)
        options["epilogue"] = _keeping_epilogue(activation, gate, *ending)
        if (scale := more.get("scale_d")) is not None:
            options["scale_d"] = (*(scale if call.outputs else [scale]), *[None] * len(parts))
    options.pop("activation", None)
    options.pop("out_dtype", None)
    options["out"], options["gate"] = (*results, *parts), gate
    _run(call, options)
    return [*results, sums]


@lru_cache(maxsize=256)
def _keeping_epilogue(
    activation: str | None,
    gate: str | None,
    text: str | None,
    extras: int,
    reductions: tuple[Any, ...],
) -> Trace:
    stage = stages.after_product(activation, gate, text, (1,) * extras, (None,) * len(reductions))
    parts = stage.arguments[0]
    formula = trace(lambda *x: (*replayed(stage.formula, x), *x[:parts]), parts + extras).formula
    if any(reductions):
        formula = replace(formula, reductions=reductions + (None,) * parts)
    return Trace(formula, returns_tuple=True)


def _unset_kept(call: Product) -> list[Tensor]:
    return [*_unset(call), *call.linear.unset_results()]


def computed_below_autograd(keys: Any, call: Product) -> Any:
    """The call's result, continued from an Autograd kernel's `keys`, which a direct call lacks."""
    if keys is None or (rest := keys_below(keys)) is None:
        return computed(call)
    return call.dispatch(rest)


def kept_below_autograd(keys: Any, call: Product) -> list[Tensor]:
    if keys is None or (rest := keys_below(keys)) is None:
        return _kept(call)
    return [*keeping.redispatch(rest, *call.packed)]


def _autocast(device: str, call: Product) -> Any:
    with torch.autocast(device, enabled=False):
        return with_lowered_types(device, call).dispatch()


def with_lowered_types(device: str, call: Product) -> Product:
    """The call as autocast makes it.

    That is as for torch.addmm, but the bias keeps its precision, since it joins float32 sums.
    """
    low, (a, b, *rest, _, more) = torch.get_autocast_dtype(device), call

    def lowered(x: Any) -> Any:
        if x.dtype not in LOWERED:
            return x
        return x.to(low) if more is None else with_source(x, source_of(x).to(low))

    # C has the result's type.
    if more and "c" in more and more.get("out_dtype", [call.out_dtype])[0] is None:
        more = more | {"c": lowered(more["c"])}
    return Product._make((lowered(a), lowered(b), *rest, "strict", more))


def _flops(form: Callable[..., Product], *arguments: Any, out_val: Any = None) -> Any:
    """The FLOPs of a product. Rows past the last offset count too."""
    call = form(*arguments)
    if call.option(SUBSCRIPTS):
        return 2 * prod(call.label_sizes.values())
    a, b = call.a.shape, call.b.shape
    batch = torch.broadcast_shapes(a[:-2], b[:-2]) if call.offsets is None else ()
    return 2 * prod(batch) * prod(a[-2:]) * prod(b[1:][-1:])


def _kernel_for(operator: Any, rule: Callable[[Product], Any]) -> Callable[..., Any]:
    """A kernel for one of the `PRODUCTS`, from a rule that returns what the functions do."""
    if operator is several:
        return _taking(ragged, lambda call: tensors_in(rule(call)))
    return _taking(PRODUCTS[operator], rule)


def _taking(form: Callable[..., Product], rule: Callable[[Product], Any]) -> Callable[..., Any]:
    return lambda *arguments: rule(form(*arguments))


gemm = define(
    f"gemm(Tensor a, Tensor b, {_DOCUMENTED}) -> Tensor",
    _taking(strided, computed),
    _taking(strided, lambda call: _unset(call)[0]),
)
gemm_ragged = define(
    f"gemm_ragged(Tensor a, Tensor b, Tensor offsets, {_DOCUMENTED}) -> Tensor",
    _taking(ragged, computed),
    _taking(ragged, lambda call: _unset(call)[0]),
)
several = define(
    f"_several({_PRIVATE}) -> Tensor[]",
    _taking(ragged, lambda call: tensors_in(computed(call))),
    _taking(ragged, _unset),
)
keeping = define(
    f"_keeping({_PRIVATE}) -> Tensor[]",
    _taking(ragged, _kept),
    _taking(ragged, _unset_kept),
)

PRODUCTS: dict[Any, Callable[..., Product]] = {gemm: strided, gemm_ragged: ragged, several: ragged}
"""The operators that the functions stand for, and what makes a Product of each one's arguments."""

for _operator in PRODUCTS:
    for _device in ("cpu", "cuda"):
        _rule = _kernel_for(_operator, partial(_autocast, _device))
        library.impl(_operator, _rule, f"Autocast{_device.upper()}")
for _operator, _form in {**PRODUCTS, keeping: ragged}.items():
    register_flop_formula(_operator.overloadpacket, get_raw=True)(partial(_flops, _form))
