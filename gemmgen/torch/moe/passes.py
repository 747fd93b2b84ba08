"""An expert layer's forward and backward passes, in plain calls. Gradients must be off."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen.api import gemm, gemm_ragged
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.calls.quantizing import THE_EXTRA
from gemmgen.model.configuration import current
from gemmgen.torch.elementwise import parts_of
from gemmgen.torch.moe import epilogues
from gemmgen.torch.moe.epilogues import Activation
from gemmgen.torch.moe.routing import Routes, as_an_index, sorted_choices, summed
from gemmgen.torch.packing import mapped
from gemmgen.torch.warm.stand_ins import StandIn

# With this many experts for each choice, few are chosen twice, so sorting would save few reads.
_EXPERTS_FOR_A_CHOICE = 4
ROUNDED, BLOCK = torch.float8_e4m3fn, 128
"""The type that a layer quantizes its products' inputs to, and how many columns share a scale."""


class Layer(NamedTuple):
    """The operands of `experts`, and whether it quantizes its products' inputs."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    up: Tensor | Quantized
    down: Tensor | Quantized
    up_bias: Tensor | None
    down_bias: Tensor | None
    up_scale: Tensor | None
    down_scale: Tensor | None
    quantizes: bool

    @property
    def groups(self) -> int:
        return int(self.up.shape[0])

    def sorted_weights(self, routes: Routes) -> Taken:
        return Taken(self.weights.reshape(-1, 1), routes.order, 0)

    def tokens(self) -> Any:
        """`x`, quantized if the layer quantizes its products' inputs."""
        if not self.quantizes:
            return self.x
        x, rounded = self.x, self._unset_rounded(*self.x.shape)
        a, b = (x.new_empty(size, 0, dtype=torch.float16) for size in x.shape)
        return gemm(a, b.mT, out=rounded, epilogue=THE_EXTRA, extras=(x,))

    def unset_hidden(self, *rows: Any) -> Any:
        """What the up product writes, and the down product takes."""
        shape = *rows, self.down.shape[2]
        return self._unset_rounded(*shape) if self.quantizes else self.x.new_empty(*shape)

    def _unset_rounded(self, *shape: Any) -> Quantized:
        x, blocks = self.x, (shape[-1] + BLOCK - 1) // BLOCK
        scales = x.new_empty(*shape[:-1], blocks, dtype=torch.float32)
        return _ROWS.with_parts(x.new_empty(*shape, dtype=ROUNDED), scales, None)


class Kept(NamedTuple):
    """What the backward pass needs: the activation's inputs, the Routes' memory, and where the
    layer quantizes, the activation as it was rounded."""

    inputs: Tensor
    memory: Tensor
    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(inputs: Tensor, memory: Tensor, hidden: Any) -> "Kept":
        if isinstance(hidden, Quantized):
            return Kept(inputs, memory, hidden.values, hidden.scales)
        return Kept(inputs, memory, inputs.new_empty(0), inputs.new_empty(0))


_ROWS = Quantized(
    torch.empty(1, 1, dtype=ROUNDED, device="meta"),
    torch.empty(1, 1, dtype=torch.float32, device="meta"),
    (1, BLOCK),
)


def inferred(layer: Layer, activation: Activation) -> Tensor:
    """The forward pass where nothing is kept for a backward one."""
    is_few = layer.ids.numel() * _EXPERTS_FOR_A_CHOICE <= layer.groups
    # The products of single rows take other kernels, and so give other bits.
    if is_few and not current().batch_invariant:
        return _unsorted(layer, activation)
    _, routes = sorted_choices(layer.ids, layer.groups)
    options = dict(activation.options)
    if layer.quantizes:
        options["out"] = layer.unset_hidden(layer.ids.numel())
    return _down(layer, routes, _up(layer, routes, options))


