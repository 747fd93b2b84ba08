"""Brings JSON that an earlier release stored up to the present format, before it is typed."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

Upgrade = Callable[[Any], None]
"""Changes one format's JSON, in place, to the next one's. It may use no struct or constant of
today's code, since those will change while the old format does not."""


class Version(Struct):
    """The one field that every format has."""

    format: Annotated[int, Meta(ge=1)]


def upgraded(stored: Any, stored_format: int, upgrades: Sequence[Upgrade]) -> Any:
    """Returns the JSON in the present format, or raises ValueError if it is not in its own.

    The first of the `upgrades` is from format 1.
    """
    try:
        for upgrade in upgrades[stored_format - 1 :]:
            upgrade(stored)
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"it is not in format {stored_format}: {error!r}") from error
    return stored
