"""The warm path: finds an earlier call that a new one is like, so that it can skip the checks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, cast

from gemmgen.arrays.array import Array, Device, QuickLibrary
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.calls.launch import borrowed_in
from gemmgen.calls.options import Settings
from gemmgen.calls.patterns import (
    Pattern,
    Values,
    flattened,
    pattern_of,
    with_arrays,
    with_their_parts,
)
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.replay import Replay
from gemmgen.calls.unrolled import Recognizer, recognizer
from gemmgen.model.configuration import current
from gemmgen.tracing.tracer import Trace

Make = Callable[[Values, Mapping[str, Any]], tuple[Call, Prepared | None]]
"""Makes a call in full. It gives no kernel for one that is empty, or is not to be replayed."""
Resolve = Callable[[Values, Mapping[str, Any], Device], tuple[Call, Prepared]]
"""Checks a call on Placeholders, and finds the kernel that the device would run."""
Diversion = Callable[[Resolve, Values, Mapping[str, Any]], Any]
"""Takes a call in place of making it, and gives its result."""

_Entry = tuple[Recognizer, Replay]

_diversion: ContextVar[Diversion | None] = ContextVar("diversion", default=None)
MOST_CONSTANTS, MOST_VARIANTS = 1024, 16


@contextmanager
def diverted(diversion: Diversion) -> Iterator[None]:
    """Sends this thread's calls that are not warm to `diversion`. None on stand-ins is warm."""
    token = _diversion.set(diversion)
    try:
        yield
    finally:
        _diversion.reset(token)


def as_traced(options: Mapping[str, Any], settings: Settings) -> Mapping[str, Any]:
    """The options, with the call's Trace for its epilogue, which need not give the same again."""
    if not (settings.epilogue and "epilogue" in options):
        return options
    return {**options, "epilogue": Trace(settings.epilogue, settings.returns_tuple)}


class _Known(NamedTuple):
    """A Pattern's replays by their constants, the newest first."""

    pattern: Pattern
    entries: dict[Values, list[_Entry]]


class Replays:
    """Runs one function's calls, warm where it can. `names` are its positional arguments'."""

    def __init__(self, names: Sequence[str], make: Make, resolve: Resolve) -> None:
        self._names, self._make, self._resolve = names, make, resolve
        self._known: dict[Values, _Known] = {}
        self._latest: _Entry | None = None

    def run(self, given: Values, options: Mapping[str, Any]) -> Any:
        values = (*given, *options.values()) if options else given
        if latest := self._latest:
            recognizes, replay = latest
            if recognizes(values, options) and (made := replay.run(values)) is not None:
                return made
        kinds = (current(), *options, *map(type, values))
        # The kinds of a call that needs flattening are never known as they stand.
        if (known := self._known.get(kinds)) is None:
            is_flat = tuple not in kinds
            values, kinds = (
                with_their_parts(values, kinds) if is_flat else flattened(given, options)
            )
            if (known := self._known.get(kinds)) is None:
                return self._in_full(given, options)
        constants = known.pattern.constants(values)
        for entry in known.entries.get(constants, ()):
            # Before the run, which may be the one that clears them all.
            self._latest = entry
            if (made := entry[1].run(values)) is not None:
                return made
        return self._in_full(given, options, constants)

    def _in_full(self, given: Values, options: Mapping[str, Any], constants: Values = ()) -> Any:
        if diversion := _diversion.get():
            return diversion(self._resolve, given, options)
        # An epilogue is called once in each call.
        traced = next((x for x in constants if type(x) is Trace), None)
        call, prepared = self._make(given, {**options, "epilogue": traced} if traced else options)
        if prepared:
            self.remember(given, options, call, prepared)
        return call.result

    def remember(
        self, given: Values, options: Mapping[str, Any], call: Call, prepared: Prepared
    ) -> None:
        """Keeps a call for replay, if its arrays are of one library and it has no list."""
        # Unlike isinstance, this is cached for a protocol.
        if call.may_wait or not issubclass(type(call.library), QuickLibrary):
            return
        if borrowed_in(call.operands):
            return
        settings, library = call.settings, cast(QuickLibrary, call.library)
        kinds = flattened(given, options)[1]
        known = self._known.get(kinds)
        pattern = known.pattern if known else pattern_of(self._names, given, options, settings)
        if pattern is None:
            return
        options = as_traced(options, settings)
        values = flattened(given, options)[0]
        arrays = pattern.arrays.of(values)
        if not all(
            isinstance(x := call.operands.get(name), Array)
            and x.owner is array
            and type(x.library) is type(library)
            for name, array in zip(pattern.arrays.names, arrays, strict=True)
        ):
            return
        entries = self._known.setdefault(kinds, _Known(pattern, {})).entries
        if len(entries) >= MOST_CONSTANTS:
            entries.clear()
        alike = entries.setdefault(pattern.constants(values), [])
        geometry = (*(x.shape for x in arrays), *map(library.shortcuts().strides, arrays))
        replay = next(
            (x for _, x in alike if x.matches(*arrays) and x.serves(call, prepared, values)), None
        )
        if replay is None:
            replay = Replay(pattern, call, values, geometry)
            entry = recognizer(pattern, given, options), replay
            alike[:] = [entry, *alike][:MOST_VARIANTS]
        elif not any(isinstance(x, Table) for x in call.operands.values()):
            # Only now, so that a program whose sizes never change pays nothing for this.
            replay.record(geometry, partial(self._resolved, given, options, call.device))
        replay.add(geometry, call, prepared)

    def clear(self) -> None:
        self._known.clear()
        self._latest = None

    def _resolved(
        self, given: Values, options: Mapping[str, Any], device: Device, arrays: Sequence[Any]
    ) -> tuple[Call, Prepared]:
        swapped = with_arrays((*given, *options.values()), arrays)
        named = dict(zip(options, swapped[len(given) :], strict=True))
        return self._resolve(swapped[: len(given)], named, device)
