"""Reads what an object exports through DLPack."""

import ctypes
from copy import copy
from typing import Any

import numpy as np

from gemmgen.arrays.array import CPU, Device, Layout, alignment_of, packed_strides
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentTypeError
from gemmgen.model.refused_types import refusal
from gemmgen.runtime.cards import card

_VERSION = 1, 1
_READ_ONLY, _IS_A_COPY = 1, 2
# By DLDeviceType. Pinned memory is the host's, and managed memory the card's.
_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}
# By DLDataTypeCode.
_SIZED = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {
    6: DType.BOOL,
    10: DType.E4M3,
    11: DType.E4M3_FNUZ,
    12: DType.E5M2,
    13: DType.E5M2_FNUZ,
    14: DType.E8M0,
}
_DTYPES = {
    (code, x.bits, 1): x
    for x in NUMPY_DTYPES
    for code, name in (_SIZED | _NAMED).items()
    if x in (name, f"{name}{x.bits}")
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export:
    """An object's memory, which lives as long as this does. `strides` count bytes.

    The object's pending work is put before the `stream`'s. The capsule is left unconsumed, so that
    its own destructor gives the memory back.
    """

    def __init__(self, name: str, source: Any, stream: int = 0) -> None:
        self._capsule = _capsule_of(name, source, stream)
        tensor, self.writable = _opened(name, self._capsule)
        self.device, self.dtype = _device_of(name, tensor), _dtype_of(name, tensor)
        self.address: int = tensor.data + tensor.byte_offset
        self.shape: tuple[int, ...] = tuple(tensor.shape[: tensor.rank])
        size = self.dtype.size
        self.strides: tuple[int, ...] = (
            tuple([x * size for x in tensor.strides[: tensor.rank]])
            if tensor.strides
            else packed_strides(self.shape, size)
        )

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape, self.strides, alignment_of(self.address))

    def swapaxes(self, first: int, second: int) -> "Export":
        other, order = copy(self), list(range(len(self.shape)))
        order[first], order[second] = second, first
        other.shape = tuple([self.shape[i] for i in order])
        other.strides = tuple([self.strides[i] for i in order])
        return other

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A copy on the host."""
        if 0 in self.shape:
            return np.empty(self.shape, NUMPY_DTYPES[self.dtype])
        reaches = [(size - 1) * x for size, x in zip(self.shape, self.strides, strict=True)]
        before = -sum(x for x in reaches if x < 0)
        memory = np.empty(sum(map(abs, reaches)) + self.dtype.size, np.uint8)
        if self.device.is_card:
            card(self.device).copy_to_host(memory, self.address - before)
        else:
            ctypes.memmove(memory.ctypes.data, self.address - before, memory.size)
        return np.ndarray(self.shape, NUMPY_DTYPES[self.dtype], memory.data, before, self.strides)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()


def _capsule_of(name: str, source: Any, stream: int) -> object:
    try:
        try:
            return source.__dlpack__(stream=stream or None, max_version=_VERSION, copy=False)
        except TypeError:
            # The protocol's way to reach a producer from before its version 1.
            return source.__dlpack__(stream=stream or None)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"{name} is a {type(source).__name__} whose __dlpack__ failed: {error}"
        ) from error


def _opened(name: str, capsule: object) -> tuple[_Tensor, bool]:
    """A capsule's tensor, and whether that may be written. One with no version cannot say so."""
    label = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if label == b"dltensor":
        return _Tensor.from_address(_pointer_in(capsule, label)), False
    if label == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_in(capsule, label))
        if managed.major == _VERSION[0]:
            return managed.tensor, not managed.flags & (_READ_ONLY | _IS_A_COPY)
    raise ArgumentTypeError(f"{name}'s __dlpack__ gave no unused capsule of DLPack 1 or earlier")


def _device_of(name: str, tensor: _Tensor) -> Device:
    if (kind := _KINDS.get(tensor.device_type)) is None:
        raise ArgumentTypeError(
            f"{name} is on DLPack's device type {tensor.device_type};"
            " it must be on the CPU, or a CUDA or ROCm GPU"
        )
    return CPU if kind == "cpu" else Device(kind, tensor.device_id)


def _dtype_of(name: str, tensor: _Tensor) -> DType:
    code, bits, lanes = tensor.code, tensor.bits, tensor.lanes
    if dtype := _DTYPES.get((code, bits, lanes)):
        return dtype
    shown = f"{_SIZED[code]}{bits}" if code in _SIZED else f"DLPack's code {code} of {bits} bits"
    raise ArgumentTypeError(refusal(name, shown + f" in vectors of {lanes}" * (lanes != 1)))
