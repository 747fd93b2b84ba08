"""Tells, without waiting, when a CUDA stream's work has ended or a graph is gone."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

from gemmgen.model.errors import DeviceError
from gemmgen.runtime.holds import Work
from gemmgen.runtime.status import checked

_SEMAPHORE_BYTES = 32
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def work_on(cuda: Any, call: Callable[..., Any], stream: int) -> Work:
    """The Work that a stream has been given. `call` calls the driver in the card's context."""

    def capture_info() -> tuple[Any, Any]:
        status, *details = cuda.cuStreamGetCaptureInfo(stream)
        return status, details

    is_capturing, capture, graph, *_ = call(capture_info)
    if is_capturing:
        return Work(("graph", int(capture)), _end_of_graph(cuda, call, graph))
    event = call(cuda.cuEventCreate, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    call(cuda.cuEventRecord, event, stream)
    return Work((call, stream), partial(_has_passed, cuda, event))


def _has_passed(cuda: Any, event: Any) -> bool:
    # In the default mode, a query would spoil a capture that any thread has under way.
    exchange = partial(checked, cuda.cuThreadExchangeStreamCaptureMode)
    try:
        mode = exchange(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    except DeviceError:
        return True  # The driver has shut down.
    try:
        if cuda.cuEventQuery(event)[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
            return False
        cuda.cuEventDestroy(event)
        return True
    finally:
        exchange(mode)


def _end_of_graph(cuda: Any, call: Callable[..., Any], graph: Any) -> Callable[[], bool]:
    """Returns a test of whether a graph, its instances and their launches are all gone.

    The driver then destroys a user object, on a thread of its own and perhaps after Python has
    ended. So the destructor is libc's `sem_post`, on memory that Python never frees by itself.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    destructor = ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
    unordered = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    token = call(cuda.cuUserObjectCreate, semaphore.value, destructor, 1, unordered)
    moved = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    call(cuda.cuGraphRetainUserObject, graph, token, 1, moved)

    def is_gone() -> bool:
        if _libc.sem_trywait(semaphore):
            return False
        _libc.free(semaphore)
        return True

    return is_gone
