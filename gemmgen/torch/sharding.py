"""The ways in which DTensor may share a product among devices."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from gemmgen.arrays import torch_private
from gemmgen.torch import operators
from gemmgen.torch.product import Product
from gemmgen.tracing.activations import GATED


def register() -> None:
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor.experimental import register_sharding

    # Without this, one call's placements could be taken for another's with an activation.
    if key_by_options := torch_private.key_sharding_by_options(list(operators.PRODUCTS)):
        for operator, form in operators.PRODUCTS.items():
            register_sharding(operator)(partial(_placements, form))
        key_by_options()


def _placements(form: Callable[..., Product], *arguments: Any) -> list[tuple[list[Any], ...]]:
    """Each choice for one axis of the mesh: the result's placement, and then the tensors'."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    call = form(*arguments)
    choices = [{x: Shard(y) for x, y in axes.items()} for axes in _shared_axes(call)]
    is_linear = call.activation is None and call.bias is None
    # Each device would round its own part, and the narrow types saturate.
    if is_linear and (call.out_dtype is None or call.out_dtype.itemsize > 1):
        choices += [{"result": Partial(), name: Partial()} for name in "ab"]
        if call.split != "k":
            a, b = Shard(call.a.ndim - 1), Shard(max(call.b.ndim - 2, 0))
            choices.append({"result": Partial(), "a": a, "b": b})
    given = [name for name, x in zip(call._fields, call[:4], strict=False) if x is not None]
    return [
        ([x.get("result", Replicate())], [x.get(name, Replicate()) for name in given])
        for x in [{}, *choices]
    ]


def _shared_axes(call: Product) -> Iterator[dict[str, int]]:
    """For each axis of the result that can be cut, its place in each tensor that has it.

    Offsets count along the whole of their axis, and a gate pairs columns.
    """
    shape, ranks = call.shape, {"a": call.a.ndim, "b": call.b.ndim}
    matrix = "m" * (ranks["a"] > 1) + "n" * (ranks["b"] > 1)
    batch = len(shape) - len(matrix)
    for place, axis in enumerate("p" * batch + matrix):
        if axis == call.split or (axis == "n" and call.activation in GATED):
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
        yield {"result": place, **whole}
