"""The warm path. A call that is like an earlier one in all but its addresses skips the checks.

Each step here costs a part of a microsecond, and a launch about five, so loops and calls are few.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, cast, get_args

from gemmgen.arrays.array import CPU, Array, QuickLibrary, alignment_of
from gemmgen.arrays.libraries import is_array
from gemmgen.calls.bind import Call
from gemmgen.calls.check import check_offsets, cut_of
from gemmgen.calls.launch import bound, workspace_for
from gemmgen.calls.overlap import check_outputs
from gemmgen.calls.prepared import Prepared
from gemmgen.model.config import Config
from gemmgen.model.formula import Index
from gemmgen.model.roles import ROLES, numbered
from gemmgen.runtime.cpu import thread_count
from gemmgen.tracing.tracer import Trace

_MOST_SHAPES, _MOST_VARIANTS, _MOST_LAUNCHES = 1024, 16, 8192
# Values that cannot change. So are types of elements.
_CONSTANTS = (type(None), int, float, complex, str, Index, Trace, *get_args(Config))
_OPERANDS = {role.argument: name for name, role in ROLES.items()}

Values = tuple[Any, ...]

_launches: dict[Values, Callable[[], None]] = {}
"""By replay, stream and addresses. An allocator gives the same ones again and again."""
# A forked child has none of the threads that they would run on.
os.register_at_fork(after_in_child=_launches.clear)


class _Replay:
    """An earlier call, ready to run at other addresses. It holds no array.

    `names` are the operands that the caller's arrays are, in their order.
    """

    def __init__(
        self, call: Call, prepared: Prepared, names: Sequence[str], arrays: Values
    ) -> None:
        library, device = cast(QuickLibrary, call.library), call.device
        self.matches, self._address, self._note_writes = library.shortcuts(arrays)
        self._prepared, self._library, self._device = prepared, library, device
        self._operands = {
            x: y._replace(owner=None) if isinstance(y, Array) else y
            for x, y in call.operands.items()
        }
        # On the CPU, the number of threads is what may change instead.
        self._stream = thread_count if device == CPU else library.stream_finder(device)
        self._threads = thread_count() if device == CPU else None
        made = {x: y for x, y in call.operands.items() if x in call.made and isinstance(y, Array)}
        self._allocators = [
            library.allocator(tuple(x.owner.shape), x.layout.dtype, device) for x in made.values()
        ]
        self._names = [*names, *made]
        self._outputs = [x.name for x in call.problem.spec.outputs]
        self._given = [name for name in self._outputs if name not in made]
        self._written = _selector([self._names.index(x) for x in self._given])
        results = [self._names.index(name) for name in self._outputs]
        self._result = (
            _selector(results) if isinstance(call.result, tuple) else itemgetter(*results)
        )
        self._has_workspace = bool(prepared.workspace_bytes or prepared.kernel.interface.repacked)
        reads_offsets = device == CPU and "offsets" in names
        self._offsets = (names.index("offsets"), *cut_of(call.problem)) if reads_offsets else None

    def run(self, arrays: Values) -> Any:
        """The result; or None, with nothing written, if the addresses are aligned otherwise."""
        for allocate in self._allocators:
            arrays += (allocate(),)
        stream, workspace = self._stream(), 0
        if self._has_workspace:
            _owner, workspace = workspace_for(self._prepared, self._device, self._library, stream)
        key = (self, stream, workspace, *map(self._address, arrays))
        launch = _launches.get(key) or self._bind(key)
        if launch is None:
            return None
        if self._offsets:
            place, axis, length = self._offsets
            check_offsets(arrays[place], axis, length)
        if self._given:
            self._note_writes(self._written(arrays))
        launch()
        return self._result(arrays)

    def _bind(self, key: Values) -> Callable[[], None] | None:
        _, stream, workspace, *addresses = key
        if self._threads not in (None, stream):
            return None
        moved = {}
        for name, address in zip(self._names, addresses, strict=True):
            before = self._operands[name]
            assert isinstance(before, Array)
            if alignment_of(address) != before.layout.alignment or (before.address and not address):
                return None
            moved[name] = Array(before.layout, address, self._device, self._library, None)
        if self._given:
            inputs = {name: x for name, x in moved.items() if name not in self._outputs}
            check_outputs({name: moved[name] for name in self._given}, inputs)
        if len(_launches) >= _MOST_LAUNCHES:
            _launches.clear()
        operands = self._operands | moved
        launch = _launches[key] = bound(self._prepared, operands, self._device, stream, workspace)
        return launch


@dataclass(slots=True)
class _Form:
    """Calls whose arguments have the same names and types. Trying the `latest` needs no shapes."""

    arrays: Callable[[Values], Values]
    constants: Callable[[Values], Values]
    latest: tuple[Values, _Replay]
    replays: dict[Values, list[_Replay]] = field(default_factory=dict)


class Replays:
    """`names` are those of the positional arguments."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._forms: dict[Values, _Form] = {}

    def run(self, given: Values, options: Mapping[str, Any]) -> Any:
        """The call's result, or None if it must be made in full."""
        values = (*given, *options.values()) if options else given
        kinds = (*options, *map(type, values))
        if tuple in kinds:
            values, kinds = _flattened(values, kinds)
        if (form := self._forms.get(kinds)) is None:
            return None
        arrays, constants = form.arrays(values), form.constants(values)
        latest, replay = form.latest
        if (
            constants == latest
            and replay.matches(*arrays)
            and (result := replay.run(arrays)) is not None
        ):
            return result
        try:
            key = arrays[0].shape, arrays[1].shape, constants
        except RuntimeError:
            return None  # A nested tensor has no shape.
        for replay in form.replays.get(key, ()):
            if replay.matches(*arrays) and (result := replay.run(arrays)) is not None:
                form.latest = constants, replay
                return result
        return None

    def remember(
        self, given: Values, options: Mapping[str, Any], call: Call, prepared: Prepared
    ) -> None:
        """Keeps a call for replay, if all that can change in it is arrays of one library."""
        whole = (*given, *options.values())
        # Unlike isinstance, this is cached for a protocol.
        is_quick = issubclass(type(call.library), QuickLibrary)
        if call.may_wait or call.is_stream_given or not is_quick:
            return
        if not isinstance(call.operands["a"], Array) or callable(options.get("epilogue")):
            return
        values, kinds = _flattened(whole, (*options, *map(type, whole)))
        names = list(_operand_names([*self._names[: len(given)], *options], whole))
        places = [i for i, value in enumerate(values) if is_array(value)]
        rest = [i for i in range(len(values)) if i not in places]
        if not all(_is_constant(names[i], values[i]) for i in rest) or not all(
            isinstance(x := call.operands.get(names[i]), Array)
            and x.owner is values[i]
            and type(x.library) is type(call.library)
            for i in places
        ):
            return
        selectors = _selector(places), _constants_selector(rest, values)
        arrays, constants = (select(values) for select in selectors)
        latest = constants, _Replay(call, prepared, [names[i] for i in places], arrays)
        form = self._forms.setdefault(kinds, _Form(*selectors, latest))
        if len(form.replays) >= _MOST_SHAPES:
            form.replays.clear()
        key, form.latest = (arrays[0].shape, arrays[1].shape, constants), latest
        form.replays[key] = [latest[1], *form.replays.get(key, ())][:_MOST_VARIANTS]

    def clear(self) -> None:
        self._forms.clear()


