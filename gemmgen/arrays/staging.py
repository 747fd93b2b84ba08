"""Memory on a device that holds the table of one warm call after another."""

import ctypes
from collections.abc import Callable

import numpy as np

from gemmgen.arrays.array import CPU, Device, Library
from gemmgen.runtime import cuda_copies

_LEAST_BYTES, _MOST_STREAMS = 4096, 64

_idle: dict[tuple[type, Device, int], list["TableBuffer"]] = {}


def idle_buffers(library: Library, device: Device, stream: int) -> list["TableBuffer"]:
    """The stream's buffers that are not in use.

    A call takes one out until it has launched, since other threads may share its stream.
    """
    key = type(library), device, stream
    if key not in _idle and len(_idle) >= _MOST_STREAMS:
        _idle.clear()
    return _idle.setdefault(key, [])


class TableBuffer:
    """Room for a table on one stream, whose order keeps each there until its kernels have ended."""

    def __init__(self, library: Library, device: Device, stream: int) -> None:
        self._library, self._device, self._stream = library, device, stream
        self._owner: object = None
        self._address = self._room = 0
        self._held = b""
        self._send: Callable[[int, bytes], object] = _copy_on_the_host
        self._longest = 2**63 if device == CPU else 0
        if device.kind == "cuda":
            self._send = cuda_copies.sender(device.ordinal, stream)
            self._longest = cuda_copies.LONGEST_COPY

    def put(self, table: bytes) -> int:
        """Copies the table to the device, unless it is there already, and returns its address."""
        if table == self._held:
            return self._address
        library, place = self._library, (self._device, self._stream)
        self._held = b""
        if len(table) > self._longest:
            copy = library.upload(np.frombuffer(bytearray(table), np.int64), *place)
            self._owner, self._address, self._room = copy, library.view("table", copy).address, 0
        else:
            if len(table) > self._room:
                room = max(_LEAST_BYTES, 1 << (len(table) - 1).bit_length())
                (self._owner, self._address), self._room = library.scratch(room, *place), room
            self._send(self._address, table)
        self._held = table
        return self._address


def _copy_on_the_host(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))
