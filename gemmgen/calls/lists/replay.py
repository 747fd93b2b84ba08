"""An earlier call with lists, ready to run again on other lists, of other sizes too."""

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from math import gcd
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from gemmgen.arrays.array import CPU, Device, QuickLibrary
from gemmgen.arrays.readers import reader_like
from gemmgen.arrays.staging import TableBuffer, idle_buffers
from gemmgen.arrays.table import FIRST_MAPPED_BYTE, STREAM_OF_EACH_THREAD, Table
from gemmgen.calls.bind import Call
from gemmgen.calls.decisions import Decisions
from gemmgen.calls.launch import arguments_of, bound, keep_alive, workspace_for
from gemmgen.calls.lists.members import members_of, table_fields
from gemmgen.calls.lists.overlap import Overlaps, Spans
from gemmgen.calls.lists.survey import Survey, Surveyor
from gemmgen.calls.operands import Scalar, number_of
from gemmgen.calls.options import Settings
from gemmgen.calls.patterns import Pattern, Values, selector
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.table_shapes import known_sizes
from gemmgen.model import fields
from gemmgen.model.dtypes import FLOATS, DType
from gemmgen.model.environment import LOG, getenv
from gemmgen.model.problem import LARGEST_SIZE, WIDEST_ACCESS, Problem
from gemmgen.runtime.cards import card
from gemmgen.runtime.cpu_threads import thread_count

Choose = Callable[[Settings, Device, Problem], Prepared]
Bases = tuple[int, ...]
"""For each member, the alignment of its entries' addresses."""

_MOST_SIZES, _MOST_ENTRIES, _MOST_SIGNATURES, _MOST_LAUNCHES = 256, 2**16, 1024, 32
# Aligned and far from null, so that it says nothing in place of an empty entry's address.
_NOWHERE = 2**62


class _Like(NamedTuple):
    """The first call of a signature: its Problem, its sizes, and its table's fields by address."""

    problem: Problem
    known: dict[str, np.ndarray]
    fields: dict[int, dict[str, float]]


class _Placed(NamedTuple):
    """All of a call that depends on its addresses, once they have passed the checks."""

    addresses: list[int]
    table: bytes
    bases: Bases
    prepared: Prepared


@dataclass(slots=True)
class _Sized:
    """All of a call that depends on its sizes and strides, which are its `geometry`.

    `made` has the shapes and the strides of the outputs that are to be made. `filled` says which
    entries have any element, unless all do.
    """

    geometry: bytes
    survey: Survey
    made: tuple[Sequence[Any], Sequence[Any]]
    filled: list[bool] | None
    spans: Spans | None
    last: _Placed | None = None
    prepared: dict[Bases, tuple[Prepared, _Like]] = field(default_factory=dict)
    launches: dict[Values, Callable[[], None]] = field(default_factory=dict)


