"""Contractions beside the libraries' einsums, and block-sparse products beside PyTorch's way."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

import gemmgen
from benchmarks.everyday import group_sizes
from benchmarks.measure import WrongResultError, compiling_processes
from benchmarks.timing import Call, median_seconds

_FEWER_ON_THE_CPU = 10
_ROUNDINGS = 16


class Work(NamedTuple):
    """Each peer's result is within `tolerance` of gemmgen's, relative to its largest element."""

    ours: "partial[Any]"
    peers: dict[str, Call]
    tolerance: float


class Contraction(msgspec.Struct, frozen=True):
    name: str
    subscripts: str
    dtype: str
    gpu: str
    cpu: str

    def operands(self, device: str) -> list[Tensor]:
        given = (x.split("=") for x in (self.cpu if device == "cpu" else self.gpu).split())
        sizes = {letter: int(size) for letters, size in given for letter in letters}
        terms = self.subscripts.partition("->")[0].split(",")
        return [_random([sizes[x] for x in term], self.dtype, device) for term in terms]

    def work(self, device: str) -> Work:
        operands = self.operands(device)
        peers: dict[str, Call] = {"torch.einsum": partial(torch.einsum, self.subscripts, *operands)}
        given: list[Any] = [x.numpy() for x in operands] if device == "cpu" else operands
        with suppress(ImportError):
            library = np if device == "cpu" else import_module("cupy")
            arrays = map(library.from_dlpack, given)
            call = partial(library.einsum, self.subscripts, *arrays, optimize=True)
            peers[f"{library.__name__}.einsum"] = call
        ours = partial(gemmgen.einsum, self.subscripts, *given)
        return Work(ours, peers, _tolerance(operands[0]))


class BlockSparse(msgspec.Struct, frozen=True):
    name: str
    side: int
    dtype: str
    products: int
    segments: int
    blocks: int
    skew: float = 0

    def work(self, device: str) -> Work:
        products, segments, blocks = (
            x // (_FEWER_ON_THE_CPU if device == "cpu" else 1)
            for x in (self.products, self.segments, self.blocks)
        )
        a, b = (_random([blocks, self.side, self.side], self.dtype, device) for _ in "ab")
        i, j = torch.randint(blocks, (2, products), device=device)
        lengths = torch.tensor(group_sizes(products, segments, self.skew), device=device)
        owners, ends = torch.repeat_interleave(lengths), lengths.cumsum(0)
        wide = torch.promote_types(a.dtype, torch.float32)

        def peer() -> Tensor:
            sums = a.new_zeros((segments, self.side, self.side), dtype=wide)
            return sums.index_add_(0, owners, torch.bmm(a[i], b[j]).to(wide)).to(a.dtype)

        ours = partial(gemmgen.gemm, gemmgen.take(a, i), gemmgen.take(b, j), segments=ends)
        return Work(ours, {"picking, torch.bmm and index_add": peer}, _tolerance(a))


Case = Contraction | BlockSparse


class _Cases(msgspec.Struct):
    contractions: list[Contraction]
    block_sparse: list[BlockSparse]


def families() -> dict[str, Sequence[Case]]:
    cases = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_Cases)
    return {"contractions": cases.contractions, "block-sparse": cases.block_sparse}


def compile_ahead(cases: Sequence[Case], device: str) -> None:
    with compiling_processes(len(cases)) as each:
        each(call_once, [(x, device) for x in cases])


def call_once(case: Case, device: str) -> None:
    case.work(device).ours()


def timed(case: Case, device: str, rounds: int) -> dict[str, float]:
    """Seconds, with gemmgen's first. It must agree with each peer, and give the same bits twice."""
    torch.manual_seed(0)
    ours, peers, tolerance = case.work(device)
    result = _as_tensor(ours())
    if not torch.equal(result, _as_tensor(ours())):
        raise WrongResultError("two runs differ")
    for name, call in peers.items():
        if not (result - _as_tensor(call())).abs().max() <= tolerance * result.abs().max():
            raise WrongResultError(f"the result differs from that of {name}")
    return median_seconds({"gemmgen": ours} | peers, device, rounds)


def _random(shape: Sequence[int], dtype: str, device: str) -> Tensor:
    """The libraries have no fast float16 on the CPU."""
    dtype = "float32" if (dtype, device) == ("float16", "cpu") else dtype
    return torch.randn(shape, dtype=getattr(torch, dtype), device=device)


def _tolerance(factor: Tensor) -> float:
    sums = torch.finfo(torch.promote_types(factor.dtype, torch.float32)).eps
    return float(max(2 * torch.finfo(factor.dtype).eps, _ROUNDINGS**2 * sums))


def _as_tensor(result: Any) -> Tensor:
    return torch.from_dlpack(result)
