"""A bundle's manifest.json. Any change to what it holds, however deep, needs an upgrade."""

import hashlib
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gemmgen.bundles.upgrades import UPGRADES
from gemmgen.formats import Version
from gemmgen.model.kernel import Interface
from gemmgen.model.selection import Routing
from gemmgen.sketches.sketch import Sketch

FORMAT = len(UPGRADES) + 1
NAME = "manifest.json"

File = Annotated[str, Meta(pattern=r"\A(\w[\w-]*/)?[\w.][\w-]*(\.[\w-]+)*\Z")]
"""A path that stays inside the bundle."""


class KernelEntry(Struct, frozen=True):
    config: str
    binary: File
    object_file: File | None
    interface: Interface


class SelectionEntry(Struct, frozen=True):
    routing: Routing
    kernels: Annotated[tuple[KernelEntry, ...], Meta(min_length=1)]


class PlanEntry(Struct, frozen=True):
    """A stored plan. Of each target's selections, the first has the Spec of the largest sizes, for
    the call as given."""

    sketch: Sketch
    edited_ir: str | None
    selections: Annotated[tuple[SelectionEntry, ...], Meta(min_length=1)]


class Contents(Struct, frozen=True):
    """A bundle's plans, and in `files` the SHA-256 of every file but the manifest."""

    files: dict[File, str]
    plans: dict[str, PlanEntry]


class Manifest(Version):
    """The whole file. `sha256` is that of the contents, without the space between their tokens."""

    sha256: str
    contents: msgspec.Raw

    @property
    def is_intact(self) -> bool:
        return checksum(msgspec.json.format(bytes(self.contents), indent=-1)) == self.sha256


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def encoded(contents: Contents) -> bytes:
    body = msgspec.json.encode(contents)
    manifest = Manifest(FORMAT, checksum(body), msgspec.Raw(body))
    return msgspec.json.encode(manifest) + b"\n"
