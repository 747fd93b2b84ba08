"""PyTorch's tensors. This module is imported only once a caller has passed one."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from gemmgen.arrays.array import CPU, Array, Device, Layout, alignment_of, parse_dtype
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, UnsupportedError

_TORCH_DTYPES = {dtype: getattr(torch, dtype) for dtype in DType}
_DTYPES = {torch_dtype: dtype for dtype, torch_dtype in _TORCH_DTYPES.items()}


class TorchLibrary:
    def view(self, name: str, array: torch.Tensor) -> Array:
        dtype = _DTYPES.get(array.dtype) or parse_dtype(name, array.dtype)
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, which this call would lose;"
                " detach it, or call under torch.no_grad()"
            )
        if array.layout != torch.strided or array.is_nested:
            raise ArgumentTypeError(f"{name} is a sparse or nested tensor; it must be dense")
        # The memory behind a lazily negated tensor holds the opposite values.
        is_negated = array.is_neg()
        if is_negated:
            array = array.resolve_neg()
        device = _device(array.device) or _refuse_device(name, array.device)
        address, size, shape = _address(name, array), dtype.size, tuple(array.shape)
        strides = tuple([stride * size for stride in array.stride()])
        layout = Layout(dtype, shape, strides, alignment_of(address))
        return Array(layout, address, device, self, array, not is_negated)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int
    ) -> torch.Tensor:
        with self._on(device, stream):
            return torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=_torch_device(device))

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> torch.Tensor:
        host = torch.from_numpy(values)
        if stream is None or device == CPU:
            return host.to(_torch_device(device))
        # A copy from pageable memory would wait for the stream.
        with self._on(device, stream):
            return host.pin_memory().to(_torch_device(device), non_blocking=True)

    def current_stream(self, device: Device) -> int:
        # torch.cuda.current_stream takes fifty times as long.
        return 0 if device == CPU else torch._C._cuda_getCurrentRawStream(device.ordinal)

    def note_write(self, array: torch.Tensor) -> None:
        # So that autograd notices if it had saved the old values.
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def _on(self, device: Device, stream: int) -> Any:
        """The allocator reuses freed memory in the order of the stream it was taken on."""
        if stream == self.current_stream(device):
            return nullcontext()
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(device.ordinal))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, device.ordinal))


def _address(name: str, tensor: torch.Tensor) -> int:
    """Wrappers, such as fake and distributed tensors, have elements and no memory."""
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if not address and tensor.numel():
        raise ArgumentTypeError(f"{name} is a {type(tensor).__name__} with no memory of its own")
    return address


@cache
def _device(device: torch.device) -> Device | None:
    if device.type == "cuda" and torch.version.cuda:
        return Device("cuda", device.index)
    return CPU if device.type == "cpu" else None


def _refuse_device(name: str, device: torch.device) -> Device:
    raise UnsupportedError(f"{name} is on {device}; kernels run on the CPU and on NVIDIA cards")


@cache
def _torch_device(device: Device) -> torch.device:
    return torch.device(str(device))
