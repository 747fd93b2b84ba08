"""The rules for `torch.vmap`. Where the options allow, all the mapped products become one."""

from collections.abc import Callable
from functools import partial
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.calls.shapes import ragged_split
from gemmgen.model.formula import PROBLEM
from gemmgen.model.roles import ROLES
from gemmgen.model.subscripts import terms_of
from gemmgen.torch import elementwise, operators
from gemmgen.torch.frames import before_the_end
from gemmgen.torch.packing import mapped as each_tensor
from gemmgen.torch.packing import tensors_in
from gemmgen.torch.product import Product
from gemmgen.torch.registry import library
from gemmgen.tracing.activations import GATED

_TENSORS = Product._fields[:4]
_BROADCAST = ("c", "extras")
_FOR_ANY_SHAPE = {"max_workspace", "check", "settings"}


def register() -> None:
    rules: dict[Any, Callable[..., Any]] = {
        **{x: partial(_product, x) for x in operators.PRODUCTS},
        elementwise.operator: _elementwise,
    }
    for operator, rule in rules.items():
        torch.library.register_vmap(operator, rule, lib=library)


def _moved(arguments: Any, axes: Any) -> tuple[list[Any], set[int]]:
    """The arguments with any mapped axis first, and the ids of the tensors that have one."""
    ids: set[int] = set()

    def moved(x: Any, axis: Any) -> Any:
        if isinstance(x, list):
            return [*map(moved, x, axis)]
        if axis is not None:
            # It is another object even where the axis stays, since a tensor may be given twice.
            ids.add(id(x := x.movedim(axis, 0)[...]))
        return x

    return [*map(moved, arguments, axes)], ids


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """A mapped tensor that broadcasts as each of its entries does against so many axes."""
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _elementwise(info: Any, axes: Any, *arguments: Any) -> tuple[Tensor, int]:
    moved, ids = _moved(arguments, axes)
    stage, (first, *others), dtype = elementwise.given(*moved)
    first = first if id(first) in ids else _repeated(first, info.batch_size)
    others = each_tensor(lambda x: _with_rank(x, first.dim() - 1) if id(x) in ids else x, others)
    return elementwise.dispatched(stage, [first, *others], dtype), 0


def _product(operator: Any, info: Any, axes: Any, *arguments: Any) -> Any:
    moved, ids = _moved(arguments, axes)
    call, count = operators.PRODUCTS[operator](*moved), info.batch_size
    call.check(lambda x: x.shape[id(x) in ids :])
    # Neither is for the shapes that are multiplied here.
    call = call.changed(config=None, batch_axis=None)
    results = _in_one(call, ids, count) if _can_join(call) else _one_by_one(call, ids, count)
    return (tensors_in(results) if operator is operators.several else results), 0


def _can_join(call: Product) -> bool:
    if call.more is None:
        return True
    operands = [call.a, call.b, call.bias, call.option("c"), *call.more.get("extras", ())]
    if len(call.tensors) != sum(isinstance(x, Tensor) for x in (*operands, call.offsets)):
        return False
    if call.offsets is not None:
        return call.more.keys() <= _FOR_ANY_SHAPE
    if (
        call.option(SUBSCRIPTS)
        and len(terms_of(call.option(SUBSCRIPTS)).output) < 2
        and call.goes_on
    ):
        return False  # The mapped axis would become its rows.
    is_for_the_call = any(x and x.axis == "mn" for x in call.reductions)
    return not is_for_the_call and all(x is not PROBLEM for x in operands)


def entry_of(x: Tensor, axis: int, i: int) -> Tensor:
    """A mapped tensor's entry. With none, one of zeros gives the results' shapes."""
    return x.select(axis, i) if x.shape[axis] else x.sum(axis, dtype=x.dtype)


def _one_by_one(call: Product, ids: set[int], count: int) -> Any:
    def entry(i: int) -> Any:
        return call.mapped(lambda x: entry_of(x, 0, i) if id(x) in ids else x).dispatch()

    outputs = zip(*[tensors_in(entry(i)) for i in range(count or 1)], strict=True)
    results = [torch.stack(x)[:count] for x in outputs]
    return results if call.outputs else results[0]


