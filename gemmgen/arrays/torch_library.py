"""PyTorch's tensors. This module is imported only once a caller has passed one."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gemmgen.arrays import torch_private
from gemmgen.arrays.array import (
    CPU,
    Allocator,
    Array,
    Device,
    Layout,
    Shortcuts,
    Watch,
    alignment_of,
    check_elements_aligned,
    parse_dtype,
)
from gemmgen.model.dtypes import OF_ARRAYS, DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS

_TORCH_DTYPES = {dtype: getattr(torch, dtype) for dtype in OF_ARRAYS}
_OPERATORS = "gemmgen.torch.gemm, gemm_ragged and grouped_mm keep it"


class TorchLibrary:
    def view(self, name: str, array: torch.Tensor) -> Array:
        if array.requires_grad and torch.is_grad_enabled():
            raise lost_gradient(name)
        if has_tangent(array):
            raise ArgumentError(
                f"{name} has a forward-mode gradient, which this call would lose; {_OPERATORS}"
            )
        if _is_being_traced():
            raise ArgumentError(
                f"{name} is being traced, and this call would be left out of the graph;"
                " gemmgen.torch.gemm, gemm_ragged and grouped_mm are recorded"
            )
        # The memory behind a lazily negated tensor holds the opposite values.
        if is_negated := array.is_neg():
            array = array.resolve_neg()
        try:
            address, shape, strides = array.data_ptr(), array.shape, array.stride()
        except RuntimeError:
            raise _not_dense(name, array) from None
        layout, device = _described(
            name, array.dtype, shape, strides, address % WIDEST_ACCESS, array.device
        )
        if array.is_nested or (not address and 0 not in shape):
            raise _not_dense(name, array)
        if array.is_conj():
            layout = layout._replace(conjugate=True)
        return Array(layout, address, device, self, array, not is_negated)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> torch.Tensor:
        with _on(device, stream):
            return torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=_torch_device(device))

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        current, allocate = _for_scratch(device)
        if current and stream != current():
            allocate = _allocator(DType.INT8, device, stream)
        memory = allocate((size,), (1,))
        return memory, memory.data_ptr()

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> torch.Tensor:
        host = torch.from_numpy(values)
        if stream is None or device == CPU:
            return host.to(_torch_device(device))
        # A copy from pageable memory would wait for the stream.
        with _on(device, stream):
            return host.pin_memory().to(_torch_device(device), non_blocking=True)

    def download(self, array: torch.Tensor) -> np.ndarray:
        return np.asarray(array.cpu())

    def current_stream(self, device: Device) -> int:
        return 0 if device == CPU else _stream_finder(device)()

    def note_writes(self, arrays: tuple[torch.Tensor, ...]) -> None:
        # So that autograd notices if it had saved the old values.
        torch.autograd.graph.increment_version(arrays)

    def watch(self, arrays: Sequence[torch.Tensor]) -> Watch:
        """Notices when `share_memory_`, `resize_`, `Module.to` or the like moves a tensor."""
        tensors = tuple({_lineage(x): x for x in arrays}.values())
        matches, address = _matcher(tensors), torch.Tensor.data_ptr
        addresses = [*map(address, tensors)]
        return Watch(lambda: [*map(address, tensors)] == addresses and matches(*tensors), tensors)

    def shortcuts(self) -> Shortcuts:
        bump = torch_private.version_bumper(self.note_writes)
        return Shortcuts(torch.Tensor.stride, True, torch.Tensor.data_ptr, bump)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool]:
        """Dynamo's guard. It aborts the process on a nested tensor, so read shapes first."""
        return _matcher(arrays, has_fixed_sizes=False)

    def stream_finder(self, device: Device) -> Callable[[], int]:
        return _stream_finder(device)

    def allocator(self, dtype: DType, device: Device, stream: int | None) -> Allocator:
        return _allocator(dtype, device, stream)


