"""The call to IREE's compiler."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from iree.compiler import ir, version
from iree.compiler.tools.binaries import find_tool

from gemmgen.model.errors import CompileError
from gemmgen.model.kernel import Interface

VERSION = "3.14.0"
"""The release that the lowering is written against. Being source, it is in every cache key."""

# Parsing verifies the module. Doing so again after every pass takes a fifth of the compile.
_FLAGS = ("--verify=false", "--mlir-disable-threading")


@dataclass(frozen=True)
class Lowered:
    """The `target` stage, and how to call what it compiles to."""

    module: ir.Module
    interface: Interface


@dataclass(frozen=True)
class Outputs:
    """What one run of the compiler wrote, by file name."""

    files: dict[str, bytes]

    def ending(self, suffix: str) -> bytes:
        return next(data for name, data in self.files.items() if name.endswith(suffix))


def run_iree(module: ir.Module, flags: Sequence[str], dump: str | None) -> Outputs:
    """Compile a module. `dump` is "binaries", or "intermediates", which generates code twice."""
    if not version.VERSION.startswith(VERSION):
        raise CompileError(f"gemmgen needs iree-base-compiler {VERSION}, not {version.VERSION}")
    with tempfile.TemporaryDirectory(prefix="gemmgen-") as folder:
        dumps = [f"--iree-hal-dump-executable-{dump}-to={folder}"] if dump else []
        command = [
            find_tool("iree-compile"),
            "-",
            *_FLAGS,
            *flags,
            *dumps,
            "-o",
            f"{folder}/out.vmfb",
        ]
        run = subprocess.run(command, input=str(module).encode(), capture_output=True, cwd=folder)
        if run.returncode:
            reason = run.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise CompileError(f"iree-compile failed with status {run.returncode}: {reason}")
        return Outputs({path.name: path.read_bytes() for path in Path(folder).iterdir()})
