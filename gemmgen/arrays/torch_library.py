"""PyTorch's tensors. This module is imported only once a caller has passed one."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gemmgen.arrays.array import (
    CPU,
    Array,
    Device,
    Layout,
    Shortcuts,
    alignment_of,
    packed_strides,
    parse_dtype,
)
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from gemmgen.model.problem import WIDEST_ACCESS

_TORCH_DTYPES = {dtype: getattr(torch, dtype) for dtype in DType}


class TorchLibrary:
    def view(self, name: str, array: torch.Tensor) -> Array:
        if array.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, which this call would lose;"
                " gemmgen.torch.gemm, gemm_ragged and grouped_mm keep it"
            )
        check_no_tangent(name, array)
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

    def scratch(self, size: int, device: Device, stream: int) -> tuple[object, int]:
        memory = self.empty((size,), DType.INT8, device, stream)
        return memory, memory.data_ptr()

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

    def shortcuts(self, arrays: Sequence[Any]) -> Shortcuts:
        """Dynamo's guards compare all else that `view` reads, and refuse a tensor given twice."""
        guard, needs_gradient = _guard(arrays), any(x.requires_grad for x in arrays)
        if len({*map(id, arrays)}) < len(arrays):
            guard = partial(_all_pass, [_guard([x]) for x in arrays])

        def matches(*tensors: torch.Tensor) -> bool:
            if forward_ad._current_level >= 0 or (needs_gradient and torch.is_grad_enabled()):
                return False
            return guard(*tensors)

        return Shortcuts(matches, torch.Tensor.data_ptr, torch._C._increment_version)

    def stream_finder(self, device: Device) -> Callable[[], int]:
        return partial(torch._C._cuda_getCurrentRawStream, device.ordinal)

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Callable[[], Any]:
        kind, strides = _TORCH_DTYPES[dtype], packed_strides(shape, 1)
        anywhere = partial(torch.empty, shape, dtype=kind, device=_torch_device(device))
        if device == CPU:
            return anywhere
        # Inductor's takes half as long, but only on the current device.
        here = partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, kind)
        current, ordinal = torch._C._cuda_getDevice, device.ordinal
        return lambda: here() if current() == ordinal else anywhere()

    def _on(self, device: Device, stream: int) -> Any:
        """The allocator reuses freed memory in the order of the stream it was taken on."""
        if stream == self.current_stream(device):
            return nullcontext()
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(device.ordinal))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, device.ordinal))


def check_no_tangent(name: str, tensor: torch.Tensor) -> None:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(f"{name} has a forward-mode gradient, which gemmgen would lose")


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    guards = torch._C._dynamo.guards.TensorGuards
    check: Callable[..., bool] = guards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check


def _all_pass(guards: Sequence[Callable[..., bool]], *tensors: torch.Tensor) -> bool:
    return all(map(operator.call, guards, tensors))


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
