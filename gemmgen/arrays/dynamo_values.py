"""The real values behind Dynamo's variables. Only `torch_private` uses this."""

import gc
import operator
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import getattr_static
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any

from gemmgen.model.errors import ArgumentTypeError

_LIBRARIES = ("gemmgen", "numpy", "torch", "contextlib")
_HOLDERS = (CellType, list, dict, set, deque)


def builder(name: str, variable: Any, effects: Any, sources: list[str]) -> Callable[[Any], Any]:
    """Returns what makes the real value of one of Dynamo's variables, given those of `sources`.

    They are expressions in the compiled function's arguments and globals, and this adds to them.
    """

    def made(make: Callable[..., Any], *parts: Any) -> Callable[[Any], Any]:
        each = [None if x is None else builder(name, x, effects, sources) for x in parts]
        return lambda values: make(*[x and x(values) for x in each])

    # A cell's source is that of its contents, and the compiled code may have set it since.
    is_cell, source = type(variable).__name__ == "CellVariable", variable.source
    if source is not None and not is_cell and re.search(r"\b[LG]\[", source.name):
        sources.append(source.name)
        return operator.itemgetter(len(sources) - 1)
    match type(variable := variable.realize()).__name__:
        case "NestedUserFunctionVariable":
            make = partial(_function, variable.get_code(), variable.f_globals)
            return made(make, variable.defaults, variable.kwdefaults, variable.closure)
        case "CellVariable":
            return made(CellType, effects.load_cell(variable))
        case "UserMethodVariable":
            return made(partial(MethodType, variable.fn), variable.obj)
        case "FunctoolsPartialVariable":
            parts = variable.func, *variable.args, *variable.keywords.values()
            return made(partial(_partial, [*variable.keywords]), *parts)
        case "TupleVariable" | "ListVariable":
            return made(lambda *x: x, *variable.items)
        case "SymNodeVariable":
            value = variable.evaluate_expr()
        case _ if variable.is_python_constant():
            value = variable.as_python_constant()
        case _:
            raise ArgumentTypeError(
                f"{name} uses a {variable.python_type_name()} that the compiled code makes;"
                " make it outside, or pass its tensors and numbers in extras="
            )
    return lambda values: value


def _function(code: Any, scope: Any, defaults: Any, by_name: Any, cells: Any) -> FunctionType:
    function = FunctionType(code, scope, None, defaults, cells)
    function.__kwdefaults__ = by_name
    return function


def _partial(names: list[str], function: Any, *parts: Any) -> Any:
    count = len(parts) - len(names)
    return partial(function, *parts[:count], **dict(zip(names, parts[count:], strict=True)))


@contextmanager
def refusing_stale_reads(name: str, arguments: Any, effects: Any) -> Iterator[None]:
    """Refuses code that reads what the compiled code changes, since it would see the old value."""
    read: set[str] = set()
    roots = [arguments]

    def note(frame: FrameType, *_: Any) -> None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            names = frame.f_code.co_names
            read.update(names)
            roots.extend([*frame.f_locals.values(), *map(frame.f_globals.get, names)])

    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(tracer)
    for stale in _changed(_reachable(roots, read), read, effects):
        raise ArgumentTypeError(
            f"{name} reads {stale}, which the compiled code sets; pass it in extras="
        )


def _changed(objects: dict[int, Any], names: set[str], effects: Any) -> Iterator[str]:
    for owner, changes in effects.store_attr_mutations.items():
        if owner.source:
            yield from (x for x in changes.keys() & names if not changes[x].is_tensor())
    for key, variable in effects.id_to_variable.items():
        if isinstance(found := objects.get(key), _HOLDERS) and effects.is_modified(variable):
            is_cell = isinstance(found, CellType)
            yield "a variable of its closure" if is_cell else f"a {type(found).__name__}"


def _reachable(roots: list[Any], names: set[str]) -> dict[int, Any]:
    """By their ids, the objects that code with only these names of attributes can get to."""
    found: dict[int, Any] = {}
    while roots:
        if id(each := roots.pop()) in found:
            continue
        found[id(each)] = each
        if isinstance(each, FunctionType):
            roots += each.__closure__ or ()
        elif isinstance(each, (*_HOLDERS, tuple, partial, MethodType)):
            roots += [x for x in gc.get_referents(each) if not isinstance(x, type)]
        # A module of PyTorch's keeps its children apart.
        children = getattr_static(each, "_modules", None)
        roots += [getattr_static(each, x, None) for x in names]
        roots += children.values() if isinstance(children, dict) else ()
    return found
