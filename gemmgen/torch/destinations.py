"""A plain call's `out` in compiled code, where PyTorch may move it, copy it or merge it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.arrays.torch_private import may_be_a_traced_view
from gemmgen.torch.packing import mapped


def moved_to(written: list[Tensor], out: Any) -> Any:
    """`out`, with a word in place of each tensor that is written. An index is only read."""
    if isinstance(out, Taken):
        return Taken(moved_to(written, out.source), out.index, out.axis)
    if isinstance(out, Tensor):
        written.append(out)
        return "written"
    return mapped(lambda x: moved_to(written, x), out, (Taken, Tensor))


def keeps_elements(out: Any, counts: Any) -> bool:
    """Whether a call may leave a part of `out` as it was."""
    wrapped: list[Any] = []
    mapped(wrapped.append, out, (Taken, Quantized))
    return counts is not None or len(wrapped) > 0


def around_views(write: Callable[..., None], *arguments: Any) -> None:
    """Has the operator write each traced view, in its last argument, through a tensor of its own.

    PyTorch makes such a view again for the operator, and often at the wrong place: it drops a
    symbolic offset, and miscounts that of a base which is itself a slice.
    """
    *others, outputs = arguments
    wholes = [torch.empty_like(x) if may_be_a_traced_view(x) else x for x in outputs]
    write(*others, wholes)
    for out, whole in zip(outputs, wholes, strict=True):
        if whole is not out:
            out.copy_(whole)


def with_outputs(
    given: dict[str, Any], before: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, Any]:
    """A running call's arguments, with `outputs` back in `out` and holding what they held `before`.

    Inductor drops a `clone` that it thinks needless. It then takes its own copy of `out` from the
    wrong offset, or gives one tensor as both an operand and `out`.
    """
    for old, new in zip(before, outputs, strict=False):
        if old.data_ptr() != new.data_ptr():
            new.copy_(old)
    by_storage, each = {_storage_of(x): x for x in outputs}, iter(outputs)

    def apart(name: str, value: Any) -> Any:
        def copied_if_written(x: Tensor) -> Tensor:
            out = by_storage.get(_storage_of(x))
            return x if out is None or (name == "c" and x.is_set_to(out)) else x.clone()

        return mapped(copied_if_written, value)

    given = {name: apart(name, x) for name, x in given.items()}
    return {**given, "out": mapped(lambda _: next(each), given["out"], str)}


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
