"""A compiled kernel as plain data: all that a runtime needs to launch it."""

from typing import Literal

from msgspec import Struct

from gemmgen.model.fields import WORKERS

TENSOR_MAP_BYTES = 128


class Field(Struct, frozen=True):
    """Eight bytes of the argument block. `model/fields.py` gives the names."""

    name: str
    kind: Literal["integer", "real"] = "integer"


class TensorMap(Struct, frozen=True):
    """A TMA descriptor for the host to encode. Axes run from the innermost out.

    A string names a field. `strides` are in bytes and omit the innermost axis. A map with an
    extent of 0 is never used.
    """

    element_bytes: int
    address: str
    extents: tuple[str | int, ...]
    strides: tuple[str, ...]
    box: tuple[int, ...]
    swizzle_bytes: int


class Launch(Struct, frozen=True):
    """One entry point. `grid` names the field that holds its number of blocks.

    One that `starts_early` may begin beside the launch before it, and waits for that itself.
    """

    function: str
    grid: str = WORKERS
    threads: int = 1
    shared_bytes: int = 0
    starts_early: bool = False


class Precondition(Struct, frozen=True):
    """The operand's rows must start and end on these multiples of bytes."""

    operand: str
    start: int
    end: int = 1


class Workspace(Struct, frozen=True):
    """Scratch memory, in bytes."""

    per_problem: int = 0
    per_worker: int = 0

    def size(self, problems: int, workers: int) -> int:
        return self.per_problem * problems + self.per_worker * workers


class Interface(Struct, frozen=True):
    """How to call a binary.

    Each launch, in order, takes the same argument block: the tensor maps, then the fields. The
    workspace starts with copies of the `repacked` operands, each at its offset field.
    """

    launches: tuple[Launch, ...]
    fields: tuple[Field, ...]
    tensor_maps: tuple[TensorMap, ...] = ()
    preconditions: tuple[Precondition, ...] = ()
    workspace: Workspace = Workspace()
    repacked: tuple[str, ...] = ()


class Kernel(Struct, frozen=True, cache_hash=True):
    """PTX or an IREE module, with its interface."""

    target: str
    binary: bytes
    interface: Interface
