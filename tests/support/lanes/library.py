"""Builds and loads the lane runner's C."""

import ctypes
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.support.kept import kept

_HERE = Path(__file__).parent
# Without the last two, each use of one file's name in another would go through a table.
_COMMAND = ("cc", "-O2", "-shared", "-fPIC", "-fno-semantic-interposition", "-Wl,-Bsymbolic")


class LaneError(Exception):
    """The kernel broke a rule of the hardware."""


@cache
def library():
    sources = {path.name: path.read_bytes() for path in sorted(_HERE.glob("*.[ch]"))}
    compiler = subprocess.check_output([_COMMAND[0], "--version"]), platform.platform()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "lanes.so")

        def build():
            subprocess.run([*_COMMAND, *_HERE.glob("*.c"), "-lm", "-o", path], check=True)
            return path.read_bytes()

        path.write_bytes(kept((_COMMAND, compiler, sources), build))
        loaded = ctypes.CDLL(path)
    loaded.launch.restype = loaded.encode_tensor_map.restype = ctypes.c_char_p
    loaded.place_shared_memory.restype = ctypes.c_void_p
    return loaded
