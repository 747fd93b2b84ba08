"""Runs the compiler in a child process, so that no fault in it takes the caller down."""

import marshal
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from inspect import getattr_static
from typing import IO

import msgspec

from gemmgen.compiler.messages import STAGES, Recipe, Reply, Request
from gemmgen.model import errors
from gemmgen.model.errors import ArgumentError, CompileError, NoCompilerError
from gemmgen.model.forks import delaying_forks
from gemmgen.model.kernel import Kernel
from gemmgen.model.sorting import Sorting

# The child is short-lived, and collecting its garbage would take a fifth of its imports' time.
# Its input starts with what `_imports` gives. With -P and -S, it has only the standard library
# until then, and no sitecustomize runs.
_PROGRAM = """
import gc, marshal, sys
from importlib.machinery import PathFinder

class AsTheCallerDid:
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, homes[name]) if name in homes else None

gc.disable()
homes, folders = marshal.load(sys.stdin.buffer)
sys.meta_path.insert(sys.meta_path.index(PathFinder), AsTheCallerDid)
sys.path += folders
from gemmgen.compiler import worker
worker.main()
"""
_COMMAND = (sys.executable, "-P", "-S", "-c", _PROGRAM)
_TIME_LIMIT_SECONDS = 300.0

_running: dict[int, subprocess.Popen[bytes]] = {}
"""By the thread that waits for each."""


def compile_kernel(recipe: Recipe | Sorting) -> Kernel:
    kernel = _ask(Request(recipe)).kernel
    assert kernel is not None
    return kernel


def stage_text(recipe: Recipe, stage: str) -> str:
    if stage not in STAGES:
        raise ArgumentError(f"stage is {stage!r}; the stages are {', '.join(STAGES)}")
    text = _ask(Request(recipe, stage)).text
    assert text is not None
    return text


def kill_compilers_of(threads: Set[int]) -> None:
    for thread, child in _running.copy().items():
        if thread in threads:
            _kill(child)


def _is_installed() -> bool:
    # Uninstalling can leave an empty folder, which imports as a namespace.
    with delaying_forks():
        found = find_spec("iree") and find_spec("iree.compiler")
    return bool(found and found.origin)


def _ask(request: Request) -> Reply:
    # One from a logged line or a manifest was never traced.
    if isinstance(request.recipe, Recipe) and (epilogue := request.recipe.spec.epilogue):
        epilogue.check_size()
    if not _is_installed():
        raise NoCompilerError("iree-base-compiler is not installed, so nothing can be compiled")
    try:
        reply = msgspec.msgpack.decode(_run(msgspec.msgpack.encode(request)), type=Reply)
    except subprocess.TimeoutExpired:
        raise CompileError(f"the compiler took over {_TIME_LIMIT_SECONDS:g} s") from None
    except (OSError, msgspec.DecodeError) as error:
        raise CompileError(f"the compiler could not be run: {error}") from error
    if reply.error:
        name, message = reply.error
        raise getattr(errors, name)(message)
    return reply


def _run(message: bytes) -> bytes:
    # The child adds its reply to the request's file. The end of a pipe never comes if a fork has
    # copied it, and anything may print to standard output.
    request = marshal.dumps(_imports()) + message
    with _temporary_folder() as folder, tempfile.TemporaryFile(dir=folder) as exchange:
        exchange.write(request)
        exchange.seek(0)
        with _start(folder, exchange) as child:
            try:
                _running[threading.get_ident()] = child
                _, diagnostics = child.communicate(timeout=_TIME_LIMIT_SECONDS)
            except BaseException:
                _kill(child)
                raise
            finally:
                _running.pop(threading.get_ident(), None)
        if child.returncode:
            last_line = diagnostics.decode(errors="replace").strip().rpartition("\n")[2]
            raise CompileError(f"the compiler exited with status {child.returncode}: {last_line}")
        return os.pread(exchange.fileno(), os.fstat(exchange.fileno()).st_size, len(request))


def _imports() -> tuple[dict[str, list[str]], list[str]]:
    """The folders in which the caller found each top-level module, and those to search for others.

    A relative entry of `sys.path` may mean another folder by now, so it is left out.
    """
    homes = {}
    for name, module in sys.modules.copy().items():
        # An ordinary getattr would load a lazy module.
        spec = None if "." in name else getattr_static(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and spec.name == name:
            places = spec.submodule_search_locations or [spec.origin or ""]
            homes[str(name)] = [os.path.dirname(x) for x in places if os.path.isabs(x)]
    folders = [str(x) for x in sys.path if isinstance(x, str) and os.path.isabs(x)]
    return homes, list(dict.fromkeys(folders + [x for each in homes.values() for x in each]))


@contextmanager
def _temporary_folder() -> Iterator[str]:
    """A folder for the child's files, which a killed child could not remove. TemporaryDirectory
    would take it from a daemon thread's child at the program's exit, when a handler may still wait
    for that thread."""
    # The first is made under a lock of `tempfile`'s.
    with delaying_forks():
        folder = tempfile.mkdtemp(prefix="gemmgen-")
    try:
        yield os.path.abspath(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _start(folder: str, exchange: IO[bytes]) -> subprocess.Popen[bytes]:
    # MLIR's bindings import NumPy, whose BLAS would start a thread for every core.
    environment = os.environ | {"PYTHONPATH": "", "OPENBLAS_NUM_THREADS": "1", "TMPDIR": folder}
    with delaying_forks():
        return subprocess.Popen(
            (*_COMMAND, folder),
            stdin=exchange,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


os.register_at_fork(after_in_child=_running.clear)
