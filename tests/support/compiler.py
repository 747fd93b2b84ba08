"""Makes compiles quick, and spares those that an earlier run made.

While the compiler's source is unchanged, its replies are kept. When it changes, kernels are lowered
again, and IREE runs only on the modules that came out different.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gemmgen import cache
from gemmgen.compiler import client
from tests.support.kept import kept

run_as_users_do = client._run

_HERE = Path(__file__).parent
# Forking from a process that has imported the compiler saves a third of each compile.
_FORKS = multiprocessing.get_context("forkserver")
# A fork runs the main script again, which with no workers is pytest's.
_FORKS.set_forkserver_preload([__name__, "tests.support.compiler_process", "_pytest.config"])
_CHILD = (_HERE / "compiler_process.py").read_bytes()
_FIND_IREE = """
from iree.compiler import tools, version
print(tools.binaries.find_tool("iree-compile"), version.VERSION, sep="\\n")
"""


def keep_binaries():
    """Puts `bin/iree-compile` before IREE's, for this process and all that it starts."""
    found = subprocess.check_output([sys.executable, "-c", _FIND_IREE], text=True).splitlines()
    os.environ["GEMMGEN_TESTS_IREE"], os.environ["GEMMGEN_TESTS_IREE_VERSION"] = found
    os.environ["IREE_TOOL_PATH"] = str(_HERE / "bin")


def run_forked(message, for_lanes=False):
    def run():
        with ProcessPoolExecutor(1, _FORKS) as child:
            return child.submit(_answer, message, for_lanes).result()

    return kept((cache._compiler_digest(), _CHILD, message, for_lanes), run)


def _answer(message, for_lanes):
    from tests.support.compiler_process import answer

    return answer(message, for_lanes)
