"""Runs the compiler in a child process, so that no fault in it takes the caller down."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

import msgspec

from gemmgen.compiler.messages import STAGES, Recipe, Reply, Request
from gemmgen.model import errors
from gemmgen.model.errors import ArgumentError, CompileError, NoCompilerError
from gemmgen.model.kernel import Kernel

_COMMAND = (sys.executable, "-P", "-m", "gemmgen.compiler.worker")
_TIME_LIMIT_SECONDS = 300.0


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


def _is_installed() -> bool:
    # Uninstalling can leave an empty folder, which imports as a namespace.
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
    # The child finds the packages that the caller found. MLIR's bindings import NumPy, whose
    # BLAS would start a thread for every core.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
        "OPENBLAS_NUM_THREADS": "1",
    }
    pipe = subprocess.PIPE
    with subprocess.Popen(
        _COMMAND, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
    ) as child:
        try:
            output, diagnostics = child.communicate(message, _TIME_LIMIT_SECONDS)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            raise
    if child.returncode:
        last_line = diagnostics.decode(errors="replace").strip().rpartition("\n")[2]
        raise CompileError(f"the compiler exited with status {child.returncode}: {last_line}")
    return output
