"""What a function of tensors does, as allocations and launches, with its views worked out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen.arrays.array import (
    CPU,
    Allocator,
    Array,
    Device,
    Layout,
    QuickLibrary,
    alignment_of,
    packed_strides,
    parse_dtype,
)
from gemmgen.arrays.libraries import view
from gemmgen.arrays.placeholder import Placeholder, standing_for
from gemmgen.calls.bind import Call
from gemmgen.calls.indices import check_index, limits_of
from gemmgen.calls.launch import arguments_of, bound, trimmed, workspace_for
from gemmgen.calls.patterns import selector
from gemmgen.calls.prepared import Prepared
from gemmgen.calls.replays import diverted
from gemmgen.model import fields, terms
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.recorded import in_one_step, settled
from gemmgen.torch.packing import mapped
from gemmgen.torch.warm.stand_ins import Address, Shape, StandIn, Unscripted

_alignment = in_one_step(alignment_of)


class View(NamedTuple):
    """A view of one of a script's tensors. Its offset counts elements."""

    tensor: int
    shape: Shape
    strides: Shape
    offset: int

    def of(self, tensors: Sequence[Tensor]) -> Tensor:
        whole, (_, shape, strides, offset) = tensors[self.tensor], self
        if not offset and whole.shape == shape and whole.stride() == strides:
            return whole
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)


class Launch(NamedTuple):
    """A kernel's launch. Each of the `addresses` is a field's name, and then an Address."""

    prepared: Prepared
    addresses: tuple[tuple[str, int, int], ...]


class Step(NamedTuple):
    """Work that needs real tensors, such as a copy or a check of their values."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def run(self, tensors: Sequence[Tensor]) -> None:
        self.function(*[x.of(tensors) if type(x) is View else x for x in self.arguments])


class Script(NamedTuple):
    """What one call of a function allocates, launches and returns.

    Its tensors are those that it is given, and then those that are `made`.

    Its launches follow one another, so they share one workspace. `results` picks what it returns
    from its tensors and then its `others`.
    """

    made: tuple[tuple[Allocator, Shape, Shape], ...]
    workspace_bytes: int
    steps: tuple[Launch | Step, ...]
    others: tuple[Any, ...]
    results: Callable[[Any], Any]


def on_tensors(function: Callable[..., object], first: Any, *others: Any) -> None:
    """Calls the function, or on stand-ins has their script call it. It must make no result."""
    if type(first) is StandIn:
        first.owner.note_step(function, first, *others)
    else:
        function(first, *others)


def launch_on(prepare: Callable[[Device], Prepared], tensors: Mapping[str, Any]) -> None:
    """Launches a kernel, or notes that. The `tensors` are named as their addresses' fields are."""
    first = next(iter(tensors.values()))
    if type(first) is StandIn:
        first.owner.note_launch(prepare, tensors)
        return
    _, _, device, library, *_ = view("x", first)
    prepared, stream = prepare(device), library.current_stream(device)
    _owner, workspace = workspace_for(prepared, device, library, stream)
    addresses = {name: x.data_ptr() for name, x in tensors.items()}
    bound(prepared, prepared.fields | addresses, device, stream, workspace)()