class ListReplay:
    """Runs calls like an earlier one with lists, and holds none of its arrays.

    Without `choose`, it runs only the sizes that it was given.
    """

    def __init__(self, pattern: Pattern, call: Call, values: Values, choose: Choose | None) -> None:
        library, device, operands = cast(QuickLibrary, call.library), call.device, call.operands
        self._pattern, self._library, self._device = pattern, library, device
        self._choose = choose and partial(choose, call.settings, device)
        self._count, self._is_gated = call.problem.count, bool(call.settings.gate)
        self._outputs = call.problem.spec.written
        self._members = members = members_of(call, pattern.arrays.names)
        given = [x for x in members if x.name not in call.made]
        self._made = made = members[len(given) :]
        # Where A's rows and B's columns are.
        starts = [x.shapes_at + (x.name == "b") for x in given if x.name in ("a", "b")]
        self._factors = [slice(x, x + 2 * self._count - 1, 2) for x in starts]
        self._packings = [x.packing(int(x.name == "b")) for x in given if x.name in ("a", "b")]

        places = pattern.arrays.of(tuple(range(len(values))))
        place_of = dict(zip(pattern.arrays.names, places, strict=True))
        self._arrays = selector([place_of[x.name] for x in given if not x.is_list])
        self._lists = selector([place_of[x.name] for x in given if x.is_list])
        self._lengths = [self._count for x in given if x.is_list]
        self._address_fields = [fields.address(x.name) for x in given if not x.is_list]
        self._reader = reader_like(library, self.entries(values))
        self._made_reader = reader_like(library, _made_entries(call)) if made else self._reader
        self._pack = struct.Struct(f"{members[-1].entries.stop}q").pack
        written = [x.entries.start for x in given if x.name in self._outputs]
        self._written = written[0] if written else None
        self._note_writes = library.shortcuts().note_writes
        everything = [*(x.name for x in given if x.is_list), *pattern.pointers.names, *call.made]
        # A Quantized output is returned itself, and not its part.
        order = {name: i for i, name in enumerate([*everything, *pattern.composites.names])}
        results = [order[x.name] for x in call.problem.spec.outputs]
        self._result = selector(results) if call.settings.returns_tuple else itemgetter(*results)

        stream = call.stream if call.is_stream_given else None
        is_current = stream is None and device != CPU
        self._stream = library.stream_finder(device) if is_current else partial(int, call.stream)
        self._threads = thread_count() if device == CPU else None
        self._allocators = [library.allocator(x.dtype, device, stream) for x in made]

        tables = {name: cast(Table, operands[name]) for name in pattern.pointers.names}
        self._homes = {x.home for x in tables.values()}
        scalars = {name: x for name, x in operands.items() if isinstance(x, Scalar)}
        self._arguments = arguments_of({**scalars, **tables}, call.stream)
        # Their values, and k, decide int8's types; and their values whether a null address is read.
        is_int8 = call.problem.spec.dtype == DType.INT8
        are_free = not (is_int8 or any(x.null_entries.size for x in tables.values()))
        # An integer's may decide its own type too, or the bounds of edited IR.
        are_free &= all(x in scalars and scalars[x].layout in FLOATS for x in pattern.numbers.names)
        self._fixed_numbers = None if are_free else [*map(repr, pattern.numbers.of(values))]

        others = [*tables, *(x.name for x in given if not x.is_list)]
        fixed = {*"".join(call.labels[x] for x in others), *"k" * is_int8}
        self._surveyor = Surveyor(members, self._count, self._is_gated, fixed)
        is_written = len(made) < len(self._outputs)
        self._overlaps = Overlaps(given, tables, call) if is_written else None
        self._sizes: dict[bytes, _Sized] = {}
        self._likes: dict[tuple[Hashable, Bases], _Like] = {}
        self._decisions: dict[tuple[Problem, int], Decisions[Prepared]] = {}

    def entries(self, values: Values) -> Values:
        return *self._arrays(values), *chain.from_iterable(self._lists(values))

    def learn(self, call: Call, values: Values, prepared: Prepared) -> bool:
        """Takes note of a call that was made in full, unless it is unlike this one."""
        if members_of(call, self._pattern.arrays.names) != self._members or not self._serves(
            values
        ):
            return False
        given = self._reader.read(self.entries(values))
        made = self._made_reader.read(_made_entries(call)) if self._made else (b"", [])
        if not (given and made):
            return False
        shapes = self._made_shapes(given[0])
        sized = self._sizes.get(given[0]) or self._sized(given[0], made[0], shapes)
        if sized and (bases := self._bases(sized, given[1] + made[1])):
            tables = {x: y.layout for x, y in call.operands.items() if isinstance(y, Table)}
            like = _Like(call.problem, known_sizes(tables, self._count, False, self._is_gated), {})
            if len(self._likes) >= _MOST_SIGNATURES:
                self._likes, self._decisions = {}, {}
            sized.prepared[bases] = (
                prepared,
                self._likes.setdefault((sized.survey.signature, bases), like),
            )
        return True

    def run(self, values: Values) -> Any:
        """The result; or None, with nothing written, if the call must be made in full."""
        if not self._serves(values):
            return None
        entries, stream = self.entries(values), self._stream()
        if (reading := self._reader.read(entries)) is None:
            return None
        # The full call refuses a capture. The default stream, whose handle is 0, can have none.
        if stream and (stream == STREAM_OF_EACH_THREAD or card(self._device).is_capturing(stream)):
            return None
        geometry, addresses = reading
        made: list[list[Any]] = []
        if (sized := self._sizes.get(geometry)) is None:
            sized = self._newly_sized(geometry, addresses, made)
            if sized is None:
                return None
        else:
            for allocate in self._allocators:
                made.append([*map(allocate, *sized.made)])
                addresses += self._made_reader.addresses(made[-1])
        placed = sized.last
        if placed is None or placed.addresses != addresses:
            if (placed := self._placed(sized, addresses, values)) is None:
                return None
            sized.last = placed
        if self._written is not None:
            self._note_writes(entries[self._written :])
        pointers = self._pattern.pointers.of(values)
        tables = self._written_tables(pointers) if pointers else None
        self._launch(sized, placed, values, stream)
        if tables:
            keep_alive(tables, self._homes, self._device, stream)
        composites = self._pattern.composites.of(values)
        return self._result((*self._lists(values), *pointers, *made, *composites))

    def _serves(self, values: Values) -> bool:
        return (
            [*map(len, self._lists(values))] == self._lengths
            and (self._threads is None or self._threads == thread_count())
            and (
                not self._fixed_numbers
                or self._fixed_numbers == [*map(repr, self._pattern.numbers.of(values))]
            )
        )

    def _written_tables(self, pointers: Values) -> list[Table]:
        tables = [x._table for x in pointers]
        for name, table in zip(self._pattern.pointers.names, tables, strict=True):
            for library, written in table.owners if name in self._outputs else ():
                library.note_writes(written)
        return tables

    def _newly_sized(
        self, geometry: bytes, addresses: list[int], made: list[list[Any]]
    ) -> _Sized | None:
        """Surveys sizes that are not kept, and adds new outputs to `made` and `addresses`.

        They are made first, since only their library knows their strides.
        """
        if not self._choose or (shapes := self._made_shapes(geometry)) is None:
            return None
        if not self._made:
            return self._sized(geometry, b"", shapes)
        made += ([*map(allocate, *shapes)] for allocate in self._allocators)
        if (reading := self._made_reader.read([*chain.from_iterable(made)])) is None:
            return None
        addresses += reading[1]
        return self._sized(geometry, reading[0], shapes)

    def _made_shapes(self, geometry: bytes) -> tuple[Sequence[Any], Sequence[Any]] | None:
        if not self._made:
            return (), ()
        words, (a, b) = memoryview(geometry).cast("q"), self._factors
        rows, columns = words[a].tolist(), words[b].tolist()
        if 2 in self._packings:
            rows, columns = (
                [x * packing for x in each]
                for each, packing in zip((rows, columns), self._packings, strict=True)
            )
        if max(rows + columns) > LARGEST_SIZE:
            return None
        columns = [x // 2 for x in columns] if self._is_gated else columns
        pitches = [x or 1 for x in columns] if 0 in columns else columns
        return [*zip(rows, columns)], [*zip(pitches, repeat(1))]  # noqa: B905

    def _sized(self, given: bytes, made: bytes, shapes: Any) -> _Sized | None:
        if (survey := self._surveyor.survey(geometry := given + made)) is None:
            return None
        filled = None
        if survey.has_empty_entries:
            # Only an empty entry ends at its address.
            filled = [*map(bool, chain.from_iterable(survey.highs))]
        spans = self._overlaps.spans(survey, geometry) if self._overlaps else None
        if len(self._sizes) >= min(_MOST_SIZES, 1 + _MOST_ENTRIES // self._count):
            self._sizes = {}
        sized = self._sizes[given] = _Sized(geometry, survey, shapes, filled, spans)
        return sized

    def _bases(self, sized: _Sized, addresses: list[int]) -> Bases | None:
        """Each member's alignment, or None if an address that may be followed is null."""
        if sized.filled:
            addresses = [x if y else _NOWHERE for x, y in zip(addresses, sized.filled)]  # noqa: B905
        if min(addresses) < FIRST_MAPPED_BYTE:
            return None
        return tuple([gcd(WIDEST_ACCESS, *addresses[x.entries]) for x in self._members])

    def _placed(self, sized: _Sized, addresses: list[int], values: Values) -> _Placed | None:
        if (bases := self._bases(sized, addresses)) is None:
            return None
        if (found := sized.prepared.get(bases) or self._chosen(sized, bases)) is None:
            return None
        if self._overlaps and sized.spans:
            names, pointers = self._pattern.pointers
            tables = {x: y._table for x, y in zip(names, pointers(values))}  # noqa: B905
            self._overlaps.check(sized.spans, sized.geometry, addresses, tables)
        return _Placed(addresses, sized.geometry + self._pack(*addresses), bases, found[0])

    def _chosen(self, sized: _Sized, bases: Bases) -> tuple[Prepared, _Like] | None:
        like = self._likes.get((sized.survey.signature, bases))
        if like is None or self._choose is None or getenv(LOG):
            return None
        numbers = self._surveyor.numbers(sized.survey, like.problem, like.known)
        if 0 in numbers[0][:2]:
            return None  # The call is empty.
        resized, choose = partial(self._surveyor.problem, like.problem), self._choose
        if (decisions := self._decisions.get(key := (like.problem, len(numbers)))) is None:
            # Signatures are finer than Problems, so several share their choices.
            blank = resized(*((0,) * len(x) for x in numbers)), len(numbers)
            decisions = self._decisions[key] = self._decisions.setdefault(blank, Decisions(numbers))
        if (prepared := decisions.run(numbers)) is None:
            decisions.record(lambda *recorded: choose(resized(*recorded)), numbers)
            if (prepared := decisions.run(numbers)) is None:
                return None
        found = sized.prepared[bases] = prepared, like
        return found

    def _launch(self, sized: _Sized, placed: _Placed, values: Values, stream: int) -> None:
        library, device, prepared = self._library, self._device, placed.prepared
        _owner, workspace = workspace_for(prepared, device, library, stream)
        idle = idle_buffers(library, device, stream)
        try:
            buffer = idle.pop()
        except IndexError:
            buffer = TableBuffer(library, device, stream)
        arrays = placed.addresses[: len(self._address_fields)]
        # As text, since 0.0 equals -0.0 and a result can tell them apart.
        numbers = map(repr, self._pattern.numbers.of(values))
        key = stream, workspace, buffer.put(placed.table), placed.bases, *arrays, *numbers
        (sized.launches.get(key) or self._bind(key, sized, values))()
        idle.append(buffer)

    def _bind(self, key: Values, sized: _Sized, values: Values) -> Callable[[], None]:
        stream, workspace, table, bases, *arrays = key
        (prepared, like), constants = sized.prepared[bases], sized.survey.constants
        if (shared := like.fields.get(table)) is None:
            if len(like.fields) >= _MOST_LAUNCHES:
                like.fields.clear()
            columns = table_fields(self._members, constants, table, table + len(sized.geometry))
            shared = like.fields[table] = self._arguments | columns
        arguments = prepared.fields | shared
        for name, constant in zip(self._surveyor.constant_fields, constants):  # noqa: B905
            arguments[name] = constant or 0
        arguments.update(zip(self._address_fields, arrays))  # noqa: B905
        names, numbers = self._pattern.numbers
        if names and not self._fixed_numbers:
            scalars = {x: number_of(x, y) for x, y in zip(names, numbers(values), strict=True)}
            arguments |= arguments_of(scalars, stream)
        if len(sized.launches) >= _MOST_LAUNCHES:
            sized.launches.clear()
        launch = sized.launches[key] = bound(prepared, arguments, self._device, stream, workspace)
        return launch


def _made_entries(call: Call) -> list[Any]:
    return [x.owner for name in call.made for x in cast(Table, call.operands[name]).entries]
