"""Defines operators, and finds the shortest way from their Autograd kernels to their work.

They are registered by hand, since torch.library.custom_op adds more host time than a call takes.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import DispatchKey, Tensor

from gemmgen.arrays import torch_private
from gemmgen.arrays.torch_library import has_tangent

Way = Literal["autograd", "backend"]

library = torch.library.Library("gemmgen", "DEF")

_AUTOGRAD = (
    DispatchKey.AutogradFunctionality,
    DispatchKey.AutogradOther,
    DispatchKey.AutogradNestedTensor,
)
_PASSED = (
    DispatchKey.AutogradCPU,
    DispatchKey.AutogradCUDA,
    DispatchKey.ADInplaceOrView,
    DispatchKey.Conjugate,
    DispatchKey.BackendSelect,
)
_AUTOCAST = {DispatchKey.AutocastCPU: "cpu", DispatchKey.AutocastCUDA: "cuda"}
_BODIES: dict[Any, Callable[..., Any]] = {}
_known_keys: dict[int, Any] = {}


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any] | None) -> Any:
    """An operator. Without a `fake`, tracers go through `real` and record what that calls."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    # The kernels read a lazy conjugate as it lies.
    library.impl(name, torch.library.fallthrough_kernel, "Conjugate")
    if fake:
        torch.library.register_fake(f"gemmgen::{name}", fake, lib=library)
    operator = getattr(torch.ops.gemmgen, name).default
    _BODIES[operator] = real
    return operator


def needs_history(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return torch_private.may_have_tangents() and any(
        has_tangent(x) for x in tensors if x is not None
    )


def may_record() -> bool:
    """Whether any tensor's history could matter. The plain calls refuse to lose one."""
    return torch.is_grad_enabled() or torch_private.may_have_tangents()


def below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """Continues from an Autograd kernel's `keys`, which a direct call lacks."""
    if keys is None or (rest := keys_below(keys)) is None:
        return _BODIES[operator](*arguments)
    return operator.redispatch(rest, *arguments)


def keys_below(keys: Any) -> Any:
    """The keys that follow autograd's, or None if no mode or transform needs the dispatcher."""
    number = keys.raw_repr()
    if number not in _known_keys:
        while any(map(keys.has, _AUTOGRAD)):
            keys = keys.remove(keys.highestPriorityTypeId())
        is_backend = keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)
        _known_keys[number] = None if is_backend else keys
    return _known_keys[number]


def _way(keys: Any) -> Way | None:
    way: Way = "autograd" if keys.has(DispatchKey.AutogradFunctionality) else "backend"
    while keys.highestPriorityTypeId() in _PASSED:
        keys = keys.remove(keys.highestPriorityTypeId())
    return way if keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA) else None


def _autocast_device(keys: Any) -> str | None:
    first = keys.highestPriorityTypeId()
    return _AUTOCAST[first] if first in _AUTOCAST and _way(keys.remove(first)) else None


direct_way = torch_private.keys_finder(_way)
"""Where the dispatcher would take an operator on some tensors, if nothing else would see it."""
autocast_device = torch_private.keys_finder(_autocast_device)
"""The type of device whose autocast would see an operator, if nothing else would."""
