"""A kernel as the CUDA driver holds it, and its launch on the caller's stream."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any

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
        self._functions = [(entry, self._function(module, entry)) for entry in interface.launches]
        self._packer = FieldPacker(interface.fields)
        self._encoders = [_MapEncoder(cuda, call, x) for x in interface.tensor_maps]

    def _function(self, module: Any, entry: Launch) -> Any:
        cuda = self._cuda
        function = self._call(cuda.cuModuleGetFunction, module, entry.function.encode())
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(cuda.cuFuncSetAttribute, function, limit, entry.shared_bytes)
        return function

    def bound(self, values: Values, stream: int) -> Callable[[], None]:
        maps = [encoder.encode(values) for encoder in self._encoders]
        # The driver copies the block before it returns.
        block = ctypes.c_char_p(b"".join([*maps, self._packer.pack(values)]))
        launches = [
            (
                _config(self._cuda, entry, values[entry.grid], stream),
                function,
                ctypes.addressof(block),
                0,
            )
            for entry, function in self._functions
        ]
        return partial(self._launch, self._cuda.cuLaunchKernelEx, launches, block)

    def _launch(
        self, launch: Call, launches: Sequence[tuple[Any, ...]], kept_alive: object
    ) -> None:
        """Asking which context is current costs a microsecond. The driver refuses a launch in
        the wrong one, so only then is it asked."""
        for arguments in launches:
            if launch(*arguments)[0]:
                self._call(launch, *arguments)


@lru_cache(maxsize=1024)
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


class _MapEncoder:
    """Encoding costs more than a launch, and the same operands come back, so maps are kept."""

    def __init__(self, cuda: Any, call: Call, tensor_map: TensorMap) -> None:
        self._cuda, self._call, self._map = cuda, call, tensor_map
        inputs = tensor_map.address, *tensor_map.extents, *tensor_map.strides
        self._names = [name for name in inputs if isinstance(name, str)]
        self._inputs = itemgetter(*self._names)
        self._encoded = lru_cache(maxsize=1024)(self._encode)

    def encode(self, values: Values) -> bytes:
        return self._encoded(self._inputs(values))

    def _encode(self, inputs: tuple[int, ...]) -> bytes:
        cuda, layout = self._cuda, self._map
        values = dict(zip(self._names, inputs, strict=True))
        extents = [values[x] if isinstance(x, str) else x for x in layout.extents]
        if not all(extents):
            return _UNUSED_MAP
        rank, strides = len(layout.box), [values[stride] for stride in layout.strides]
        memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + _MAP_ALIGNMENT)
        address = -(-ctypes.addressof(memory) // _MAP_ALIGNMENT) * _MAP_ALIGNMENT
        self._call(
            _encoder(cuda),
            ctypes.c_void_p(address),
            getattr(
                cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * layout.element_bytes}"
            ),
            rank,
            ctypes.c_void_p(values[layout.address]),
            (ctypes.c_uint64 * rank)(*extents),
            (ctypes.c_uint64 * rank)(*strides),
            (ctypes.c_uint32 * rank)(*layout.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.swizzle_bytes}B"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(address, TENSOR_MAP_BYTES)


@cache
def _encoder(cuda: Any) -> Call:
    """The driver's own function. cuda-bindings gives it memory that is aligned to only 16 bytes."""
    address = checked(cuda.cuGetProcAddress, b"cuTensorMapEncodeTiled", _FIRST_WITH_MAPS, 0)
    encode = ctypes.CFUNCTYPE(ctypes.c_int)(address)

    def cuTensorMapEncodeTiled(*arguments: object) -> tuple[Any]:
        return (cuda.CUresult(encode(*arguments)),)

    return cuTensorMapEncodeTiled
