"""Forks each compile from a process that has imported the compiler, which saves a third of it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from gemmgen.compiler import client

run_as_users_do = client._run

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "tests.support.compiler_process"])


def run_forked(message, for_lanes=False):
    with ProcessPoolExecutor(1, _FORKS) as child:
        return child.submit(_answer, message, for_lanes).result()


def _answer(message, for_lanes):
    from tests.support.compiler_process import answer

    return answer(message, for_lanes)
