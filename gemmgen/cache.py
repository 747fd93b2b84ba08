"""Compiled kernels, in memory and on disk."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from gemmgen.compiler import client
from gemmgen.compiler.messages import Recipe
from gemmgen.model.errors import Error
from gemmgen.model.kernel import Kernel

_COMPILER_FOLDERS = ("model", "dialects", "passes", "targets", "tracing", "compiler")

_kernels: dict[Recipe, Kernel] = {}
_locks: dict[Recipe, threading.Lock] = {}
_compiled: list[Recipe] = []


@dataclass(frozen=True)
class CacheInfo:
    compiles: int
    """Kernels that this process compiled."""


def cache_info() -> CacheInfo:
    return CacheInfo(compiles=len(_compiled))


def kernel_for(recipe: Recipe) -> Kernel:
    """Threads that want one kernel wait for one compile. Processes race, and any may win."""
    with _locks.setdefault(recipe, threading.Lock()):
        if recipe not in _kernels:
            key = hashlib.sha256(_compiler_digest() + msgspec.msgpack.encode(recipe)).hexdigest()
            kernel = _read(key)
            if kernel is None:
                kernel = client.compile_kernel(recipe)
                _compiled.append(recipe)
                _write(key, kernel)
            _kernels[recipe] = kernel
        return _kernels[recipe]


def kernels_for(
    recipes: Iterable[Recipe], on_each: Callable[[], None] = lambda: None
) -> dict[Recipe, Kernel | Error]:
    """Compiles on every core, and returns each kernel or why there is none."""

    def attempt(recipe: Recipe) -> Kernel | Error:
        try:
            return kernel_for(recipe)
        except Error as error:
            return error
        finally:
            on_each()

    wanted = list(dict.fromkeys(recipes))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(wanted, pool.map(attempt, wanted), strict=True))


def stored_kernels() -> list[Path]:
    return list(folder().glob("*.kernel"))


def publish(path: Path, contents: bytes) -> None:
    """Other processes see all of a file in the cache, or none of it."""
    for parent in (folder(), path.parent):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft = Path(drafts, path.name)
        draft.write_bytes(contents)
        draft.replace(path)


def folder() -> Path:
    if chosen := os.environ.get("GEMMGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gemmgen")


@cache
def _compiler_digest() -> bytes:
    """Any change to the compiler, the pin on IREE included, makes every key new."""
    digest, package = hashlib.sha256(), Path(__file__).parent
    for name in _COMPILER_FOLDERS:
        for path in sorted((package / name).rglob("*")):
            if path.suffix in (".py", ".toml"):
                digest.update(path.read_bytes())
    return digest.digest()


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _read(key: str) -> Kernel | None:
    """An entry is a checksum and then the kernel. A damaged one counts as missing."""
    try:
        entry = (folder() / f"{key}.kernel").read_bytes()
    except OSError:
        return None
    seal_size = hashlib.sha256().digest_size
    seal, body = entry[:seal_size], entry[seal_size:]
    return msgspec.msgpack.decode(body, type=Kernel) if seal == _seal(key, body) else None


def _write(key: str, kernel: Kernel) -> None:
    """A cache that cannot be written costs only a later compile."""
    body = msgspec.msgpack.encode(kernel)
    with suppress(OSError):
        publish(folder() / f"{key}.kernel", _seal(key, body) + body)


def _start_afresh_in_child() -> None:
    # A lock that another thread held at the fork would never be released.
    _locks.clear()
    _compiled.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)
