"""The compiler's process: reads one Request from standard input, a file, and adds one Reply."""

import os
import shutil
import sys

import msgspec

from gemmgen.compiler import pipeline
from gemmgen.compiler.messages import Reply, Request
from gemmgen.model.errors import CompileError, Error
from gemmgen.model.formula import MOST_STEPS_IN_A_CHAIN
from gemmgen.model.sorting import Sorting

# The passes recurse along the epilogue, a few frames for each op, and a step may be several ops.
_MOST_FRAMES = 50 * MOST_STEPS_IN_A_CHAIN


def answer(request: Request) -> Reply:
    sys.setrecursionlimit(_MOST_FRAMES)
    try:
        if isinstance(request.recipe, Sorting):
            return Reply(kernel=pipeline.compile_sorting(request.recipe))
        if request.stage:
            return Reply(text=pipeline.stage_text(request.recipe, request.stage))
        return Reply(kernel=pipeline.compile_kernel(request.recipe))
    except Error as error:
        return Reply(error=(type(error).__name__, str(error)))
    except Exception as error:
        summary = " ".join(str(error).split())[:500]
        return Reply(
            error=(CompileError.__name__, f"the compiler failed: {summary or repr(error)}")
        )


def main() -> None:
    """Answer the request and exit. The process's one argument is a temporary folder."""
    reply = answer(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Request))
    # A program that ended during a daemon thread's compile is no longer there to remove it.
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    with open(sys.stdin.fileno(), "ab") as exchange:
        exchange.write(msgspec.msgpack.encode(reply))
    # Tearing MLIR down would only keep the caller waiting.
    os._exit(0)
