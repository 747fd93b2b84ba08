"""A kernel as the CUDA driver holds it, and its launch on the caller's stream."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from gemmgen.model.kernel import TENSOR_MAP_BYTES, Kernel, Launch, TensorMap
from gemmgen.runtime.block import FieldPacker, Values
from gemmgen.runtime.status import checked

Call = Callable[..., Any]
"""Calls a function of the driver in a card's context."""

_UNUSED_MAP = bytes(TENSOR_MAP_BYTES)
# cuda.h asks for 64 bytes, and declares the type with 128 from CUDA 13 on.
_MAP_ALIGNMENT = 128
_FIRST_WITH_MAPS = 12000


class LoadedKernel:
    def __init__(self, kernel: Kernel, cuda: Any, call: Call) -> None:
        self._cuda, self._call = cuda, call
        interface = kernel.interface
        module = call(self._cuda.cuModuleLoadData, kernel.binary + b"\0")
        self._launches = [
            (x.grid, lru_cache(256)(partial(_config, cuda, x)), self._function(module, x))
            for x in interface.launches
        ]
        packer = FieldPacker(interface.fields)
        encoders = [_MapEncoder(cuda, call, x) for x in interface.tensor_maps]
        self._parts: list[tuple[Call, Call]] = [(x.encode, x.select) for x in encoders]
        self._parts.append((packer.join, packer.select))
        self._driver_launch = cuda.cuLaunchKernelEx

    def _function(self, module: Any, entry: Launch) -> Any:
        cuda = self._cuda
        function = self._call(cuda.cuModuleGetFunction, module, entry.function.encode())
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(cuda.cuFuncSetAttribute, function, limit, entry.shared_bytes)
        return function

    def bound(self, values: Values, stream: int) -> Callable[[], None]:
        parts, launches = b"", []
        for pack, select in self._parts:
            parts += pack(*select(values))
        # The driver copies the block before it returns.
        block = ctypes.c_char_p(parts)
        for grid, config, function in self._launches:
            launches.append((config(values[grid], stream), function, ctypes.addressof(block), 0))
        return partial(self._launch, launches, block)

    def _launch(self, launches: Sequence[tuple[Any, ...]], kept_alive: object) -> None:
        """Makes the launches, in the card's context.

        Asking which context is current costs a microsecond. The driver refuses a launch in the
        wrong one, so only then is it asked.
        """
        for arguments in launches:
            if self._driver_launch(*arguments)[0]:
                self._call(self._driver_launch, *arguments)


def _config(cuda: Any, entry: Launch, blocks: int, stream: int) -> Any:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = entry.threads, 1, 1
    config.sharedMemBytes, config.hStream = entry.shared_bytes, stream
    if entry.starts_early:
        early = cuda.CUlaunchAttribute()
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config


class _Draft(NamedTuple):
    """The driver's `arguments`, which point to the `numbers` and to the `encoded` map."""

    numbers: Any
    arguments: tuple[Any, ...]
    encoded: Any


class _MapEncoder:
    """Encodes one of a kernel's tensor maps, and keeps the results: each costs more than a launch.

    `encode` takes the fields that `select` gives: the address, the strides, and the extents.
    """

    def __init__(self, cuda: Any, call: Call, layout: TensorMap) -> None:
        self._cuda, self._call, self._layout, self._driver = cuda, call, layout, _encoder(cuda)
        extents = [x for x in layout.extents if isinstance(x, str)]
        self.select = itemgetter(layout.address, *layout.strides, *extents)
        self.encode = lru_cache(maxsize=1024)(self._encode)
        self._rank, self._drafts = len(layout.box), list[_Draft]()
        self._constants = [
            (self._rank + i, x) for i, x in enumerate(layout.extents) if x not in extents
        ]
        self._fill = struct.Struct(f"{2 * self._rank}q").pack_into

    def _encode(self, *numbers: Any) -> bytes:
        for place, extent in self._constants:
            numbers = *numbers[:place], extent, *numbers[place:]
        if 0 in numbers[self._rank :]:
            return _UNUSED_MAP
        # Other threads run during the call, so each takes a draft for itself.
        try:
            draft = self._drafts.pop()
        except IndexError:
            draft = self._new_draft()
        self._fill(draft.numbers, 0, *numbers)
        if self._driver.raw(*draft.arguments):
            self._call(self._driver.checked, *draft.arguments)
        encoded: bytes = draft.encoded.raw
        self._drafts.append(draft)
        return encoded

    def _new_draft(self) -> _Draft:
        cuda, layout, rank = self._cuda, self._layout, self._rank
        memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _MAP_ALIGNMENT)
        offset = -ctypes.addressof(memory) % _MAP_ALIGNMENT
        encoded = (ctypes.c_char * TENSOR_MAP_BYTES).from_buffer(memory, offset)
        kind = "TFLOAT32" if layout.rounds_to_tf32 else f"UINT{8 * layout.element_bytes}"
        choices = (
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.swizzle_bytes}B"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        numbers = (ctypes.c_int64 * (2 * rank))()
        arguments = (
            ctypes.byref(encoded),
            int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
            rank,
            ctypes.c_void_p.from_buffer(numbers),
            *(ctypes.byref(numbers, 8 * place) for place in (rank, 1)),
            *(struct.pack(f"{rank}I", *x) for x in (layout.box, [1] * rank)),
            *map(int, choices),
        )
        return _Draft(numbers, arguments, encoded)


class _Encoder(NamedTuple):
    """`raw` returns a status, and `checked` what cuda-bindings would."""

    raw: Callable[..., int]
    checked: Call


@cache
def _encoder(cuda: Any) -> _Encoder:
    """The driver's own encoder of tensor maps, since cuda-bindings aligns one to only 16 bytes."""
    address = checked(cuda.cuGetProcAddress, b"cuTensorMapEncodeTiled", _FIRST_WITH_MAPS, 0)
    encode = ctypes.CFUNCTYPE(ctypes.c_int)(address)

    def cuTensorMapEncodeTiled(*arguments: object) -> tuple[Any]:
        return (cuda.CUresult(encode(*arguments)),)

    return _Encoder(encode, cuTensorMapEncodeTiled)
