"""Replays a function of tensors from its script, so that several calls cost about as one does."""

import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from gemmgen.arrays import torch_private
from gemmgen.arrays.array import CPU, alignment_of
from gemmgen.arrays.torch_library import TorchLibrary, device_of
from gemmgen.calls import lookup
from gemmgen.calls.decisions import Decisions
from gemmgen.calls.launch import binder_on, place_workspace, scratch_on
from gemmgen.calls.patterns import Selector, Values, selector
from gemmgen.calls.replay import Geometry, Seen
from gemmgen.model.configuration import current
from gemmgen.model.environment import LOG, getenv
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.runtime.cpu_threads import thread_count
from gemmgen.torch.warm.scripts import Script, Step, Writer
from gemmgen.torch.warm.stand_ins import Unscripted

Function = Callable[..., tuple[Any, ...]]
Bound = list[Callable[[], None] | Step]

_MOST_KINDS, _MOST_VARIANTS, _MOST_SIZES, _MOST_BOUND = 1024, 16, 1024, 4096
# Past these, new sizes are left to the function's own calls, which are warm too.
_MOST_RECORDINGS, _MOST_FAILURES = 96, 4

_bound: dict[Values, Bound] = {}
"""The steps with their launches packed, by script, stream and addresses."""
# A forked child has none of the threads that they would run on.
os.register_at_fork(after_in_child=_bound.clear)
_next_number = count(1).__next__
_library = TorchLibrary()
_shape, _strides, _address = attrgetter("shape"), Tensor.stride, Tensor.data_ptr
_count_function_modes, _is_profiled = torch_private.watchers()


class _Known(NamedTuple):
    """What is kept for one key: a selector of the operands that are not None, and the variants.

    The newest variant comes first.
    """

    tensors: Selector
    variants: list["_Variant"]


class Routine:
    """The scripts of functions that are made of views, allocations and plain calls.

    A function takes some `operands`, which are tensors or None, and then tuples of `sizes`. All
    else that it depends on is in its `key`.
    """

    def __init__(self) -> None:
        self._known: dict[Values, _Known] = {}
        self._seen = Seen()
        lookup.on_new_choices.append(self._known.clear)

    def replayed(self, key: Hashable, operands: Values, sizes: Geometry = ()) -> Any:
        """The function's results; or None, with nothing done, if it must be called.

        The tensors and the thread's modes are then as they were at a `learn`.
        """
        known = self._known.get((current(), key, *map(type, operands), *map(len, sizes)))
        if known is None or _count_function_modes() or _is_profiled():
            return None
        tensors = known.tensors(operands)
        try:
            geometry = (*map(_shape, tensors), *map(_strides, tensors), *sizes)
        except RuntimeError:
            return None  # A nested tensor has no shape.
        for variant in known.variants:
            if variant.matches(*tensors) and (results := variant.run(tensors, geometry)):
                return results
        return None

    def learn(
        self, function: Function, key: Hashable, operands: Values, sizes: Geometry = ()
    ) -> None:
        """Notes a call of the function, and writes a script once such calls repeat.

        The call must have succeeded, unseen by any mode or transform.
        """
        kinds = (current(), key, *map(type, operands), *map(len, sizes))
        places = [i for i, x in enumerate(operands) if x is not None]
        tensors = tuple([operands[i] for i in places])
        geometry = (*map(_shape, tensors), *map(_strides, tensors), *sizes)
        # A key may never come again, if it holds a number that the program computes.
        is_repeated = self._seen.has((kinds, geometry))
        if not self._seen.has(kinds):
            return
        if (known := self._known.get(kinds)) is None:
            if len(self._known) >= _MOST_KINDS:
                self._known.clear()
            known = self._known[kinds] = _Known(selector(places), [])
        if (variant := next((x for x in known.variants if x.serves(tensors)), None)) is None:
            if len(known.variants) >= _MOST_VARIANTS or not _may_be_scripted(tensors):
                return
            known.variants.insert(0, variant := _Variant(tensors, geometry))

        def on_stand_ins(*given: Any) -> tuple[Any, ...]:
            each = iter(given)
            return function(*[None if x is None else next(each) for x in operands], *each)

        def script(*geometry: tuple[int, ...]) -> Script:
            return Writer(tensors, variant.device, _library).script(on_stand_ins, *geometry)

        (variant.add if is_repeated else variant.record)(script, geometry)


