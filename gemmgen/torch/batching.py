"""The rules for `torch.vmap`. Each makes one product of all the mapped ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gemmgen.calls.shapes import ragged_split
from gemmgen.model.roles import ROLES
from gemmgen.torch import operators
from gemmgen.torch.activations import without_tail
from gemmgen.torch.product import Product
from gemmgen.tracing.activations import GATED

_TENSORS = Product._fields[:4]


def register() -> None:
    rules: dict[Any, Callable[..., Any]] = {
        **{x: partial(_product, form) for x, form in operators.PRODUCTS.items()},
        operators.activation_gradient: _activation_gradient,
    }
    for operator, rule in rules.items():
        torch.library.register_vmap(operator, rule, lib=operators.library)


def _activation_gradient(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
    gradient, before = (
        _repeated(x, info.batch_size) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(arguments[:2], axes, strict=False)
    )
    # A single value would otherwise be taken for a row.
    result = operators.activation_gradient(gradient[:, None], before[:, None], *arguments[2:])
    return result[:, 0], 0


def _product(
    form: Callable[..., Product], info: Any, axes: Any, *arguments: Any
) -> tuple[Tensor, int]:
    """Below, the `mapped` tensors have the mapped axis first, and so has the result."""
    call, given = form(*arguments), zip(_TENSORS, form(*axes), strict=False)
    mapped = {name: getattr(call, name).movedim(x, 0) for name, x in given if x is not None}
    call = call._replace(**mapped)
    shapes = [
        None if x is None else x.shape[name in mapped :]
        for name, x in zip(_TENSORS, call[:4], strict=True)
    ]
    call.check(shapes)
    if "bias" in mapped and (len(mapped) == 1 or call.offsets is not None):
        call, mapped = _mapping(call, mapped, info.batch_size, "b"), {**mapped, "b": None}
    if call.offsets is None:
        return _strided(call, mapped), 0
    split = ragged_split(*(tuple(x or ()) for x in shapes[:2]))
    letters = [ROLES[name].ragged_axes(split) for name in "abd"]
    if "offsets" in mapped or mapped.keys() >= {"a", "b"}:
        call = _mapping(call, mapped, info.batch_size, *_TENSORS)
        return _as_more_groups(call, split, letters), 0
    if "b" in mapped:
        return _as_more_columns(_mapping(call, mapped, info.batch_size, "bias"), split), 0
    return _as_more_rows(call, split), 0


def _repeated(x: Tensor, count: int) -> Tensor:
    return x.expand(count, *x.shape)


def _mapping(call: Product, mapped: dict[str, Any], count: int, *names: str) -> Product:
    """The call with the named tensors repeated along the mapped axis too."""
    others = {x: y for x in names if x not in mapped and (y := getattr(call, x)) is not None}
    return call._replace(**{name: _repeated(x, count) for name, x in others.items()})


def _strided(call: Product, mapped: dict[str, Any]) -> Tensor:
    """The mapped axis is one more batch axis."""
    tensors = {x: y for x in ("a", "b", "bias") if (y := getattr(call, x)) is not None}

    def rank(name: str) -> int:
        return int(tensors[name].dim() - (name in mapped))

    vectors = [(name, axis) for name, axis in (("b", -1), ("a", -2)) if rank(name) == 1]
    for name, axis in vectors:
        tensors[name] = tensors[name].unsqueeze(axis)
        if "bias" in tensors and rank("bias"):
            tensors["bias"] = tensors["bias"].unsqueeze(axis)
    whole = max(rank("a"), rank("b"))
    for name in mapped:
        tensors[name] = tensors[name][(slice(None), *[None] * (whole - rank(name)))]
    return call._replace(**tensors).dispatch().squeeze([axis for _, axis in vectors])


def _as_more_rows(call: Product, split: str) -> Tensor:
    """Maps A by following each row with its counterparts, so a group's rows stay together."""
    count, rows = call.a.shape[0], call.a.shape[-2]
    offsets = _scaled(call, count) if split == "m" else call.offsets
    result = call._replace(a=call.a.movedim(0, -2).flatten(-3, -2), offsets=offsets).dispatch()
    return result.unflatten(-2, (rows, count)).movedim(-2, 0)


def _as_more_columns(call: Product, split: str) -> Tensor:
    """Maps B by following each column with its counterparts. A gate stays beside its up."""
    count, columns = call.b.shape[0], call.b.shape[-1] // (2 if call.activation in GATED else 1)
    axis = -2 if call.gate == "interleaved" else -1
    b, bias = (x if x is None else x.movedim(0, axis).flatten(-2) for x in (call.b, call.bias))
    offsets = _scaled(call, count) if split == "n" else call.offsets
    result = call._replace(b=b, bias=bias, offsets=offsets).dispatch()
    sizes = (count, columns) if axis == -2 else (columns, count)
    return result.unflatten(-1, sizes).movedim(axis, 0)


def _scaled(call: Product, count: int) -> Tensor:
    assert call.offsets is not None
    return call.offsets.long() * count


def _as_more_groups(call: Product, split: str, letters: list[str]) -> Tensor:
    """All tensors are mapped. What lies past one call's last offset joins the next call's first
    group, as zeros."""
    assert call.offsets is not None
    (count, groups), ends = call.offsets.shape, call.offsets.long()
    length = call.b.shape[-1] if split == "n" else call.a.shape["mk".index(split) - 2]

    def joined(x: Tensor, own: str) -> Tensor:
        if split not in own:
            return x.flatten(0, 1)
        axis = own.index(split) - 2
        return without_tail(x, ends, axis).movedim(0, axis - 1).flatten(axis - 1, axis)

    bias = call.bias
    if bias is not None and split == "n":
        bias = bias.flatten() if bias.dim() == 2 else bias.movedim(0, 1).flatten(1).repeat(count, 1)
    elif bias is not None:
        bias = (bias[:, None].expand(-1, groups, -1) if bias.dim() == 2 else bias).flatten(0, 1)
    a, b = joined(call.a, letters[0]), joined(call.b, letters[1])
    result = call._replace(a=a, b=b, offsets=_chained(ends, length), bias=bias).dispatch()
    if split == "k":
        return result.unflatten(0, (count, groups))
    axis = letters[2].index(split) - 2
    return without_tail(result.unflatten(axis, (count, length)).movedim(axis - 1, 0), ends, axis)


def _chained(ends: Tensor, length: int) -> Tensor:
    """Each row of offsets, moved past the rows before. Wrong ones stay wrong, or on a GPU are
    clamped within their own call."""
    count = ends.shape[0]
    starts = torch.arange(count, device=ends.device)[:, None] * length
    if ends.device.type != "cpu":
        return (ends.clamp(0, length) + starts).flatten()
    return (ends + torch.where(ends > length, count * length, starts * (ends >= 0))).flatten()
