"""In a process whose ROCM_PATH holds mock_hip.c's library, says what its cards are."""

import ctypes
import os

from hip import hip


def become(architecture, cards=2, folder=None):
    library = ctypes.CDLL(f"{folder or os.environ['ROCM_PATH']}/lib/libamdhip64.so")
    size = hip.hipDeviceProp_t().c_sizeof()
    ctypes.c_int.in_dll(library, "properties_bytes").value = size
    ctypes.c_int.in_dll(library, "cards").value = cards
    memory = (ctypes.c_char * size).in_dll(library, "properties")
    properties = hip.hipDeviceProp_t.fromObj(ctypes.addressof(memory))
    # The bindings cannot set a text, but they show where they read one.
    memory[:] = b"".join(b"%04d" % x for x in range(0, size, 4))
    start, text = int(properties.gcnArchName[:4]), f"{architecture}:sramecc+:xnack-".encode()
    memory[:] = (b"Mock".ljust(start, b"\0") + text).ljust(size, b"\0")
    properties.multiProcessorCount = 304
    return library