def _in_one(call: Product, ids: set[int], count: int) -> Any:
    """The mapped products as one call. Mapped tensors and the result have the mapped axis first."""
    mapped = {name for name, x in zip(_TENSORS, call, strict=False) if id(x) in ids}
    shapes = [x.shape[id(x) in ids :] for x in call[:2]]
    if not mapped & {"a", "b", "offsets"} or ("bias" in mapped and call.offsets is not None):
        call, mapped = _mapping(call, mapped, count, "b"), {*mapped, "b"}
    if call.offsets is None:
        joined = _contraction if call.option(SUBSCRIPTS) else _strided
        return joined(call, {*ids, id(call.b)} if "b" in mapped else ids)
    split = ragged_split(*map(tuple, shapes))
    letters = [ROLES[name].ragged_axes(split) for name in "abd"]
    if "offsets" in mapped or mapped >= {"a", "b"}:
        return _as_more_groups(_mapping(call, mapped, count, *_TENSORS), split, letters)
    if "b" in mapped:
        return _as_more_columns(_mapping(call, mapped, count, "bias"), split)
    return _as_more_rows(call, split)


def _repeated(x: Tensor, count: int) -> Tensor:
    return x.expand(count, *x.shape)


def _mapping(call: Product, mapped: set[str], count: int, *names: str) -> Product:
    """The call with the named tensors repeated along the mapped axis too."""
    others = {x: y for x in names if x not in mapped and (y := getattr(call, x)) is not None}
    return call._replace(**{name: _repeated(x, count) for name, x in others.items()})


def _strided(call: Product, ids: set[int]) -> Any:
    """Maps a strided call, with the mapped axis as one more batch axis."""
    ranks = {name: (x := getattr(call, name)).dim() - (id(x) in ids) for name in "ab"}
    vectors = {name: axis for name, axis in (("b", -1), ("a", -2)) if ranks[name] == 1}

    def aligned(axes: list[int], x: Tensor) -> Tensor:
        is_mapped = id(x) in ids
        for axis in axes:
            x = x.unsqueeze(axis) if x.dim() > is_mapped else x
        return _with_rank(x, max(2, *ranks.values())) if is_mapped else x

    addends = {"bias": call.bias, **{name: call.option(name) for name in _BROADCAST}}
    call = call.changed(
        **{x: aligned([vectors[x]] if x in vectors else [], getattr(call, x)) for x in "ab"},
        **each_tensor(partial(aligned, [*vectors.values()]), addends),
    )
    return each_tensor(lambda x: x.squeeze([*vectors.values()]), call.dispatch())


def _contraction(call: Product, ids: set[int]) -> Any:
    """Maps a contraction, with the mapped axis as one more label."""
    inputs, output = terms_of(subscripts := call.option(SUBSCRIPTS))
    new = next(x for x in ascii_letters if x not in subscripts)
    a, b = (new * (id(x) in ids) + labels for x, labels in zip(call[:2], inputs, strict=True))
    addends = {"bias": call.bias, **{name: call.option(name) for name in _BROADCAST}}
    addends = each_tensor(lambda x: _with_rank(x, len(output)) if id(x) in ids else x, addends)
    return call.changed(**addends, **{SUBSCRIPTS: f"{a},{b}->{new}{output}"}).dispatch()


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
    """Maps a ragged call whose tensors are all mapped, by laying the calls' groups end to end.

    What lies past one call's last offset joins the next call's first group, as zeros.
    """
    assert call.offsets is not None
    (count, groups), ends = call.offsets.shape, call.offsets.long()
    length = call.b.shape[-1] if split == "n" else call.a.shape["mk".index(split) - 2]

    def joined(x: Tensor, own: str) -> Tensor:
        if split not in own:
            return x.flatten(0, 1)
        axis = own.index(split) - 2
        return _without_tail(x, ends, axis).movedim(0, axis - 1).flatten(axis - 1, axis)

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
    return _without_tail(result.unflatten(axis, (count, length)).movedim(axis - 1, 0), ends, axis)


def _chained(ends: Tensor, length: int) -> Tensor:
    """Each row of offsets, moved past the rows before. Wrong ones stay wrong, or on a GPU are
    clamped within their own call."""
    count = ends.shape[0]
    starts = torch.arange(count, device=ends.device)[:, None] * length
    if ends.device.type != "cpu":
        return (ends.clamp(0, length) + starts).flatten()
    return (ends + torch.where(ends > length, count * length, starts * (ends >= 0))).flatten()


def _without_tail(x: Tensor, offsets: Tensor, axis: int) -> Tensor:
    return torch.where(before_the_end(offsets, x.shape[axis], axis), x, 0)
