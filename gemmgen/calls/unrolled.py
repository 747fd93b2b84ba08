"""Writes the steps of a warm call as straight-line Python, for one Pattern.

Over a few arrays, a loop or a `map` costs more than what it reads, and most calls have no use for
most steps.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import cycle
from operator import itemgetter
from textwrap import indent
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from gemmgen.arrays.snapshots import Snapshot, snapshot_of
from gemmgen.calls.patterns import Pattern, Values
from gemmgen.model.configuration import current

Recognizer = Callable[[Values, Mapping[str, Any]], bool]
"""Says whether a call's values and options have an earlier one's kinds and constants."""


class Steps(NamedTuple):
    """What a replay calls. Those that are None are left out."""

    strides: Callable[[Any], tuple[int, ...]]
    matches: Callable[..., bool]
    known_sizes: Callable[[Any], Any]
    new_sizes: Callable[[Any], Any]
    allocators: Sequence[Callable[..., Any]]
    stream: Callable[[], int]
    scratch: Callable[[int, Any, int], tuple[object, int]]
    device: Any
    address: Callable[[Any], int]
    known_launch: Callable[[Values], Callable[[], None] | None]
    bind: Callable[..., Callable[[], None] | None]
    check_indices: Callable[..., None]
    note_writes: Callable[[Values], object] | None
    launch_with_tables: Callable[..., None] | None


_READ = """
    try:
        geometry = {geometry}
    except RuntimeError:
        return None  # A nested tensor has no shape.
    if not matches({given}) or not (found := known_sizes(geometry) or new_sizes(geometry)):
        return None
    number, sized = found
    {places} = {addresses}
"""
# Sizes that are not kept have no number, and must be met again to get one.
_READ_UNLESS_UNCHANGED = """
    global recent
    ids, copies, windows, _, reading = recent
    if {ids} == ids and copies == windows:
        geometry, number, sized, {places} = reading
    else:
        {read}
        if number and next(is_due):
            recent = *snapshot_of({arrays}), (geometry, number, sized, {places})
"""
_READINGS_FOR_A_SNAPSHOT = 64
"""A snapshot takes as long as several readings, and the same arrays may never come again."""
_RUN = """
def function(values):
    {values} = values
    {read}
    prepared, has_workspace, made, _, limits = sized
    {allocations}
    where, workspace = stream(), 0
    if has_workspace:
        owner, workspace = scratch(prepared.workspace_bytes, device, where)
    key = number, where, workspace, {arguments}
    if not (launch := known_launch(key) or bind(key, geometry, sized, values)):
        return None
    if limits:
        check_indices(limits, {arrays})
    {note_writes}
    {launch}
    return {result}
"""


def runner(
    pattern: Pattern,
    values: Values,
    steps: Steps,
    written: Sequence[int],
    results: Sequence[int] | int,
) -> Callable[[Values], Any]:
    """Returns a function from values like these to the result, or to None for a full call.

    `written` and `results` are places among the given arrays, the made ones, the Pointers and the
    composites, in that order.
    """
    names = tuple(f"x{i}" for i in range(len(values)))
    given, numbers, pointers, composites = (x.of(names) for x in pattern[1:])
    made = [f"y{i}" for i in range(len(steps.allocators))]
    every = [*given, *made, *pointers, *composites]
    places = [f"address_of_{x}" for x in given]
    # Numbers are text, since 0.0 equals -0.0 and a result can tell them apart.
    arguments = *places, *(f"address({x})" for x in made), *(f"repr({x})" for x in numbers)
    objects = steps._asdict()
    read = _READ.format(
        geometry=_tuple([*(f"{x}.shape" for x in given), *(f"strides({x})" for x in given)]),
        given=", ".join(given),
        places=_tuple(places),
        addresses=_tuple(f"address({x})" for x in given),
    )
    if {*map(type, pattern.arrays.of(values))} == {np.ndarray}:
        read = _READ_UNLESS_UNCHANGED.format(
            ids=_tuple(f"id({x})" for x in given),
            places=", ".join(places),
            read=indent(read, "    "),
            arrays=_tuple(given),
        )
        is_due = cycle([True, *[False] * (_READINGS_FOR_A_SNAPSHOT - 1)])
        objects |= {"recent": (*Snapshot(), ()), "is_due": is_due, "snapshot_of": snapshot_of}
    source = _RUN.format(
        values=_tuple(names),
        read=read,
        allocations="; ".join(f"{x} = allocators[{i}](*made[{i}])" for i, x in enumerate(made)),
        arguments=", ".join(arguments),
        arrays=_tuple(given),
        note_writes=f"note_writes({_tuple(every[i] for i in written)})" * bool(steps.note_writes),
        launch=(
            f"launch_with_tables(launch, {_tuple(pointers)}, where)"
            if steps.launch_with_tables
            else "launch()"
        ),
        result=every[results] if isinstance(results, int) else _tuple(every[i] for i in results),
    )
    return _defined(source, objects)


def recognizer(pattern: Pattern, given: Values, options: Mapping[str, Any]) -> Recognizer:
    """A test for calls like this one. It passes none with tuples, composites, or constants that
    must be read."""
    values = (*given, *options.values())
    if tuple in map(type, values) or not isinstance(pattern.constants, itemgetter):
        return lambda values, options: False
    names = tuple(f"x{i}" for i in range(len(values)))
    objects: dict[str, Any] = {"current": current, "settings": current(), "named": [*options]}
    tests, constants = ["current() == settings"], pattern.constants(names)
    for name, value in zip(names, values, strict=True):
        objects[f"type_of_{name}"] = type(value)
        tests.append(f"{name} is None" if value is None else f"type({name}) is type_of_{name}")
        if name in constants and value is not None:
            objects[f"first_{name}"] = value
            tests.append(f"{name} == first_{name}")
    source = f"""
def function(values, options):
    if {"[*options] != named" if options else "options"} or len(values) != {len(values)}:
        return False
    {_tuple(names)} = values
    return {" and ".join(tests)}
"""
    return _defined(source, objects)


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{x}, ' for x in names)})"


def _defined(source: str, objects: dict[str, Any]) -> Callable[..., Any]:
    exec(_compiled(source), objects)
    function = objects.pop("function")
    # Python specializes code for the globals that it meets, so each function needs its own.
    function.__code__ = function.__code__.replace()
    return function  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<warm call>", "exec")
