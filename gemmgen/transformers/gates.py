"""Proves a module's gate equal to an activation or an epilogue.

The gate is recorded at every call, since nothing less shows a change in all that it may read.
Only a new recording is translated.
"""

from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gemmgen.model.errors import Error
from gemmgen.model.spec import Gate
from gemmgen.tracing.activations import PLAIN
from gemmgen.tracing.tracer import trace
from gemmgen.transformers.operations import OPERATIONS
from gemmgen.transformers.recording import COLUMNS, WHOLE, Expression, record

_GATED: dict[str | None, str] = {"silu": "swiglu", "gelu": "geglu"}
_failures: WeakKeyDictionary[nn.Module, tuple[object, ...]] = WeakKeyDictionary()


class Fused(NamedTuple):
    """The options that make a product apply the gate. `epilogue` is a function or its trace."""

    activation: str | None
    gate: Gate | None
    epilogue: Any = None


def own_gate(module: nn.Module) -> Any:
    return module._apply_gate if module.has_gate else module.act_fn


def fused_gate(module: nn.Module, x: Tensor, up: Tensor, bias: Tensor | None) -> Fused | None:
    """How the product `x @ up.mT + bias` can apply the gate, or None if that must be called."""
    if _has_hooks(module):
        return None
    like = up if up.requires_grad else bias if bias is not None and bias.requires_grad else x
    expression = _recorded(module, up.shape[1], _product_type(x), like)
    if expression is None:
        return None
    if not is_dynamo_compiling():
        return _translated(expression, module.has_gate)
    if (names := _names_for(expression, module.has_gate)) is None:
        return None
    activation, gate = names
    return Fused(activation, gate, None if activation else partial(_evaluated, expression))


def _recorded(module: nn.Module, width: int, dtype: torch.dtype, like: Tensor) -> Expression | None:
    """What the module's gate computes, or None if that cannot be recorded.

    A gate that failed is not tried again: it is always right to call one, and a try is slow.
    """
    gate = own_gate(module)
    if is_dynamo_compiling():
        return record(gate, width, dtype, like)
    attempt = id(getattr(gate, "__func__", gate)), *map(id, module._modules.values()), dtype
    if _failures.get(module) == attempt:
        return None
    if (expression := record(gate, width, dtype, like)) is None:
        _failures[module] = attempt
    return expression


def _product_type(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_lowered = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_lowered else x.dtype


def _has_hooks(module: nn.Module) -> bool:
    """Whether a hook would see a part of `module` being called. No public name tells."""
    every_module = nn.modules.module
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return True
    return _parts_have_hooks(module)


def _parts_have_hooks(module: nn.Module) -> bool:
    # `children` takes several times as long.
    for x in module._modules.values():
        if x is not None and (
            x._forward_hooks or x._forward_pre_hooks or x._backward_hooks or _parts_have_hooks(x)
        ):
            return True
    return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_for(expression: Expression, has_gate: bool) -> tuple[str | None, Gate | None] | None:
    """The names of the fused activation and gate, or None if the gate must be called.

    Dynamo runs this as plain Python, and can pass on no trace.
    """
    fused = _translated(expression, has_gate)
    return None if fused is None else (fused.activation, fused.gate)


@lru_cache(maxsize=256)
def _translated(expression: Expression, has_gate: bool) -> Fused | None:
    gates = _gates_in(expression)
    if len(gates) != 1 or (None in gates) == has_gate:
        return None
    (gate,) = gates
    if name := _name_of(expression, gate):
        return Fused(name, gate)

    try:
        return Fused(None, gate, trace(partial(_evaluated, expression), 1 + has_gate))
    except Error:
        # An operation was given an argument that its NumPy form does not take.
        return None


def _gates_in(operand: Any) -> set[Gate | None]:
    """Each way in which an expression takes the input's columns."""
    if not isinstance(operand, tuple):
        return set()
    return {operand[1]} if operand[0] == COLUMNS else set().union(*map(_gates_in, operand[1]))


def _evaluated(operand: Any, *parts: Any) -> Any:
    if not isinstance(operand, tuple):
        return operand
    name, operands, keywords = operand
    if name == COLUMNS:
        return parts[operand[2]]
    return OPERATIONS[name](*(_evaluated(x, *parts) for x in operands), **dict(keywords))


def _name_of(expression: Expression, gate: Gate | None) -> str | None:
    if gate is None:
        return _activation_of(expression, WHOLE)
    name, factors, keywords = expression
    if name == "mul" and not keywords and len(factors) == 2:
        for activated, up in (factors, factors[::-1]):
            if up == (COLUMNS, gate, 1):
                return _GATED.get(_activation_of(activated, (COLUMNS, gate, 0)))
    return None


def _activation_of(operand: Any, columns: Expression) -> str | None:
    """The named activation that an expression applies to those columns, if that is all it does."""
    if not isinstance(operand, tuple) or operand[1] not in ((columns,), (columns, False)):
        return None
    name = "gelu_tanh" if ("approximate", "tanh") in operand[2] else operand[0]
    return name if name in PLAIN else None
