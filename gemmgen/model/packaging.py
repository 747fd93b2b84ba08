"""What a CPU kernel can be packaged as."""

from typing import Literal

from msgspec import Struct

from gemmgen.model.dtypes import DType

LIBRARY_NAME = "gemmgen_" + "0" * 24
"""An object file's one symbol starts with this. A bundle puts a name of its own in its place."""


class Buffer(Struct, frozen=True):
    """An operand's memory as a dense tensor."""

    operand: str
    dtype: DType
    shape: tuple[int, ...]


class Standalone(Struct, frozen=True):
    """A module whose function takes and returns tensors. All fields but addresses are constants."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    integers: tuple[tuple[str, int], ...]
    reals: tuple[tuple[str, float], ...]
    workspace_bytes: int


Packaging = Literal["module", "object"] | Standalone
"""A module is for the Python runtime, and an object file for a C program."""
