"""The compiler's process: reads one Request from standard input and writes one Reply."""

import os
import sys

import msgspec

from gemmgen.compiler import pipeline
from gemmgen.compiler.messages import Reply, Request
from gemmgen.model.errors import CompileError, Error


def answer(request: Request) -> Reply:
    try:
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
    reply = answer(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Request))
    sys.stdout.buffer.write(msgspec.msgpack.encode(reply))
    sys.stdout.flush()
    # Tearing MLIR down would only keep the caller waiting.
    os._exit(0)
