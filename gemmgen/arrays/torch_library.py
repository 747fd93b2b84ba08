"""PyTorch's tensors. This module is imported only once a caller has passed one."""

from contextlib import nullcontext
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from gemmgen.arrays.array import CPU, Array, Device, Layout, alignment_of, parse_dtype
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS

_TORCH_DTYPES = {dtype: getattr(torch, dtype) for dtype in DType}


class TorchLibrary:
    def view(self, name: str, array: torch.Tensor) -> Array:
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, which this call would lose;"
                " detach it, or call under torch.no_grad()"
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
        with self._on(device, stream):
            return torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=_torch_device(device))

    def upload(self, values: np.ndarray, device: Device, stream: int | None) -> torch.Tensor:
        host = torch.from_numpy(values)
        if stream is None or device == CPU:
            return host.to(_torch_device(device))
        # A copy from pageable memory would wait for the stream.
        with self._on(device, stream):
            return host.pin_memory().to(_torch_device(device), non_blocking=True)

    def download(self, array: torch.Tensor) -> np.ndarray:
        return np.asarray(array.cpu())

    def current_stream(self, device: Device) -> int:
        # torch.cuda.current_stream takes fifty times as long.
        return 0 if device == CPU else torch._C._cuda_getCurrentRawStream(device.ordinal)

    def note_write(self, array: torch.Tensor) -> None:
        # So that autograd notices if it had saved the old values.
        torch.autograd.graph.increment_version(array)

    def _on(self, device: Device, stream: int) -> Any:
        """The allocator reuses freed memory in the order of the stream it was taken on."""
        if stream == self.current_stream(device):
            return nullcontext()
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(device.ordinal))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, device.ordinal))


def _not_dense(name: str, tensor: torch.Tensor) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{name} is a {type(tensor).__name__} with no dense memory of its own: it may be sparse,"
        " nested, fake or distributed"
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
    if device.type == "cuda":
        # ROCm's builds call their devices "cuda" too.
        return layout, Device("hip" if torch.version.hip else "cuda", device.index)
    if device.type != "cpu":
        raise UnsupportedError(f"{name} is on {device}; kernels run on the CPU and on CUDA or ROCm")
    return layout, CPU


@cache
def _torch_device(device: Device) -> torch.device:
    return torch.device("cuda", device.ordinal) if device.is_card else torch.device("cpu")