def forward(layer: Layer, activation: Activation) -> tuple[Tensor, Kept]:
    (memory, routes), rows = sorted_choices(layer.ids, layer.groups), layer.ids.numel()
    hidden, inputs = layer.unset_hidden(rows), layer.x.new_empty(rows, layer.up.shape[1])
    # Gate and up are kept apart whatever their order, so that each is contiguous.
    out = hidden, *inputs.tensor_split(activation.inputs, 1)
    _up(
        layer,
        routes,
        {"out": out, "gate": activation.gate, "epilogue": epilogues.keeping(activation)},
    )
    return _down(layer, routes, hidden), Kept.of(inputs, memory, hidden)


def _up(layer: Layer, routes: Routes, options: dict[str, Any]) -> Any:
    options |= _given(bias=layer.up_bias, scale_b=layer.up_scale)
    return gemm_ragged(Taken(layer.tokens(), routes.owners, 0), layer.up.mT, routes.ends, **options)


def _down(layer: Layer, routes: Routes, hidden: Any) -> Tensor:
    options = _given(bias=layer.down_bias, scale_b=layer.down_scale) | _as_the_tokens(layer)
    weights = layer.sorted_weights(routes)
    rows = gemm_ragged(hidden, layer.down.mT, routes.ends, scale_d=weights, **options)
    return summed(Taken(rows, routes.places, 0), rows)


def _unsorted(layer: Layer, activation: Activation) -> Tensor:
    """The forward pass with no sort: each choice is one row, times its expert's taken matrix."""
    _, ids, weights, up, down, *_ = layer
    ids = as_an_index(ids, layer.groups)

    def terms(bias: Tensor | None, scale: Tensor | None) -> dict[str, Any]:
        given = _given(bias=bias, scale_b=scale)
        return {name: Taken(x.reshape(layer.groups, 1, -1), ids, 0) for name, x in given.items()}

    options = dict(activation.options) | terms(layer.up_bias, layer.up_scale)
    if layer.quantizes:
        options["out"] = layer.unset_hidden(*ids.shape, 1)
    tokens = mapped(_as_single_rows, layer.tokens(), (Tensor, StandIn))
    hidden = gemm(tokens, Taken(up.mT, ids, 0), **options)
    extras = weights.view(*ids.shape, 1, 1), ids.view(*ids.shape, 1, 1), layer.groups
    options = terms(layer.down_bias, layer.down_scale) | _as_the_tokens(layer) | {"extras": extras}
    rows = gemm(hidden, Taken(down.mT, ids, 0), epilogue=epilogues.WEIGHTED_IF_CHOSEN, **options)
    return summed(rows.squeeze(2), rows)


def _as_single_rows(x: Tensor) -> Tensor:
    tokens, width = x.shape
    return x.view(tokens, 1, 1, width)


def _given(**options: Tensor | None) -> dict[str, Any]:
    """The options that are not None. Each costs host time, even at its default."""
    return {name: x for name, x in options.items() if x is not None}


def _as_the_tokens(layer: Layer) -> dict[str, Any]:
    return {"out_dtype": layer.x.dtype} if layer.quantizes else {}


