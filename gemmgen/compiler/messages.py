"""What the caller's process and the compiler's say to each other, as MessagePack."""

from typing import Literal, get_args

from msgspec import Struct

from gemmgen.model.config import Config
from gemmgen.model.kernel import Kernel
from gemmgen.model.packaging import Packaging
from gemmgen.model.sorting import Sorting
from gemmgen.model.spec import Spec

Stage = Literal["linalg", "tiled", "vector", "target", "llvm", "asm"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Recipe(Struct, frozen=True, cache_hash=True, tag=True):
    """All that a kernel depends on, but for the compiler itself.

    `edited_ir` takes the place of the linalg IR that the frontend would write for the Spec.
    """

    spec: Spec
    config: Config
    target: str
    edited_ir: str | None = None
    packaging: Packaging = "module"


class Request(Struct, frozen=True):
    """Asks for the text of a stage, or without one for the kernel."""

    recipe: Recipe | Sorting
    stage: Stage | None = None


class Reply(Struct, frozen=True):
    """One of: the kernel, the text, or an error's class and message."""

    kernel: Kernel | None = None
    text: str | None = None
    error: tuple[str, str] | None = None
