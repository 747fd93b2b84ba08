"""`experts` and its checks. Dynamo traces all of this."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gemmgen.arrays.quantized import Quantized
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.sorting import MOST_GROUPS
from gemmgen.model.spec import Gate
from gemmgen.torch.epilogues import text_of
from gemmgen.torch.formats import arrays_of
from gemmgen.torch.moe import operators, passes
from gemmgen.torch.moe.epilogues import Activation, activation_of
from gemmgen.torch.moe.passes import BLOCK, ROUNDED, Layer
from gemmgen.torch.operators import LOWERED
from gemmgen.torch.options import check_names, check_parts, sums_taken
from gemmgen.torch.registry import direct_way
from gemmgen.torch.warm.routines import Routine
from gemmgen.tracing.activations import GATED

_FLOATS = *LOWERED, torch.float64
_OPERANDS = Layer._fields[:-1]
_REQUIRED = _OPERANDS[: _OPERANDS.index("up_bias")]
_MATRICES = "up", "down"
_inference = Routine()


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    activation: str | None = None,
    gate: Gate | None = None,
    epilogue: Callable[..., Any] | None = None,
    quantize: str | None = None,
) -> Tensor:
    """Compute a layer of a mixture of experts, with gradients for all but `ids` and the scales.

    Row t of the result is the sum over j, with `e = ids[t, j]`, of
    `weights[t, j] * (f(x[t] @ up[e].T + up_bias[e]) @ down[e].T + down_bias[e])`.

    Args:
        x: The tokens, `(T, H)`.
        ids: Each token's experts, `(T, top)`, as int32 or int64. -1 and G stand for none.
        weights: Their weights, `(T, top)`, in float32 or `x`'s type.
        up: `(G, I, H)`, or with a gate `(G, 2I, H)`, with any strides. It may be `Quantized`,
            and then gets no gradient.
        down: `(G, H, I)`, likewise.
        up_bias: `(G, I)`, or with a gate `(G, 2I)`.
        down_bias: `(G, H)`.
        up_scale: A factor for the first product: `(G,)`, or `(G, 1, n)` for each of its columns.
        down_scale: One for the second.
        activation: With `gate` and `epilogue` it makes f, as in `gemmgen.gemm`.
        gate: Where a gate and its up lie among the rows of `up`: "halves" or "interleaved".
        epilogue: An elementwise function, written with NumPy.
        quantize: "float8_e4m3fn" rounds each product's input to that, in blocks of `(1, 128)`. It
            needs `Quantized` fp8 weights with that block along k. Gradients pass straight through.

    Example:
        >>> import torch, gemmgen.torch
        >>> x, up, down = torch.ones(2, 4), torch.ones(3, 5, 4), torch.ones(3, 4, 5)
        >>> ids, weights = torch.tensor([[0, 2], [1, -1]]), torch.full((2, 2), 0.5)
        >>> gemmgen.torch.experts(x, ids, weights, up, down, activation="relu")[:, 0]
        tensor([20., 10.])
    """
    operands = x, ids, weights, up, down, up_bias, down_bias, up_scale, down_scale
    check_names(activation, gate)
    text = None if epilogue is None else text_of(epilogue, sums_taken(activation, gate))
    function, is_eager = (activation, gate, text), not is_dynamo_compiling()
    if is_eager:
        is_plain = not (isinstance(up, Quantized) or isinstance(down, Quantized))
        parts, formats = (operands, (None, None)) if is_plain else operators.apart(operands)
        key = torch.is_grad_enabled(), function, formats, repr(quantize)
        if found := _inference.replayed(key, parts):
            return found[0]
    layer, inputs = Layer(*operands, quantize is not None), 2 if gate or activation in GATED else 1
    tensors = _checked_tensors(layer)
    if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        layer = _lowered(layer, torch.get_autocast_dtype(x.device.type))
    _check_shapes(layer, inputs)
    if quantize is not None:
        _check_quantize(layer, quantize)
    keeps = torch.is_grad_enabled() and any(y.requires_grad for y in tensors)
    if is_eager:
        operators.refuse_tangents(tensors)
        if not keeps and direct_way(tensors):
            result = passes.inferred(layer, applied := activation_of(*function))
            _inference.learn(partial(_inferred, applied, formats, layer.quantizes), key, parts)
            return result
    return operators.result_of(layer, function, keeps).to(x.dtype)


def _inferred(
    activation: Activation, formats: Sequence[str | None], quantizes: bool, *parts: Any
) -> tuple[Tensor]:
    """The function that is replayed. It repeats the one check that other sizes could fail."""
    layer = operators.joined(parts, formats, quantizes)
    _check_shapes(layer, activation.inputs)
    return (passes.inferred(layer, activation),)


def _checked_tensors(layer: Layer) -> list[Tensor]:
    tensors = []
    for name, value in zip(_OPERANDS, layer[:-1], strict=True):
        if value is None and name not in _REQUIRED:
            continue
        if isinstance(value, Quantized) and name in _MATRICES:
            check_parts(name, value)
            own, is_frozen = [x for x in arrays_of(value) if x is not None], True
        else:
            _check_tensor(name, value)
            own, is_frozen = [value], name.endswith("scale")
        for x in own:
            if x.device != layer.x.device:
                raise ArgumentError(f"{name} is on {x.device}, but x is on {layer.x.device}")
            if is_frozen and x.requires_grad and torch.is_grad_enabled():
                what, kind = (name, "scale") if x is value else (f"a part of {name}", "Quantized")
                raise ArgumentError(f"{what} requires a gradient, which a {kind} does not get")
        tensors += own
    return tensors


def _check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; it must be a tensor")
    if value.dtype not in ((torch.int32, torch.int64) if name == "ids" else _FLOATS):
        kinds = "int32 or int64" if name == "ids" else "a float of 16 bits or more"
        advice = ", or Quantized" if name in _MATRICES else ""
        raise ArgumentTypeError(f"{name} has type {value.dtype}; it must be {kinds}{advice}")


def _lowered(layer: Layer, low: torch.dtype) -> Layer:
    factors = {"x": layer.x, "up": layer.up, "down": layer.down}.items()
    lowered: dict[str, Any] = {
        name: y.to(low) for name, y in factors if isinstance(y, Tensor) and y.dtype in LOWERED
    }
    fields: dict[str, Any] = dict(zip(Layer._fields, layer, strict=True))
    return Layer(**fields | lowered)


def _check_shapes(layer: Layer, inputs: int) -> None:
    x, ids, *_ = layer
    given: list[Any] = [None if y is None else y.shape for y in layer[:-1]]
    for place, rank in ((0, 2), (1, 2), (3, 3), (4, 3)):
        if len(given[place]) != rank:
            raise ArgumentError(
                f"{_OPERANDS[place]} has shape {tuple(given[place])}; it must be {rank}-D"
            )
    (tokens, size), top, down = x.shape, ids.shape[1], given[4]
    groups, _, width = down
    shapes = (
        *[x.shape, (tokens, top), (tokens, top), (groups, inputs * width, size)],
        *[(groups, size, width), (groups, inputs * width), (groups, size)],
        *[(groups, 1, inputs * width), (groups, 1, size)],
    )
    for name, value, own, shape in zip(_OPERANDS, layer[:-1], given, shapes, strict=True):
        if value is None:
            continue
        if own != shape and not (name.endswith("scale") and own == (groups,)):
            raise ArgumentError(
                f"{name} has shape {tuple(own)}; with x of shape {tuple(x.shape)}, down of"
                f" {tuple(down)} and {'a' if inputs > 1 else 'no'} gate, it must be {shape}"
            )
        if isinstance(value, Quantized):
            if x.dtype == torch.float64:
                raise ArgumentTypeError(f"{name} is Quantized, which x of type float64 cannot meet")
            continue
        is_too_wide = value.dtype == torch.float64 and x.dtype != torch.float64
        if is_too_wide or (name in _MATRICES and value.dtype != x.dtype):
            raise ArgumentTypeError(f"{name} has type {value.dtype}, but x has type {x.dtype}")
    if not 1 <= groups <= MOST_GROUPS:
        raise ArgumentError(f"there are {groups} experts; there must be 1 to {MOST_GROUPS}")


def _check_quantize(layer: Layer, quantize: Any) -> None:
    is_named = isinstance(quantize, str) and quantize == "float8_e4m3fn"
    if not is_named and quantize is not ROUNDED:
        raise ArgumentError(f"quantize is {quantize!r}; it must be 'float8_e4m3fn', or None")
    for name, x in (("up", layer.up), ("down", layer.down)):
        if not isinstance(x, Quantized):
            shown = "is not Quantized"
        elif x.values.dtype not in (ROUNDED, torch.float8_e5m2):
            shown = f"has {x.dtype} elements"
        elif x.block[1] != BLOCK:
            shown = f"has blocks of {x.block}"
        else:
            continue
        raise ArgumentError(
            f"quantize is given, but {name} {shown}; it needs Quantized float8_e4m3fn or"
            f" float8_e5m2 weights, whose block along k is {BLOCK}"
        )