def _may_be_scripted(tensors: Sequence[Tensor]) -> bool:
    return all(x.device == tensors[0].device and not (x.is_conj() or x.is_neg()) for x in tensors)


class _Variant:
    """The scripts for tensors of the same types, ranks and alignments. It holds none of them."""

    def __init__(self, tensors: Sequence[Tensor], geometry: Geometry) -> None:
        self.device = device = device_of("a", tensors[0].device)
        self.matches = torch_private.guard(tensors, False) or (lambda *others: False)
        self._alignments = [alignment_of(_address(x)) for x in tensors]
        self._is_aligned = {*self._alignments} == {WIDEST_ACCESS}
        self._scripts: dict[Geometry, tuple[int, Script | None]] = {}
        self._decisions, self._seen = Decisions[Script](geometry), Seen()
        self._recordings = self._failures = 0
        # On the CPU, the number of threads is what may change instead.
        self._stream = thread_count if device == CPU else _library.stream_finder(device)
        self._threads = thread_count() if device == CPU else None
        self._bind_launch, self._scratch = binder_on(device), scratch_on(device, _library)

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        return (
            self.matches(*tensors)
            and [alignment_of(_address(x)) for x in tensors] == self._alignments
            and (self._threads is None or self._threads == thread_count())
        )

    def add(self, write: Callable[..., Script], geometry: Geometry) -> None:
        """Learns these very sizes, or that they have no script."""
        if geometry not in self._scripts:
            script = None
            with suppress(Unscripted):
                script = write(*map(tuple, geometry))
            self._kept(geometry, script)

    def record(self, write: Callable[..., Script], geometry: Geometry) -> None:
        """Learns all sizes for which the views, the checks and the choices go as for these."""
        if self._recordings < _MOST_RECORDINGS and self._failures < _MOST_FAILURES:
            self._recordings += 1
            try:
                self._decisions.record(write, geometry)
            except Unscripted:
                self._failures += 1

    def run(self, tensors: Values, geometry: Geometry) -> Any:
        if (found := self._scripts.get(geometry)) is None:
            if (new := self._decisions.run(geometry)) is None or getenv(LOG):
                return None
            found = self._kept(geometry, new) if self._seen.has(geometry) else (0, new)
        number, script = found
        if script is None:
            return None
        made, workspace_bytes, _, others, results = script
        for allocate, shape, strides in made:
            tensors += (allocate(shape, strides),)
        stream, workspace = self._stream(), 0
        if workspace_bytes:
            _owner, workspace = self._scratch(workspace_bytes, self.device, stream)
        key = number, stream, workspace, *map(_address, tensors)
        if (steps := _bound.get(key) or self._bind(key, script)) is None:
            return None
        for step in steps:
            if isinstance(step, Step):
                step.run(tensors)
            else:
                step()
        return results(tensors + others)

    def _bind(self, key: Values, script: Script) -> Bound | None:
        number, stream, workspace, *addresses = key
        given = addresses[: len(self._alignments)]
        is_aligned = self._is_aligned and alignment_of(*given) == WIDEST_ACCESS
        if not is_aligned and [*map(alignment_of, given)] != self._alignments:
            return None
        if 0 in given or self._threads not in (None, stream):
            return None
        steps: Bound = []
        for step in script.steps:
            if isinstance(step, Step):
                steps.append(step)
                continue
            prepared, places = step
            arguments = prepared.fields.copy()
            for field, tensor, offset in places:
                arguments[field] = addresses[tensor] + offset
            place_workspace(prepared, arguments, workspace)
            steps.append(self._bind_launch(prepared.kernel, arguments, stream))
        if number:
            if len(_bound) >= _MOST_BOUND:
                _bound.clear()
            _bound[key] = steps
        return steps

    def _kept(self, geometry: Geometry, script: Script | None) -> tuple[int, Script | None]:
        if len(self._scripts) >= _MOST_SIZES:
            self._scripts.clear()
        found = self._scripts[geometry] = _next_number(), script
        return found
