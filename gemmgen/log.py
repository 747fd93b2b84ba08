"""GEMMGEN_LOG: a line for each distinct call, which the command line can replay."""

import os

from gemmgen.calls.bind import Call
from gemmgen.model.environment import LOG, getenv
from gemmgen.model.errors import StorageError
from gemmgen.sketches.line import line_of
from gemmgen.sketches.of_call import sketch_of

_MOST_REMEMBERED = 100_000

_seen: set[int] = set()


def note(call: Call) -> None:
    """Logs a call, unless one has been that differs only in its addresses or scalars."""
    path = os.fsdecode(getenv(LOG) or b"")
    if not path or call.problem.is_empty:
        return
    key = hash((path, call.layouts, call.problem.spec, call.settings))
    if key in _seen:
        return
    try:
        # With one write to the end, the lines of several processes do not mix.
        with open(os.path.expanduser(path), "ab", buffering=0) as log:
            log.write(f"{line_of(sketch_of(call))}\n".encode())
    except OSError as error:
        raise StorageError(f"GEMMGEN_LOG is {path!r}: {error.strerror}") from error
    if len(_seen) >= _MOST_REMEMBERED:
        _seen.clear()
    _seen.add(key)
