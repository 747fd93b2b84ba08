"""The memory that `runtime/cpu_helpers.py` shares with the launcher of `targets/cpu/launcher.py`.

Each tuple is a structure of 64-bit words.
"""

from typing import Generic, NamedTuple, TypeVar

Word = TypeVar("Word")

MOST_THREADS = 256
BOARDS = 8
"""So many calls at once can have helpers. Any more run alone."""
SPACING = 128
"""The bytes between words that different threads write. Intel fetches cache lines in pairs."""
SEAT_BYTES = (BOARDS + 1) * SPACING
"""A helper's seat has a ticket for each board, and then the word that it sleeps on."""
POOL_BYTES = SEAT_BYTES * (MOST_THREADS + 1)
"""The Services and the boards' locks take the room of one seat, before the helpers'."""


class Services(NamedTuple, Generic[Word]):
    """The C library's functions, since the launcher imports nothing."""

    syscall: Word
    clock_gettime: Word
    sched_yield: Word
    sched_getcpu: Word
    sched_getaffinity: Word
    sched_setaffinity: Word


class Job(NamedTuple, Generic[Word]):
    """The launcher's argument. With no `entry`, it is to serve as the last of the `helpers`.

    Otherwise an argument block follows for each of the `launches`.
    """

    pool: Word
    helpers: Word
    entry: Word
    workers: Word
    launches: Word
    block_bytes: Word
