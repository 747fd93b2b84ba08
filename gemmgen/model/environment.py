"""Reads a variable of the environment quickly enough for every warm call."""

import os
from collections.abc import Callable

LOG = b"GEMMGEN_LOG"

# The dict behind os.environ answers six times as soon as C's getenv, and os.environ is slower yet.
getenv: Callable[[bytes], bytes | None] = getattr(os.environb, "_data", os.environb).get
