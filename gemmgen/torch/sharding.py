"""The ways in which DTensor may share an operator's work among devices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gemmgen.arrays import torch_private
from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.model.errors import UnsupportedError
from gemmgen.model.formula import Index
from gemmgen.torch import elementwise, frames, operators, picking
from gemmgen.torch.product import Product
from gemmgen.tracing.activations import GATED

Choices = list[tuple[list[Any], list[Any]]]
"""For one axis of the mesh: each time the result's placement, and then the tensors'."""


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor.experimental import register_sharding

    rules: dict[Any, Callable[..., Choices]] = {
        **{x: partial(_of_a_product, form) for x, form in operators.PRODUCTS.items()},
        operators.several: _of_several,
        elementwise.operator: _of_elementwise,
        frames.groups_of: lambda *arguments: _choices(["offsets"], []),
        picking.gather: _of_picking,
        picking.scatter: _of_picking,
    }
    # Without this, one call's placements could be taken for another's with an activation.
    if key_by_options := torch_private.key_sharding_by_options(list(rules)):
        for operator, rule in rules.items():
            register_sharding(operator)(rule)
        key_by_options()


def _choices(names: list[Any], shared: list[dict[Any, Any]]) -> Choices:
    """The Choices for tensors of these `names`: all replicated, and then each of the `shared`.

    Those have placements, or axes to cut, by name.
    """
    from torch.distributed.tensor import Replicate, Shard

    def placement(choice: dict[Any, Any], name: Any) -> Any:
        x = choice.get(name, Replicate())
        return Shard(x) if isinstance(x, int) else x

    return [([placement(x, "result")], [placement(x, y) for y in names]) for x in [{}, *shared]]


def _of_picking(x: Any, *rest: Any) -> Choices:
    return _choices(["x", "index"], [{"result": i, "x": i} for i in range(1, x.ndim)])


def _of_elementwise(first: Any, others: Any, *rest: Any) -> Choices:
    stage, tensors = elementwise.given(first, others, *rest)[0], dict(enumerate([first, *others]))
    # A gate pairs columns.
    axes = range(first.ndim - (2 in (*stage.arguments, *stage.results)))
    return _choices([*tensors], [_broadcast(tensors, first.shape, axis) for axis in axes])


def _broadcast(tensors: dict[Any, Any], shape: Any, axis: int) -> dict[Any, int]:
    """An axis of the result, and its place in each tensor that has it."""
    places = {name: x.ndim - len(shape) + axis for name, x in tensors.items()}
    whole = {name: x for name, x in places.items() if x >= 0}
    return {"result": axis} | {
        name: x for name, x in whole.items() if tensors[name].shape[x] == shape[axis]
    }


def _of_several(*arguments: Any) -> Choices:
    raise UnsupportedError(
        "epilogue returns a tuple, which on DTensors it may only where gradients are recorded"
    )


def _of_a_product(form: Callable[..., Product], *arguments: Any) -> Choices:
    from torch.distributed.tensor import Partial

    call = form(*arguments)
    others = dict(enumerate(arguments[-4] or ())) if call.more is not None else {}
    names = [name for name, x in zip(call._fields, call[:4], strict=False) if x is not None]
    if call.more is not None and not _is_alike_everywhere(call, [*others.values()]):
        return _choices([*names, *others], [])
    shared: list[dict[Any, Any]] = [*_shared_axes(call, others)]
    addends = call.bias, call.option("c")
    is_linear = call.activation is None and not call.goes_on and all(x is None for x in addends)
    # Each device would round its own part, and the narrow types saturate.
    if is_linear and (call.out_dtype is None or call.out_dtype.itemsize > 1):
        shared += [{"result": Partial(), name: Partial()} for name in "ab"]
        if call.split != "k":
            shared.append({"result": Partial(), "a": call.a.ndim - 1, "b": max(call.b.ndim - 2, 0)})
    return _choices([*names, *others], shared)


def _is_alike_everywhere(call: Product, others: list[Any]) -> bool:
    """Whether its further tensors just broadcast against the result, and no place counts."""
    extras = call.option("extras") or ()
    if call.option(SUBSCRIPTS):
        return False
    broadcast = [x for x in (call.option("c"), *extras) if getattr(x, "ndim", 0)]
    if sum(x.ndim > 0 for x in others) > len(broadcast) or any(call.reductions):
        return False
    is_by_group = call.split in ("m", "n") and any(x.ndim > 2 for x in others)
    return not is_by_group and not any(isinstance(x, Index) for x in extras)


def _shared_axes(call: Product, others: dict[int, Any]) -> Iterator[dict[Any, int]]:
    """For each axis of the result that can be cut, its place in each tensor that has it.

    Offsets count along the whole of their axis, and a gate pairs columns.
    """
    shape, ranks = call.shape, {"a": call.a.ndim, "b": call.b.ndim}
    matrix = "m" * (ranks["a"] > 1) + "n" * (ranks["b"] > 1)
    batch = len(shape) - len(matrix)
    for place, axis in enumerate("p" * batch + matrix):
        if axis == call.split or (axis == "n" and (call.gate or call.activation in GATED)):
            continue
        if axis == "p" and call.split:
            continue
        places = {"m": {"a": ranks["a"] - 2}, "n": {"b": ranks["b"] - 1}}.get(axis) or {
            name: rank - 2 - (batch - place) for name, rank in ranks.items()
        }
        if call.bias is not None and (axis == "n" or not call.split):
            places["bias"] = call.bias.ndim - (len(shape) - place)
        whole = {
            name: x
            for name, x in places.items()
            if x >= 0 and getattr(call, name).shape[x] == shape[place]
        }
        yield _broadcast(others, shape, place) | whole
