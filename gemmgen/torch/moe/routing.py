"""Sorts tokens' choices of experts, and moves rows between the tokens' order and the sorted one."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen import api
from gemmgen.arrays.array import parse_dtype
from gemmgen.arrays.taken import Taken
from gemmgen.calls.sorting import prepared_sort
from gemmgen.model import sorting
from gemmgen.model.errors import ArgumentError
from gemmgen.torch.warm.scripts import launch_on, on_tensors

# In entries. Each array starts on 16 bytes, so that a new number of tokens needs no new kernel.
_ALIGNMENT = 4
_SORTS_TENSORS = sorting.IDS, sorting.ORDER, sorting.OWNERS, sorting.PLACES, sorting.ENDS
_ones: dict[tuple[torch.device, torch.dtype], Tensor] = {}


class Routes(NamedTuple):
    """Where the sort has put each choice, as int32 tensors.

    Each sorted row has the number of its choice in `order`, and of its token in `owners`; `places`
    has each choice's row, and `ends` each expert's end. A dropped choice has the place -1, and the
    rows past the last end have -1 as their order and owner.
    """

    order: Tensor
    owners: Tensor
    places: Tensor
    ends: Tensor

    @staticmethod
    def memory_for(ids: Tensor, groups: int) -> Tensor:
        return ids.new_empty(3 * _padded(ids.numel()) + groups, dtype=torch.int32)

    @staticmethod
    def within(memory: Tensor, ids: Tensor) -> "Routes":
        count, pitch = ids.numel(), _padded(ids.numel())
        order, owners, places = (memory[i * pitch : i * pitch + count] for i in range(3))
        return Routes(order, owners, places.view(ids.shape), memory[3 * pitch :])


def _padded(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _check_ids(ids: Tensor, groups: int) -> None:
    """Refuses wrong ids on the host. A GPU drops any choice outside the experts."""
    if ids.is_cpu and ids.numel():
        on_tensors(_check_range, ids, groups)


def _check_range(ids: Tensor, groups: int) -> None:
    least, most = map(int, ids.aminmax())
    if least < -1 or most > groups:
        place = ((ids < -1) | (ids > groups)).nonzero()[0].tolist()
        raise ArgumentError(
            f"ids{place} is {ids[*place]}; it must be an expert's, from 0 to {groups - 1},"
            f" or -1 or {groups} for none"
        )


def as_an_index(ids: Tensor, groups: int) -> Tensor:
    """`ids` as an index for `take`, which on the CPU accepts only -1 for no expert."""
    _check_ids(ids, groups)
    if not ids.is_cpu:
        return ids
    index = ids.new_empty(ids.shape)
    on_tensors(_write_index, index, ids, groups)
    return index


def _write_index(index: Tensor, ids: Tensor, groups: int) -> None:
    index.copy_(ids).masked_fill_(ids == groups, -1)


def sorted_choices(ids: Tensor, groups: int) -> tuple[Tensor, Routes]:
    """Sorts `ids`, which is (tokens, top). Returns the Routes' memory, and the Routes."""
    _check_ids(ids, groups)
    routes = Routes.within(memory := Routes.memory_for(ids, groups), ids)
    sizes = parse_dtype("ids", ids.dtype), ids.numel(), ids.shape[1], groups
    tensors = dict(zip(_SORTS_TENSORS, (ids.contiguous(), *routes), strict=True))
    launch_on(partial(prepared_sort, *sizes), tensors)
    return memory, routes


def _sorted_memory(ids: Tensor, groups: int) -> Tensor:
    return sorted_choices(ids, groups)[0]


def summed(rows: Tensor | Taken, like: Tensor) -> Tensor:
    """The sums in float32 along the middle axis, for rows of the type and device of `like`."""
    count, terms, width = rows.shape
    # The result is no view, since autograd would not let a caller add to one in place.
    sums = like.new_empty(count, width)
    api.gemm(_one(like).expand(1, int(terms)), rows, out=sums.view(count, 1, width))
    return sums


def _one(like: Tensor) -> Tensor:
    """A 1 x 1 tensor of ones, which is kept to spare each call a launch.

    One that is made while a graph is captured has not been filled, so that is not kept.
    """
    if (one := _ones.get(key := (like.device, like.dtype))) is None:
        if like.is_cuda and torch.cuda.is_current_stream_capturing():
            return like.new_ones(1, 1)
        one = _ones[key] = torch.ones(1, 1, dtype=like.dtype, device="cpu").to(like.device)
    return one


def route(ids: Tensor, groups: int) -> Routes:
    """The Routes of `ids`, through an operator that compilers can record."""
    if groups > sorting.MOST_GROUPS:
        raise ArgumentError(f"there are {groups} experts; the limit is {sorting.MOST_GROUPS}")
    return Routes.within(_route(ids, groups), ids)


def spread(x: Tensor, routes: Routes) -> Tensor:
    """Each sorted row's token."""
    return _moved(x, routes.owners.unsqueeze(1), routes.places)


def combined(rows: Tensor, routes: Routes) -> Tensor:
    """The sum of each token's sorted rows."""
    return _moved(rows, routes.places, routes.owners.unsqueeze(1))


def _move(rows: Tensor, picks: Tensor, inverse: Tensor) -> Tensor:
    """The sum of the picked rows for each row of `picks`. The `inverse` ones give the gradient."""
    return summed(Taken(rows.detach(), picks, 0), rows)


def _keep_picks(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _move_back(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _moved(gradient, *ctx.saved_tensors[::-1]), None, None


_route = torch.library.custom_op("gemmgen::_route", _sorted_memory, mutates_args=())
_route.register_fake(Routes.memory_for)
_moved = torch.library.custom_op("gemmgen::_moved", _move, mutates_args=())
_moved.register_fake(lambda rows, picks, inverse: rows.new_empty(picks.shape[0], rows.shape[1]))
_moved.register_autograd(_move_back, setup_context=_keep_picks)
