"""cuda-bindings and hip-python both return a status, and then any results."""

from collections.abc import Callable
from typing import Any

from gemmgen.model.errors import DeviceError


def checked(function: Callable[..., Any], *arguments: object) -> Any:
    """Returns the first result, if there is one."""
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
