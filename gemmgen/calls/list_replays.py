"""The warm path of calls that may have lists."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

from gemmgen.arrays.array import Array, QuickLibrary
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.calls.launch import borrowed_in
from gemmgen.calls.lists.arguments import (
    SEQUENCES,
    as_given,
    first_entries,
    lists_quantized,
    wrapped,
)
from gemmgen.calls.lists.replay import Choose, ListReplay
from gemmgen.calls.patterns import Pattern, Values, flattened, pattern_of
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.replays import MOST_CONSTANTS, MOST_VARIANTS, Make, Replays, Resolve, as_traced
from gemmgen.model.configuration import current


class _Listed(NamedTuple):
    """A Pattern, whose arrays are its lists too, and its replays by their constants and count."""

    pattern: Pattern
    replays: dict[Values, list[ListReplay]]


class ListReplays(Replays):
    """Replays that also serve calls with lists, which they try before a call is made in full.

    With `choose`, which finds a Problem's kernel, they serve lists of new sizes too.
    """

    def __init__(
        self, names: Sequence[str], make: Make, resolve: Resolve, choose: Choose | None = None
    ) -> None:
        super().__init__(names, make, resolve)
        self._choose = choose
        self._listed: dict[Values, _Listed] = {}

    def _in_full(self, given: Values, options: Mapping[str, Any], constants: Values = ()) -> Any:
        if type(extras := options.get("extras")) is list:
            return self.run(given, {**options, "extras": tuple(extras)})
        values, kinds = self._flattened(given, options)
        if not constants and (listed := self._listed.get(kinds)):
            pattern, replays = listed
            constants = pattern.constants(values)
            for replay in replays.get((constants, _count(values)), ()):
                if (result := replay.run(values)) is not None:
                    return as_given(result) if Quantized in kinds else result
        return super()._in_full(given, options, constants)

    def remember(
        self, given: Values, options: Mapping[str, Any], call: Call, prepared: Prepared
    ) -> None:
        values = self._flattened(given, options)[0] if isinstance(call.operands["a"], Table) else ()
        spec = call.problem.spec
        if spec.has_segments and spec.mode == "grouped" and not call.device.is_card:
            return  # Each call must see that the products have their segments' shapes.
        if not any(type(x) in SEQUENCES for x in values):
            super().remember(given, options, call, prepared)
        elif not (
            call.may_wait
            or call.settings.reduced
            or spec.has_segments
            or borrowed_in(call.operands)
        ) and issubclass(type(call.library), QuickLibrary):
            self._remember_lists(given, options, call, prepared)

    def clear(self) -> None:
        super().clear()
        self._listed.clear()

    def _remember_lists(
        self, given: Values, options: Mapping[str, Any], call: Call, prepared: Prepared
    ) -> None:
        """Keeps a call in which A, B or the output is a list, if all arrays are of one library and
        are used as given."""
        values, kinds = self._flattened(given, options)
        listed = self._listed.get(kinds)
        pattern = listed.pattern if listed else self._pattern_of(given, options, call)
        if pattern is None:
            return
        arrays = dict(zip(pattern.arrays.names, pattern.arrays.of(values), strict=True))
        if arrays.keys().isdisjoint("abd") or not all(_is_given(call, *x) for x in arrays.items()):
            return
        replays = self._listed.setdefault(kinds, _Listed(pattern, {})).replays
        values = self._flattened(given, as_traced(options, call.settings))[0]
        if len(replays) >= MOST_CONSTANTS:
            replays.clear()
        alike = replays.setdefault((pattern.constants(values), _count(values)), [])
        if not any(x.learn(call, values, prepared) for x in alike):
            replay = ListReplay(pattern, call, values, self._choose)
            if replay.learn(call, values, prepared):
                alike[:] = [replay, *alike][:MOST_VARIANTS]

    def _pattern_of(self, given: Values, options: Mapping[str, Any], call: Call) -> Pattern | None:
        whole = [*map(first_entries, self._whole(given, options))]
        named = dict(zip(options, whole[len(given) :], strict=True))
        return pattern_of(self._names, tuple(whole[: len(given)]), named, call.settings)

    def _flattened(self, given: Values, options: Mapping[str, Any]) -> tuple[Values, Values]:
        values = (*given, *options.values())
        kinds = (current(), *options, *map(type, values))
        if tuple not in kinds and Quantized not in kinds and not lists_quantized(values):
            return values, kinds
        whole = self._whole(given, options)
        flat, more = flattened(whole, {})
        return flat, (*kinds, *more, *map(is_, whole, values))

    def _whole(self, given: Values, options: Mapping[str, Any]) -> Values:
        named = (wrapped(x) if name in ("c", "bias", "out") else x for name, x in options.items())
        return *map(wrapped, given), *named


def _count(values: Values) -> int:
    first = values[0]
    return len(first) if type(first) in SEQUENCES else 0


def _is_given(call: Call, name: str, given: Any) -> bool:
    operand = call.operands.get(name)
    if type(given) in SEQUENCES and isinstance(operand, Table):
        entries = operand.entries
    elif isinstance(operand, Array):
        entries, given = [operand], [given]
    else:
        return False
    return len(entries) == len(given) and all(
        x.owner is y and type(x.library) is type(call.library)
        for x, y in zip(entries, given, strict=True)
    )
