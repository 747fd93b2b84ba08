"""Runs the compiler in a child process, so that no fault in it takes the caller down."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Set
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec

from gemmgen.compiler.messages import STAGES, Recipe, Reply, Request
from gemmgen.model import errors
from gemmgen.model.errors import ArgumentError, CompileError, NoCompilerError
from gemmgen.model.forks import delaying_forks
from gemmgen.model.kernel import Kernel

# The child is short-lived, and collecting its garbage would take a fifth of its imports' time.
_PROGRAM = "import gc; gc.disable(); from gemmgen.compiler import worker; worker.main()"
_COMMAND = (sys.executable, "-P", "-c", _PROGRAM)
_TIME_LIMIT_SECONDS = 300.0

_running: dict[int, subprocess.Popen[bytes]] = {}
"""By the thread that waits for each."""


def compile_kernel(recipe: Recipe) -> Kernel:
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
    # The folder is the caller's to remove, since a killed child would leave it. The request is a
    # file: the end of a pipe never comes if a fork has copied it.
    with _temporary_folder() as folder:
        Path(folder, "request").write_bytes(message)
        with _start(folder) as child:
            try:
                _running[threading.get_ident()] = child
                output, diagnostics = child.communicate(timeout=_TIME_LIMIT_SECONDS)
            except BaseException:
                _kill(child)
                raise
            finally:
                _running.pop(threading.get_ident(), None)
    if child.returncode:
        last_line = diagnostics.decode(errors="replace").strip().rpartition("\n")[2]
        raise CompileError(f"the compiler exited with status {child.returncode}: {last_line}")
    return output


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    # The first is made under a lock of `tempfile`'s.
    with delaying_forks():
        return tempfile.TemporaryDirectory(prefix="gemmgen-", ignore_cleanup_errors=True)


def _start(folder: str) -> subprocess.Popen[bytes]:
    # The child finds the packages that the caller found. MLIR's bindings import NumPy, whose
    # BLAS would start a thread for every core.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path),
        "OPENBLAS_NUM_THREADS": "1",
        "TMPDIR": folder,
    }
    pipe = subprocess.PIPE
    with Path(folder, "request").open("rb") as request, delaying_forks():
        return subprocess.Popen(
            _COMMAND,
            stdin=request,
            stdout=pipe,
            stderr=pipe,
            env=environment,
            start_new_session=True,
        )


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


os.register_at_fork(after_in_child=_running.clear)
