"""Checks and changes the process's settings."""

from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

from gemmgen.calls.options import flag
from gemmgen.model import configuration
from gemmgen.model.errors import ArgumentError, ArgumentTypeError
from gemmgen.model.problem import LARGEST_SIZE


class _Change(AbstractContextManager[None]):
    """A change of settings, which is made at once and undone at the end of a `with`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._before = {name: getattr(configuration.of_the_process, name) for name in settings}
        _update(settings)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        _update(self._before)


def configure(
    *, threads: int | None = None, max_sms: int | None = None, batch_invariant: bool | None = None
) -> AbstractContextManager[None]:
    """Set the process's settings, for all its threads. `None` leaves one as it is.

    Args:
        threads: The most threads for a CPU call. 0 restores the default.
        max_sms: The most multiprocessors that a persistent GPU kernel takes. 0 means all.
        batch_invariant: Whether an output row's bits must not depend on the rest of its batch.

    Returns:
        An object that, used in a `with`, restores those settings afterwards.

    Example:
        >>> import numpy as np, gemmgen
        >>> a = np.random.default_rng(0).random((100, 300), np.float32)
        >>> with gemmgen.configure(batch_invariant=True):
        ...     bool((gemmgen.gemm(a[7], a.T) == gemmgen.gemm(a, a.T)[7]).all())
        True
    """
    counts = {"threads": threads, "max_sms": max_sms}
    settings = {name: _count(name, x) for name, x in counts.items() if x is not None}
    if batch_invariant is not None:
        settings["batch_invariant"] = flag("batch_invariant", batch_invariant)
    return _Change(settings)


def _count(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ArgumentTypeError(f"{name} is {value!r}; it must be an integer")
    if not 0 <= int(value) <= LARGEST_SIZE:
        raise ArgumentError(f"{name} is {value}; it must be from 1 to {LARGEST_SIZE}, or 0")
    return int(value)


def _update(settings: dict[str, Any]) -> None:
    configuration.of_the_process = configuration.of_the_process._replace(**settings)
