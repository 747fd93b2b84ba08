"""An earlier call, ready to run again on other arrays, of other sizes too."""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count
from math import gcd
from typing import Any, NamedTuple, cast

from gemmgen.arrays.array import (
    CPU,
    Array,
    Layout,
    QuickLibrary,
    check_elements_aligned,
    packed_strides,
)
from gemmgen.arrays.placeholder import standing_for
from gemmgen.arrays.table import Table
from gemmgen.calls.bind import Call
from gemmgen.calls.decisions import Decisions
from gemmgen.calls.indices import Limit, check_index, limits_of
from gemmgen.calls.launch import (
    arguments_of,
    binder_on,
    keep_alive,
    place_workspace,
    scratch_on,
    trimmed,
)
from gemmgen.calls.operands import Scalar, number_of
from gemmgen.calls.overlap import check_outputs, span_of
from gemmgen.calls.patterns import Pattern, Values
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.unrolled import Steps, runner
from gemmgen.model import fields
from gemmgen.model.dtypes import DType
from gemmgen.model.environment import LOG, getenv
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.runtime.cpu_threads import thread_count

Shape = tuple[int, ...]
Geometry = tuple[Shape, ...]
"""The arrays' shapes, and then their strides, as their library gives them."""

_MOST_SIZES, _MOST_LAUNCHES = 1024, 8192

_launches: dict[Values, Callable[[], None]] = {}
"""Packed launches by sizes, stream, addresses and numbers. An allocator repeats its addresses."""
# A forked child has none of the threads that they would run on.
os.register_at_fork(after_in_child=_launches.clear)
_next_number = count(1).__next__
"""Numbers the sizes that are kept. The others have 0."""
_alignment = partial(gcd, WIDEST_ACCESS)


class Seen(set[int]):
    """The hashes of sizes that have come once. Only those that come again are worth keeping, since
    fresh memory costs a page fault."""

    def has(self, value: Hashable) -> bool:
        """Whether a value was asked about before."""
        if (code := hash(value)) in self:
            return True
        if len(self) >= _MOST_SIZES:
            self.clear()
        self.add(code)
        return False


class _Sized(NamedTuple):
    """All of a call that depends on its arrays' sizes and strides.

    `made` has the shape and the strides of each output that is to be made. If one was given, each
    array has its first byte and its end among the `spans`. Those that are indices on the host
    have `limits`, by their places.
    """

    prepared: Prepared
    has_workspace: bool
    made: tuple[tuple[Shape, Shape], ...]
    spans: tuple[tuple[int, int], ...]
    limits: tuple[tuple[int, Limit], ...]


