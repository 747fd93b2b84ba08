"""Compiled kernels, in memory and on disk."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from gemmgen import store
from gemmgen.compiler import client
from gemmgen.compiler.messages import Recipe
from gemmgen.model.errors import Error
from gemmgen.model.kernel import Kernel
from gemmgen.model.sorting import Sorting

_COMPILER_FOLDERS = ("model", "dialects", "passes", "targets", "tracing", "compiler")
# These only pick a Config, and a key has that already.
_CHOOSING_FOLDERS = ("targets/costs", "targets/heuristics")
_SECONDS_BETWEEN_KILLS = 0.05

_kernels: dict[Recipe | Sorting, Kernel] = {}
_locks: dict[Recipe | Sorting, threading.Lock] = {}
_compiled: list[Recipe | Sorting] = []


@dataclass(frozen=True)
class CacheInfo:
    compiles: int
    """Kernels that this process compiled."""


def cache_info() -> CacheInfo:
    """Return the cache's counts: `compiles` is how many kernels this process has compiled.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = np.ones((4, 4), np.float32)
        >>> _ = gemmgen.gemm(a, a)
        >>> before = gemmgen.cache_info().compiles
        >>> _ = gemmgen.gemm(2 * a, a)
        >>> gemmgen.cache_info().compiles - before
        0
    """
    return CacheInfo(compiles=len(_compiled))


def kernel_for(recipe: Recipe | Sorting) -> Kernel:
    """Returns a recipe's kernel, from memory, from disk or from the compiler.

    Threads that want one kernel wait for one compile. Processes race, and any may win.
    """
    with _locks.setdefault(recipe, threading.Lock()):
        if recipe not in _kernels:
            key = hashlib.sha256(_compiler_digest() + msgspec.msgpack.encode(recipe)).hexdigest()
            kernel = _read(key)
            if kernel is None:
                kernel = client.compile_kernel(recipe)
                _compiled.append(recipe)
                store.write_kernel(key, msgspec.msgpack.encode(kernel))
            _kernels[recipe] = kernel
        return _kernels[recipe]


def kernels_for(
    recipes: Iterable[Recipe], on_each: Callable[[], None] = lambda: None
) -> dict[Recipe, Kernel | Error]:
    """Compiles on every core, and returns each kernel or why there is none."""

    threads: set[int] = set()

    def attempt(recipe: Recipe) -> Kernel | Error:
        threads.add(threading.get_ident())
        try:
            return kernel_for(recipe)
        except Error as error:
            return error
        finally:
            on_each()

    attempts = {recipe: Future[Kernel | Error]() for recipe in recipes}
    waiting = iter(attempts.items())

    def work() -> None:
        for recipe, outcome in waiting:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(attempt(recipe))
                except BaseException as error:
                    outcome.set_exception(error)

    try:
        # These are daemons if the caller is. The program's exit would wait for an executor's.
        for _ in range(min(len(attempts), len(os.sched_getaffinity(0)))):
            threading.Thread(target=work).start()
        return {recipe: each.result() for recipe, each in attempts.items()}
    except BaseException:
        # Ctrl-C reaches only this thread.
        running = [each for each in attempts.values() if not each.cancel()]
        while wait(running, _SECONDS_BETWEEN_KILLS).not_done:
            client.kill_compilers_of(threads)
        raise


@cache
def _compiler_digest() -> bytes:
    """A hash of the compiler's source, the pin on IREE included, for every key."""
    digest, package = hashlib.sha256(), Path(__file__).parent
    left_out = {package / name for name in _CHOOSING_FOLDERS}
    for name in _COMPILER_FOLDERS:
        for path in sorted((package / name).rglob("*")):
            if path.suffix in (".py", ".toml") and left_out.isdisjoint(path.parents):
                digest.update(path.read_bytes())
    return digest.digest()


def _read(key: str) -> Kernel | None:
    with suppress(msgspec.DecodeError):
        return msgspec.msgpack.decode(store.read_kernel(key) or b"", type=Kernel)
    return None


def _start_afresh_in_child() -> None:
    # A lock that another thread held at the fork would never be released.
    _locks.clear()
    _compiled.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)
