"""Keeps objects alive while work on a card may still read their memory."""

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple


class Work(NamedTuple):
    """What a stream or a graph has been given so far. In one `line`, work ends in order.

    `has_ended` never waits, and is not called again once it has said so.
    """

    line: Hashable
    has_ended: Callable[[], bool]


_lines: dict[Hashable, deque[tuple[Callable[[], bool], object]]] = {}
_new: deque[tuple[Work, object]] = deque()
_lock = threading.Lock()
_OLDEST_GENERATION = 2


def hold(owner: object, work: Work) -> None:
    if _after_a_collection not in gc.callbacks:
        gc.callbacks.append(_after_a_collection)
    _new.append((work, owner))
    release(work.line)


def release(line: Hashable = None) -> None:
    """Lets go of what is no longer read, in one line or in all.

    Finalizers call this, at any point of any thread, so it never waits for the lock.
    """
    if not (_lines or _new) or not _lock.acquire(blocking=False):
        return
    try:
        while _new:
            work, owner = _new.popleft()
            _lines.setdefault(work.line, deque()).append((work.has_ended, owner))
        for key in [*_lines] if line is None else _lines.keys() & {line}:
            waiting = _lines[key]
            while waiting and waiting[0][0]():
                waiting.popleft()
            if not waiting:
                del _lines[key]
    finally:
        _lock.release()


def _after_a_collection(phase: str, details: dict[str, int]) -> None:
    """Releases after a full collection, so `del graph; gc.collect()` frees a graph's tables."""
    if phase == "stop" and details["generation"] == _OLDEST_GENERATION:
        release()


def _stop_in_child() -> None:
    """Ends all releasing in a forked child, which cannot ask about its parent's work."""
    if _lines or _new:
        _lock.acquire(blocking=False)


os.register_at_fork(after_in_child=_stop_in_child)