@lru_cache(maxsize=256)
def _allocator(dtype: DType, device: Device, stream: int | None) -> Allocator:
    kind, place = _TORCH_DTYPES[dtype], _torch_device(device)

    def empty(shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        with _on(device, stream):
            return torch.empty_strided(shape, strides, dtype=kind, device=place)

    if device == CPU:
        return partial(torch.empty_strided, dtype=kind, device=place)
    given = None if stream is None else _wrapped(stream, device)
    return torch_private.allocator(device.ordinal, kind, given, empty)


@cache
def _for_scratch(device: Device) -> tuple[Callable[[], int] | None, Allocator]:
    return None if device == CPU else _stream_finder(device), _allocator(DType.INT8, device, None)


def _on(device: Device, stream: int | None) -> Any:
    """A context that makes the stream current, since the allocator keeps memory by stream."""
    if stream is None or device == CPU or stream == _stream_finder(device)():
        return nullcontext()
    return torch.cuda.stream(_wrapped(stream, device))


def _wrapped(stream: int, device: Device) -> Any:
    if stream == 0:
        return torch.cuda.default_stream(device.ordinal)
    return torch.cuda.ExternalStream(stream, device.ordinal)


def _lineage(tensor: torch.Tensor) -> object:
    """A key that the views of one tensor share.

    Views of one tensor move together, and share its gradient and its version. So one stands for
    them all, and a table of a million slices costs a call no more than a table of one.
    """
    base = torch_private.base_of(tensor)
    # Inference mode keeps no record of a view's base.
    if base is None and not (tensor.is_inference() and type(tensor) is torch.Tensor):
        return id(tensor)
    return id(base), tensor.untyped_storage().data_ptr(), tensor.requires_grad


def _matcher(tensors: Sequence[torch.Tensor], has_fixed_sizes: bool = True) -> Callable[..., bool]:
    guard = torch_private.guard(tensors, has_fixed_sizes)
    if guard is None:
        return lambda *others: False
    if any(x.requires_grad for x in tensors):
        return lambda *others: not torch.is_grad_enabled() and guard(*others)
    return guard


def lost_gradient(name: str) -> ArgumentError:
    return ArgumentError(f"{name} requires a gradient, which this call would lose; {_OPERATORS}")


def has_tangent(tensor: torch.Tensor) -> bool:
    if not torch_private.may_have_tangents():
        return False
    try:
        return forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:
        return False  # A dispatch mode runs its operators below autograd, where none can be seen.


def _is_being_traced() -> bool:
    """Whether `torch.jit.trace`, `make_fx` or anything built on that is recording."""
    if torch.jit.is_tracing():
        return True
    if not torch_private.may_have_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


@cache
def _stream_finder(device: Device) -> Callable[[], int]:
    return torch_private.stream_finder(
        device.ordinal, lambda: torch.cuda.current_stream(device.ordinal).cuda_stream
    )


def _not_dense(name: str, tensor: torch.Tensor) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{name} is a {type(tensor).__name__} with no dense memory of its own: it may be sparse,"
        " nested, fake, distributed or inside a torch.func transform"
    )


@lru_cache(maxsize=1024)
def _described(
    name: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    misalignment: int,
    device: torch.device,
) -> tuple[Layout, Device]:
    element = parse_dtype(name, dtype)
    in_bytes = tuple(stride * element.size for stride in strides)
    layout = Layout(element, tuple(shape), in_bytes, alignment_of(misalignment))
    if (place := device_of(name, device)).is_card:
        check_elements_aligned(name, layout)
    return layout, place


def device_of(name: str, device: torch.device) -> Device:
    if device.type == "cuda":
        # ROCm's builds call their devices "cuda" too.
        return Device("hip" if torch.version.hip else "cuda", device.index)
    if device.type != "cpu":
        raise UnsupportedError(f"{name} is on {device}; kernels run on the CPU and on CUDA or ROCm")
    return CPU


@cache
def _torch_device(device: Device) -> torch.device:
    return torch.device("cuda", device.ordinal) if device.is_card else torch.device("cpu")