def backward(
    layer: Layer, activation: Activation, kept: Kept, gradient: Tensor, needed: set[str]
) -> dict[str, Tensor]:
    """The gradients of the layer's `needed` tensors, by name. Each is in its tensor's layout."""
    routes, (x, ids, _, up, down, *_) = Routes.within(kept.memory, layer.ids), layer
    of_rows, weight = Taken(gradient, routes.owners, 0), layer.sorted_weights(routes)
    wide = torch.promote_types(x.dtype, torch.float32)
    found, asked = {}, [name in needed for name in ("down", "weights", "up_bias")]

    of_inputs = torch.empty_like(kept.inputs)
    out: list[Any] = [*parts_of(of_inputs, activation.gate)]
    extras = [weight, *kept.inputs.tensor_split(activation.inputs, 1)]
    if "down" in needed:
        out.append(weighted := x.new_empty(ids.numel(), down.shape[2]))
    if "weights" in needed:
        found["weights"] = x.new_zeros(ids.shape, dtype=wide)
        out.append(Taken(found["weights"].view(-1), routes.order, 0))
    if "up_bias" in needed:
        found["up_bias"] = x.new_empty(up.shape[:2], dtype=wide)
        out += parts_of(found["up_bias"], activation.gate)
    if is_rounded := layer.quantizes and "weights" in needed:
        extras.append(_ROWS.with_parts(kept.codes, kept.scales, None).dequantize(x.dtype))
    _transposed(
        *(layer, of_rows, down, layer.down_scale, routes),
        out=tuple(out),
        epilogue=epilogues.backward(activation, *asked, is_rounded),
        extras=tuple(extras),
    )
    del out, extras

    if "down" in needed:
        found["down"] = _of_weights(of_rows.T, weighted, routes, down, layer.down_scale)
        del weighted
    if "weights" in needed and layer.down_bias is not None:
        found["weights"] += _through_the_bias(layer, routes, gradient, wide)
    if "down_bias" in needed:
        found["down_bias"] = _elementwise(layer, routes, epilogues.WEIGHTED_SUM, of_rows, weight)
    if "x" in needed:
        rows = _transposed(layer, of_inputs, up, layer.up_scale, routes)
        found["x"] = summed(Taken(rows, routes.places, 0), rows)
        del rows
    if "up" in needed:
        tokens = Taken(x, routes.owners, 0)
        found["up"] = _of_weights(of_inputs.T, tokens, routes, up, layer.up_scale)
    return {name: each.to(getattr(layer, name).dtype) for name, each in found.items()}


def _transposed(
    layer: Layer, rows: Any, matrices: Any, scale: Tensor | None, routes: Routes, **options: Any
) -> Any:
    """A product of the backward pass.

    There a column's scale runs along the sum, where no epilogue can apply it, so it goes to the
    rows. Each expert's largest is left for the epilogue, since float16 rows might underflow.
    """
    if scale is not None and scale.dim() == 3 and rows.shape[1]:
        columns = scale.to(torch.promote_types(scale.dtype, torch.float32))
        scale = columns.abs().amax((1, 2)).clamp(min=torch.finfo(torch.float32).tiny)
        relative = columns / scale.view(-1, 1, 1)
        rows = _elementwise(layer, routes, epilogues.WEIGHTED, rows, relative)
    options |= _given(scale_b=scale if rows.shape[1] else None)
    return gemm_ragged(rows, matrices, routes.ends, **options)


def _elementwise(layer: Layer, routes: Routes, epilogue: Any, rows: Any, weights: Any) -> Tensor:
    """The epilogue of a product of nothing, on sorted rows."""
    (count, width), x = rows.shape, layer.x
    nothing = x.new_empty(count, 0), x.new_empty(layer.groups, 0, width), routes.ends
    return gemm_ragged(*nothing, epilogue=epilogue, extras=(rows, weights))


def _of_weights(a: Any, b: Any, routes: Routes, like: Tensor, scale: Tensor | None) -> Tensor:
    options = _given(scale_a=None if scale is None else scale.reshape(scale.shape[0], -1, 1))
    return gemm_ragged(a, b, routes.ends, out=torch.empty_like(like), **options)


def _through_the_bias(layer: Layer, routes: Routes, gradient: Tensor, wide: torch.dtype) -> Tensor:
    """The routing weights' share of the gradient that the down bias makes."""
    assert layer.down_bias is not None
    common = torch.promote_types(gradient.dtype, layer.down_bias.dtype)
    every = gemm(gradient.to(common), layer.down_bias.to(common).T, out_dtype=wide)
    chosen = every.gather(1, layer.ids.clamp(0, layer.groups - 1).long())
    return chosen.where(routes.places >= 0, 0)
