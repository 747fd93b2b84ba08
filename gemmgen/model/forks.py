"""Keeps locks usable in a forked child, where one that another thread held would stay held."""

# This and `logging` add hooks. Added while a fork waits here, only their second halves would run.
import concurrent.futures.thread  # noqa: F401
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

Value = TypeVar("Value")

_changed = threading.Condition()
_busy_threads: list[int] = []


class cached_property(functools.cached_property[Value]):
    """A cached property without the lock that Python 3.11 shares among a class's instances."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Makes forks wait for a short step that holds what no hook can reset, like an import lock."""
    with _changed:
        _busy_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(threading.get_ident())
            _changed.notify_all()


def _wait_for_the_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy_threads) <= {threading.get_ident()})


os.register_at_fork(
    before=_wait_for_the_others, after_in_parent=_changed.release, after_in_child=_changed.release
)
