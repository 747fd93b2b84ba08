"""The process's settings, which `gemmgen.configure` changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Configuration(NamedTuple):
    """The settings of `gemmgen.configure`. 0 stands for the default."""

    threads: int = 0
    max_sms: int = 0
    batch_invariant: bool = False


of_the_process = Configuration()
_applied: ContextVar[Configuration] = ContextVar("configuration")


def current() -> Configuration:
    return _applied.get(of_the_process)


def applied() -> Configuration | None:
    """What `applying` has put in place of the process's."""
    return _applied.get(None)


@contextmanager
def applying(configuration: Configuration) -> Iterator[None]:
    """Puts other settings in force for this thread alone, as a backward pass needs: other threads
    may be in a forward one."""
    token = _applied.set(configuration)
    try:
        yield
    finally:
        _applied.reset(token)
