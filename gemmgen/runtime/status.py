"""Checks the status that cuda-bindings and hip-python both return before any results."""

from collections.abc import Callable
from typing import Any

from gemmgen.model.errors import DeviceError


def checked(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function, raises if its status is a failure, and returns its first result if any."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