def _flattened(values: Values, kinds: Values) -> tuple[Values, Values]:
    if tuple not in kinds:
        return values, kinds
    groups = [x if type(x) is tuple else (x,) for x in values]
    flat = tuple([x for group in groups for x in group])
    return flat, (*kinds, *map(len, groups), *map(type, flat))


def _operand_names(arguments: Sequence[str], values: Values) -> Iterator[str]:
    for argument, value in zip(arguments, values, strict=True):
        count = len(value) if type(value) is tuple else 1
        yield from (numbered(_OPERANDS.get(argument, argument), i) for i in range(count))


def _is_constant(name: str, value: object) -> bool:
    return isinstance(value, _CONSTANTS) or name.startswith("out_dtype")


def _constants_selector(places: Sequence[int], values: Values) -> Callable[[Values], Values]:
    """Floats are compared as text, since 0.0 equals -0.0 and a result can tell them apart."""
    floats = [i for i in places if isinstance(values[i], float | complex)]
    others, numbers = _selector([i for i in places if i not in floats]), _selector(floats)
    return (lambda x: (*others(x), *map(repr, numbers(x)))) if floats else others


def _selector(places: Sequence[int]) -> Callable[[Values], Values]:
    """An itemgetter gives a tuple only for two places or more, or for a slice."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