class Writer:
    """Writes one script, for tensors that are like the `given` ones in all but their sizes."""

    def __init__(self, given: Sequence[Tensor], place: Device, library: QuickLibrary) -> None:
        self.device, self._place, self._library = given[0].device, place, library
        self._types = [x.dtype for x in given]
        self._alignments = [alignment_of(x.data_ptr()) for x in given]
        self._made: list[tuple[Allocator, Shape, Shape]] = []
        self._steps: list[Launch | Step] = []
        self._workspace_bytes: Any = 0
        self._kept: set[int] = set()

    def script(self, function: Callable[..., tuple[Any, ...]], *geometry: Shape) -> Script:
        """Runs the function on stand-ins, and returns what it did.

        `geometry` has the tensors' shapes, then their strides, and then any other sizes.

        The function takes the tensors and those sizes. Its results are new tensors or plain data.
        """
        count = len(self._types)
        if not all(size for shape in geometry[:count] for size in shape):
            raise Unscripted
        given = [
            StandIn(self, dtype, Address(i, 0), geometry[i], geometry[count + i])
            for i, dtype in enumerate(self._types)
        ]
        with diverted(self._note_call):
            results = function(*given, *geometry[2 * count :])
        others = [x for x in results if type(x) is not StandIn]
        after = iter(range(len(self._alignments), len(self._alignments) + len(others)))
        places = [self._returned(x) if type(x) is StandIn else next(after) for x in results]
        steps, select = tuple(self._steps), selector(places)
        return Script(tuple(self._made), self._workspace_bytes, steps, tuple(others), select)

    def empty(self, shape: Shape, dtype: torch.dtype) -> StandIn:
        allocate = self._library.allocator(parse_dtype("dtype", dtype), self._place, None)
        return self._added(allocate, dtype, shape, packed_strides(shape, 1), WIDEST_ACCESS)

    def note_step(self, function: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(Step(function, mapped(_view_of, arguments, StandIn)))

    def note_launch(
        self, prepare: Callable[[Device], Prepared], tensors: Mapping[str, StandIn]
    ) -> None:
        prepared = prepare(self._place)
        sizes = self._workspace_bytes, prepared.workspace_bytes
        self._workspace_bytes = terms.RECORDED["most"](*sizes)
        self._steps.append(Launch(prepared, tuple((x, *y.address) for x, y in tensors.items())))

    def _note_call(
        self, resolve: Callable[..., tuple[Call, Prepared]], given: Any, options: Mapping[str, Any]
    ) -> Any:
        """Notes a plain call, which the plain calls' own code checks and gives its kernel."""
        stand_ins: dict[Placeholder, StandIn] = {}

        def placeholder(x: StandIn | Tensor) -> Placeholder:
            own = x if isinstance(x, StandIn) else self._constant(x)
            stand_ins[made := standing_for(self._layout_of(own))] = own
            return made

        def stand_in(x: Placeholder) -> StandIn:
            if x not in stand_ins:
                dtype, shape, *_ = view("out", x).layout
                stand_ins[x] = self.empty(shape, getattr(torch, dtype))
            return stand_ins[x]

        call, prepared = resolve(
            *mapped(placeholder, (given, options), (StandIn, Tensor)), self._place
        )
        arrays = {x: stand_in(y.owner) for x, y in call.operands.items() if isinstance(y, Array)}
        written = call.problem.spec.written
        # Only a call in full looks for overlaps with memory that the script did not make.
        if call.problem.is_empty or not all(self._is_new(arrays[x]) for x in written):
            raise Unscripted
        for name, limit in limits_of(call.problem).items() if self._place == CPU else ():
            self.note_step(partial(check_index, name), arrays[name], limit)
        numbers = arguments_of({x: y for x, y in call.operands.items() if x not in arrays}, 0)
        addresses = {fields.address(name): x for name, x in arrays.items()}
        self.note_launch(lambda _: trimmed(prepared, numbers), addresses)
        return mapped(stand_in, call.result, Placeholder)

    def _layout_of(self, x: StandIn) -> Layout:
        # A plain call may read the value of one with no dimensions.
        if not x.shape:
            raise Unscripted
        (tensor, offset), dtype = x.address, parse_dtype("dtype", x.dtype)
        strides = tuple(step * dtype.size for step in x.stride())
        return Layout(
            dtype, x.shape, strides, settled(_alignment(self._alignments[tensor], offset))
        )

    def _constant(self, x: Tensor) -> StandIn:
        """The stand-in for a real tensor, which must be one that gemmgen keeps for good."""
        self._kept.add(len(self._alignments))
        rest = tuple(x.shape), x.stride(), alignment_of(x.data_ptr())
        return self._added(lambda shape, strides: x, x.dtype, *rest)

    def _added(
        self, allocate: Allocator, dtype: torch.dtype, shape: Shape, strides: Shape, alignment: int
    ) -> StandIn:
        self._made.append((allocate, shape, strides))
        self._alignments.append(alignment)
        return StandIn(self, dtype, Address(len(self._alignments) - 1, 0), shape, strides)

    def _is_new(self, x: StandIn) -> bool:
        return x.address.tensor >= len(self._types) and x.address.tensor not in self._kept

    def _returned(self, x: StandIn) -> int:
        """A result's place among the tensors. It is made in its final shape, to need no view."""
        if not (x.is_whole and self._is_new(x)):
            raise Unscripted
        at = x.address.tensor - len(self._types)
        self._made[at] = self._made[at][0], x.shape, x.stride()
        return x.address.tensor


def _view_of(x: StandIn) -> View:
    return View(x.address.tensor, x.shape, x.stride(), x.address.offset // x.dtype.itemsize)
