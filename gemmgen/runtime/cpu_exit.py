"""Keeps daemon threads out of IREE's bindings while the interpreter ends.

After the exit handlers, Python ends any other thread that asks for the interpreter's lock by
unwinding its stack. A call through ctypes survives that. C++ bindings abort the process.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable

POLL_SECONDS = 0.001

_inside: set[int] = set()
_is_exiting = False


def run_unless_exiting(step: Callable[[], object]) -> bool:
    """Returns whether it ran. The exit waits for a step that has begun, so it must be short."""
    thread = threading.get_ident()
    _inside.add(thread)
    try:
        if _is_exiting:
            return False
        step()
        return True
    finally:
        _inside.discard(thread)


def _wait_for_the_steps() -> None:
    global _is_exiting
    _is_exiting = True
    while _inside - {threading.get_ident()}:
        time.sleep(POLL_SECONDS)
    # What a daemon thread holds is never freed, and the bindings would list it as leaked.
    if threading.active_count() > 1 and (bindings := sys.modules.get("iree.runtime._binding")):
        bindings.disable_leak_checker()


atexit.register(_wait_for_the_steps)
os.register_at_fork(after_in_child=_inside.clear)
