"""One array, and what gemmgen needs from the library that owns it."""

from collections.abc import Callable, Iterable, Sequence
from math import gcd
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from gemmgen.model.dtypes import OF_ARRAYS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.quantization import WHOLE
from gemmgen.model.recorded import in_one_step
from gemmgen.model.refused_types import refusal


class Device(NamedTuple):
    kind: str
    ordinal: int = 0

    @property
    def is_card(self) -> bool:
        return self.kind in ("cuda", "hip")

    def __str__(self) -> str:
        return f"{self.kind}:{self.ordinal}" if self.is_card else self.kind


CPU = Device("cpu")
NOWHERE = Device("no device")
_gcd = in_one_step(gcd)
_BY_NAME = {x.value: x for x in OF_ARRAYS}


class Picking(NamedTuple):
    """The `dimension` along which an index picks, among so many `rows` that lie a stride apart."""

    dimension: int
    rows: int


class Layout(NamedTuple):
    """An array without its address, but for that address's alignment.

    Strides count bytes. With `conjugate`, memory holds the conjugates of the values. With a
    `block`, so many positions along each dimension share a stored element, or all if that is WHOLE.
    """

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int
    conjugate: bool = False
    picking: Picking | None = None
    block: tuple[int, ...] = ()

    @property
    def stored(self) -> "Layout":
        """The Layout of the memory itself, with all the rows that an index might pick."""
        if self.block:
            whole = self._replace(block=()).stored
            return whole._replace(shape=tuple(map(blocks_in, whole.shape, self.block)))
        if self.picking is None:
            return self
        dimension, rows = self.picking
        shape = *self.shape[:dimension], rows, *self.shape[dimension + 1 :]
        return self._replace(shape=shape, picking=None)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for those that no element uses: libraries disagree on them."""
        is_empty = 0 in self.shape
        pairs = zip(self.stored.shape, self.strides, strict=True)
        return tuple(0 if is_empty or size == 1 else stride for size, stride in pairs)

    def outline(self) -> str:
        strides = tuple(stride // self.dtype.size for stride in self.strides)
        dtype = "conjugated " * self.conjugate + self.dtype
        taken = f", taken along axis {self.picking.dimension}," if self.picking else ""
        taken += f" in blocks of {tuple(x or None for x in self.block[-2:])}" * bool(self.block)
        return f"{dtype}{taken} with shape {self.shape} and strides {strides}"

    def matches(self, other: object) -> bool:
        """Whether only the alignment differs, and the number of rows to pick from."""
        if not isinstance(other, Layout) or bool(self.picking) != bool(other.picking):
            return False
        if self.picking and other.picking:
            # The stride to a second row means nothing where there is only one.
            rows = min(self.picking.rows, other.picking.rows)
            if self.picking.dimension != other.picking.dimension:
                return False
            self, other = (
                x._replace(picking=self.picking._replace(rows=rows)) for x in (self, other)
            )
        own = self.dtype, self.shape, self.steps, self.conjugate, self.block
        return own == (other.dtype, other.shape, other.steps, other.conjugate, other.block)


def blocks_in(size: int, side: int) -> int:
    return 1 if side == WHOLE else (size + (side - 1)) // side


class Array(NamedTuple):
    layout: Layout
    address: int
    device: Device
    library: "Library"
    owner: Any
    """The library's own object, which keeps the memory alive."""
    writable: bool = True


class Library(Protocol):
    """What gemmgen needs from the library that owns an array.

    Memory comes from the operands' own library, so that it follows that library's streams.
    """

    def view(self, name: str, array: Any) -> Array: ...

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        """A new row-major array, for use on the stream."""

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        """The owner and the address of so many bytes, for use on the stream."""

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> Any:
        """A copy on the device, ordered on the stream. With no stream, it is there on return."""

    def download(self, array: Any) -> np.ndarray:
        """Returns an array of integers as NumPy's."""

    def current_stream(self, device: Device) -> int: ...

    def note_writes(self, arrays: tuple[Any, ...]) -> None:
        """Tell the library that a kernel changes the arrays."""

    def watch(self, arrays: Sequence[Any]) -> "Watch | None":
        """A Watch on the arrays, or None if `view` will always give what it now does."""


class Watch(NamedTuple):
    """Tells whether some arrays have moved or changed their layouts.

    `is_unchanged` says whether `view` would still give the same for some arrays. A write to them
    all is noted as one to their `representatives`.
    """

    is_unchanged: Callable[[], bool]
    representatives: tuple[Any, ...]


class InertArrays:
    """The base of a library whose arrays never move, and have no history to tell of a write."""

    def note_writes(self, arrays: tuple[Any, ...]) -> None:
        pass

    def watch(self, arrays: Sequence[Any]) -> None:
        return None


Allocator = Callable[[tuple[int, ...], tuple[int, ...]], Any]
"""Makes a row-major array, given its shape and its strides in elements."""


class Shortcuts(NamedTuple):
    """Quick ways to read an array. `strides` count elements, or if not `in_elements` bytes."""

    strides: Callable[[Any], tuple[int, ...]]
    in_elements: bool
    address: Callable[[Any], int]
    note_writes: Callable[[tuple[Any, ...]], object]


@runtime_checkable
class QuickLibrary(Library, Protocol):
    """A Library that can serve warm calls. The functions that it returns run at each of them."""

    def shortcuts(self) -> Shortcuts: ...

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        """A test that other arrays are like these, but for addresses, sizes and strides."""

    def stream_finder(self, device: Device) -> Callable[[], int]: ...

    def allocator(self, dtype: DType, device: Device, stream: int | None) -> Allocator:
        """What makes arrays as `empty` does, for the stream or else for the one then current."""


def matcher(arrays: Sequence[Any], *attributes: str) -> Callable[..., bool]:
    described = attrgetter(*attributes)
    expected = [*map(described, arrays)]
    return lambda *others: [*map(described, others)] == expected


def alignment_of(*byte_counts: int) -> int:
    return _gcd(WIDEST_ACCESS, *byte_counts)


def check_elements_aligned(name: str, layout: Layout) -> None:
    """Refuses misaligned elements, on which a card would fault and lose its context."""
    size = layout.dtype.size
    if (
        _gcd(layout.alignment, *layout.strides) % size
        and _gcd(layout.alignment, *layout.steps) % size
    ):
        raise ArgumentError(
            f"{name} has {layout.dtype} elements that do not start on multiples of {size} bytes,"
            " which a card cannot read; copy it first"
        )


def packed_strides(shape: Iterable[int], element: int) -> tuple[int, ...]:
    strides: list[int] = []
    for size in reversed(list(shape)):
        strides.insert(0, element)
        element *= max(size, 1)
    return tuple(strides)


def parse_dtype(name: str, dtype: Any) -> DType:
    """The DType of a NumPy or PyTorch type, or of its name. Their 4-bit types take a whole byte, so
    are refused."""
    try:
        if isinstance(dtype, type):
            dtype = np.dtype(dtype)
        return _BY_NAME[str(dtype).removeprefix("torch.")]
    except (TypeError, KeyError):
        raise ArgumentTypeError(refusal(name, str(dtype))) from None
