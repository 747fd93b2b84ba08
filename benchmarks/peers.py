"""What users would run in gemmgen's place."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import cublas
from benchmarks.cpu_libraries import NotOfferedError, libxsmm_call, mkl_call
from benchmarks.workload import Workload

Peers = dict[str, Callable[[], torch.Tensor | list[torch.Tensor] | None]]
"""A peer writes the workload's outputs, or returns them."""
_TRITON_TYPES = ("float16", "bfloat16", "float32")


@contextmanager
def or_left_out(peer: str) -> Iterator[None]:
    """Whatever a peer raises is reported, and the run goes on without it."""
    try:
        yield
    except Exception as error:
        print(f"{peer} is left out: {type(error).__name__}: {error}", file=sys.stderr)


def gpu_peers(work: Workload) -> Peers:
    if work.row.mode == "strided":
        return {"torch.bmm": partial(_each, torch.bmm, work.parts)}
    peers: Peers
    if torch.version.hip:
        # PyTorch has no pointer arrays, so it gets the strided batch that those came from.
        peers = {"torch.matmul": partial(_each, torch.matmul, work.batches)}
    elif work.row.mode == "array":
        peers = {"cublasGemmBatchedEx": cublas.batched(work.parts)}
    else:
        peers = {"cublasGemmGroupedBatchedEx": cublas.grouped(work.parts)}
    if work.whole and work.row.mode == "ragged":
        peers["torch._grouped_mm"] = partial(torch._grouped_mm, *work.whole[:2], offs=work.offsets)
    return peers


def triton_peers(work: Workload) -> Peers:
    """Inductor has a template for strided batches of these types that fit a grid's axis."""
    row = work.row
    if (
        row.mode != "strided"
        or row.batch_last
        or row.dtype not in _TRITON_TYPES
        or row.batch >= 2**16
    ):
        return {}
    # After a few shapes, Dynamo would stop compiling.
    torch.compiler.reset()
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(lambda a, b: torch.bmm(a, b), dynamic=False, options=options)
    return {"Triton": partial(compiled, *work.parts[0][:2])}


def cpu_peers(work: Workload) -> Peers:
    """Each gets the strided batch that a pointer array came from."""
    arrays = [(a.numpy(), b.numpy(), d.numpy()) for a, b, d in work.batches]
    peers: dict[str, Any] = {}
    for name, make in (("libxsmm", libxsmm_call), ("MKL", mkl_call)):
        with suppress(NotOfferedError):
            peers[name] = make(arrays)
    return peers | {
        "numpy.matmul": partial(_each, np.matmul, arrays),
        "torch.matmul": partial(_each, torch.matmul, work.batches),
    }


def _each(multiply: Callable[..., Any], parts: Sequence[Sequence[Any]]) -> None:
    for a, b, d in parts:
        multiply(a, b, out=d)