class Replay:
    """Runs calls like an earlier one, and holds none of its arrays."""

    def __init__(self, pattern: Pattern, call: Call, values: Values, geometry: Geometry) -> None:
        library, device, operands = cast(QuickLibrary, call.library), call.device, call.operands
        self._pattern, self._library, self._device = pattern, library, device
        self.matches = library.matcher(pattern.arrays.of(values))
        self._in_elements = library.shortcuts().in_elements
        self._sizes: dict[Geometry, tuple[int, _Sized]] = {}
        self._decisions, self._seen = Decisions[_Sized](geometry), Seen()

        self._threads = thread_count() if device == CPU else None
        self._names = names = [*pattern.arrays.names, *call.made]
        # As they are stored, where a call reads them as the parts of a Quantized.
        self._layouts = [library.view(x, cast(Array, operands[x]).owner).layout for x in names]
        self._alignments = [x.alignment for x in self._layouts]
        self._is_aligned = {*self._alignments} <= {WIDEST_ACCESS}
        self._bound = binder_on(device)
        self._address_fields = list(map(fields.address, names))
        self._outputs = call.problem.spec.written
        self._given, self._given_tables = (
            [i for i, x in enumerate(each.names) if x in self._outputs]
            for each in (pattern.arrays, pattern.pointers)
        )

        tables = [x for x in operands.values() if isinstance(x, Table)]
        self._homes = {x.home for x in tables}
        self._arguments = arguments_of(
            {x: y for x, y in operands.items() if not isinstance(y, Array)}, call.stream
        )
        self._numbers = tuple(map(repr, pattern.numbers.of(values)))
        self._number_types = _number_types(call)
        # The numbers' values decide int8's types, and whether a null address is read.
        self._are_numbers_free = (
            call.problem.spec.dtype != DType.INT8
            and not any(x.null_entries.size for x in tables)
            and self._number_types.keys() >= {*pattern.numbers.names}
        )

        everything = [*names, *pattern.pointers.names, *pattern.composites.names]
        # An output that is taken or Quantized is returned itself, and not its part.
        places = {name: i for i, name in enumerate(everything)}
        results = [places[x.name] for x in call.problem.spec.outputs]
        result = results if isinstance(call.result, tuple) else results[0]
        self._run = runner(pattern, values, self._steps(call), self._given, result)

    def serves(self, call: Call, prepared: Prepared, values: Values) -> bool:
        """Whether a call whose arrays match is also like this one in all else but its sizes."""
        has_the_numbers = self._numbers == tuple(map(repr, self._pattern.numbers.of(values)))
        return (
            [cast(Array, call.operands[x]).layout.alignment for x in self._names]
            == self._alignments
            and (self._threads is None or self._threads == thread_count())
            and self._number_types == _number_types(call)
            and (has_the_numbers or self._takes_other_numbers(prepared))
        )

    def add(self, geometry: Geometry, call: Call, prepared: Prepared) -> None:
        self._add(geometry, self._sized(call, prepared))

    def record(
        self, geometry: Geometry, resolve: Callable[[Sequence[Any]], tuple[Call, Prepared]]
    ) -> None:
        """Learns all sizes for which the checks and the choice of kernel go as for these."""

        def sized(*recorded: Shape) -> _Sized:
            return self._sized(*resolve(list(map(standing_for, self._viewed(recorded)))))

        self._decisions.record(sized, geometry)

    def run(self, values: Values) -> Any:
        """The result; or None, with nothing written, if the call must be made in full."""
        return self._run(values)

    def _steps(self, call: Call) -> Steps:
        library, device = self._library, self._device
        strides, _, address, note_writes = library.shortcuts()
        given = call.stream if call.is_stream_given else None
        stream = library.stream_finder(device) if given is None else lambda: given
        types = (cast(Array, call.operands[x]).layout.dtype for x in call.made)
        return Steps(
            strides=strides,
            matches=self.matches,
            known_sizes=self._sizes.get,
            new_sizes=self._new_sizes,
            allocators=[library.allocator(x, device, given) for x in types],
            # On the CPU, the number of threads is what may change instead.
            stream=thread_count if device == CPU else stream,
            scratch=scratch_on(device, library),
            device=device,
            address=address,
            known_launch=_launches.get,
            bind=self._bind,
            check_indices=self._check_indices,
            note_writes=note_writes if self._given else None,
            launch_with_tables=self._launch_with_tables if self._pattern.pointers.names else None,
        )

    def _new_sizes(self, geometry: Geometry) -> tuple[int, _Sized] | None:
        if (new := self._decisions.run(geometry)) is None or getenv(LOG):
            return None
        return self._add(geometry, new) if self._seen.has(geometry) else (0, new)

    def _check_indices(self, limits: Sequence[tuple[int, Limit]], arrays: Values) -> None:
        for place, limit in limits:
            check_index(self._names[place], arrays[place], limit)

    def _takes_other_numbers(self, prepared: Prepared) -> bool:
        return self._are_numbers_free and not prepared.unchecked

    def _launch_with_tables(
        self, launch: Callable[[], None], pointers: Values, stream: int
    ) -> None:
        for place in self._given_tables:
            for library, written in pointers[place]._table.owners:
                library.note_writes(written)
        launch()
        if self._device.is_card:
            keep_alive([x._table for x in pointers], self._homes, self._device, stream)

    def _bind(
        self, key: Values, geometry: Geometry, sized: _Sized, values: Values
    ) -> Callable[[], None] | None:
        stream, workspace, stop = key[1], key[2], 3 + len(self._names)
        addresses = key[3:stop]
        is_aligned = self._is_aligned and _alignment(*addresses) == WIDEST_ACCESS
        if not is_aligned and [*map(_alignment, addresses)] != self._alignments:
            return None
        if self._threads not in (None, stream):
            return None
        if 0 in addresses and any(
            not x and 0 not in y for x, y in zip(addresses, geometry, strict=False)
        ):
            return None
        if self._pattern.pointers.names or (self._given and self._may_overlap(addresses, sized)):
            self._check_overlap(addresses, geometry, values)
        prepared = sized.prepared
        arguments = prepared.fields.copy()
        arguments.update(zip(self._address_fields, addresses))  # noqa: B905
        if self._numbers != key[stop:]:
            names, numbers = self._pattern.numbers
            if not self._takes_other_numbers(prepared):
                return None
            scalars = dict(zip(names, map(number_of, names, numbers(values)), strict=True))
            if any(x.layout != self._number_types[name] for name, x in scalars.items()):
                return None
            arguments |= arguments_of(scalars, stream)
        if sized.has_workspace:
            place_workspace(prepared, arguments, workspace)
        launch = self._bound(prepared.kernel, arguments, stream)
        if key[0]:
            if len(_launches) >= _MOST_LAUNCHES:
                _launches.clear()
            _launches[key] = launch
        return launch

    def _may_overlap(self, addresses: Values, sized: _Sized) -> bool:
        for own in self._given:
            low, high = sized.spans[own]
            for other, (other_low, other_high) in enumerate(sized.spans):
                distance = addresses[other] - addresses[own]
                if low - other_high < distance < high - other_low and other != own:
                    return True
        return False

    def _check_overlap(self, addresses: Values, geometry: Geometry, values: Values) -> None:
        names, pointers = self._pattern.pointers
        operands: dict[str, Array | Table] = {
            name: Array(layout, address, self._device, self._library, None)
            for name, layout, address in zip(
                self._names, self._viewed(geometry), addresses, strict=False
            )
        }
        operands |= {x: y._table for x, y in zip(names, pointers(values), strict=True)}
        outputs = {name: operands.pop(name) for name in self._outputs if name in operands}
        check_outputs(outputs, operands)

    def _viewed(self, geometry: Geometry) -> list[Layout]:
        """The layouts of the caller's arrays."""
        layouts, half = [], len(geometry) // 2
        each = zip(self._names, self._layouts, geometry[:half], geometry[half:], strict=False)
        for name, (dtype, _, _, alignment, conjugate, *_), shape, strides in each:
            unit = dtype.size if self._in_elements else 1
            in_bytes = tuple([x * unit for x in strides])
            layouts.append(Layout(dtype, tuple(shape), in_bytes, alignment, conjugate))
            if self._device.is_card and not self._in_elements:
                check_elements_aligned(name, layouts[-1])
        return layouts

    def _sized(self, call: Call, prepared: Prepared) -> _Sized:
        arrays = [cast(Array, call.operands[x]) for x in self._names]
        given = len(self._pattern.arrays.names)
        shapes = [x.library.view("out", x.owner).layout.shape for x in arrays[given:]]
        limits = limits_of(call.problem) if self._device == CPU else {}
        return _Sized(
            trimmed(prepared, self._arguments),
            bool(prepared.kernel.interface.repacked) or prepared.workspace_bytes > 0,
            tuple((x, packed_strides(x, 1)) for x in shapes),
            tuple(span_of(x.layout) for x in arrays[:given]) if self._given else (),
            tuple((self._names.index(name), limit) for name, limit in limits.items()),
        )

    def _add(self, geometry: Geometry, sized: _Sized) -> tuple[int, _Sized]:
        if len(self._sizes) >= _MOST_SIZES:
            self._sizes.clear()
        found = self._sizes[geometry] = _next_number(), sized
        return found


def _number_types(call: Call) -> dict[str, DType]:
    return {name: x.layout for name, x in call.operands.items() if isinstance(x, Scalar)}
