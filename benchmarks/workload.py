"""A row's operands, as PyTorch tensors on the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np
import torch

import gemmgen
from benchmarks.suite import Row

Triple = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_OF_A_TYPICAL_SUM = 1 / 16


@dataclass
class Workload:
    """`parts` are the (a, b, d) of each problem; a strided row has one part, the whole batch.

    `whole` is the tensors that the parts are views of, where there are such.
    """

    row: Row
    parts: list[Triple]
    whole: Triple | None = None
    offsets: torch.Tensor | None = None

    @property
    def batches(self) -> list[Triple]:
        """The same work as `parts`, in as few pieces as matmul can take."""
        return [self.whole] if self.whole and self.offsets is None else self.parts

    @property
    def flop(self) -> int:
        for_each = 8 if self.parts[0][0].is_complex() else 2
        return sum(for_each * prod((*d.shape[:-1], *b.shape[-2:])) for _, b, d in self.batches)

    @property
    def outputs(self) -> list[torch.Tensor]:
        return [d for *_, d in ([self.whole] if self.whole else self.parts)]

    @property
    def least_bytes(self) -> int:
        moved = (part for part in self.batches if part[2].numel())
        return sum(distinct(x).numel() * x.element_size() for part in moved for x in part)

    def gemmgen_call(self) -> partial[Any]:
        """Tables are built beforehand, and groups are given by address, as cuBLAS's are."""
        if self.whole and self.row.mode == "strided":
            a, b, d = self.whole
            return partial(gemmgen.gemm, a, b, out=d)
        if self.whole and self.row.mode == "ragged":
            a, b, d = self.whole
            return partial(gemmgen.gemm_ragged, a, b, self.offsets, out=d)
        by_address = partial(addresses_of, sizes_on_device=self.row.sizes_on_device)
        table = by_address if self.row.mode == "grouped" else gemmgen.Pointers.of
        a, b, d = map(table, zip(*self.parts, strict=True))
        function = gemmgen.gemm_array if self.row.mode == "array" else gemmgen.gemm_grouped
        return partial(function, a, b, out=d)

    def poison_outputs(self) -> None:
        for d in self.outputs:
            d.fill_(-(2**31) if d.dtype == torch.int32 else float("nan"))

    def keep(self, returned: object) -> None:
        """Copies in what a contender made, if it did not write the outputs itself."""
        made = [returned] if isinstance(returned, torch.Tensor) else returned
        if isinstance(made, list):
            for d, x in zip(self.outputs, made, strict=True):
                d.copy_(x)

    def error(self) -> float | None:
        """The outputs' distance from the float64 product, or None if any element is further from
        it than rounding allows."""
        verdicts, squares = [], []
        for number, part in enumerate(self.batches):
            expected, bound = self.reference(number, part)
            distances = (part[2] - expected).abs()
            if part[2].dtype == torch.float16:
                # A result that may pass the largest float16 is rightly infinite.
                overflows = (expected.abs() + bound) * part[2].sign() * expected.sign()
                distances[part[2].isinf() & (overflows > torch.finfo(torch.float16).max)] = 0
            verdicts.append((distances <= bound).all())
            squares.append(distances.square_().sum())
        return float(torch.stack(squares).sum().sqrt()) if torch.stack(verdicts).all() else None

    def reference(self, number: int, part: Triple) -> tuple[torch.Tensor, torch.Tensor]:
        return reference(*part)


def build(row: Row, device: str) -> Workload:
    torch.manual_seed(0)
    random = np.random.default_rng(0)

    def normal(*shape: int, transposed: bool = False, pitch: int = 0) -> torch.Tensor:
        *batch, rows, columns = shape
        if transposed:
            return normal(*batch, columns, rows, pitch=pitch).mT
        if row.batch_last:
            stored = rows, columns, *batch
            return torch.randn(stored, dtype=getattr(torch, row.dtype), device=device).movedim(
                -1, 0
            )
        stored = *batch, rows, max(pitch, columns)
        return torch.randn(stored, dtype=getattr(torch, row.dtype), device=device)[..., :columns]

    left, right = (partial(normal, transposed=letter == "T") for letter in row.layout)
    count, m, n, k = row.batch, row.m, row.n, row.k
    if row.mode == "grouped":
        shapes = [[m, n, k]] * count
        if row.sizes:
            low, high, step = row.sizes
            shapes = (random.integers(low // step, high // step + 1, (count, 3)) * step).tolist()
        parts = [
            (left(m, k, pitch=pitch), right(k, n, pitch=pitch), normal(m, n, pitch=pitch))
            for (m, n, k), pitch in zip(shapes, row.pitches or [0] * count, strict=True)
        ]
        return Workload(row, parts)
    if row.mode == "ragged":
        weights = random.random(count) + 0.2
        sizes = random.multinomial(getattr(row, row.split), weights / weights.sum()).tolist()
        if row.split == "m":
            a, b, d = left(m, k), right(count, k, n), normal(m, n)
            pieces = a.split(sizes), b.unbind(), d.split(sizes)
        else:
            a, b, d = left(m, k), right(k, n), normal(count, m, n)
            pieces = a.split(sizes, dim=1), b.split(sizes), d.unbind()
        offsets = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=device)
        return Workload(row, list(zip(*pieces, strict=True)), (a, b, d), offsets)
    a, b, d = whole = left(count, m, k), right(count, k, n), normal(count, m, n)
    if row.mode == "array":
        return Workload(row, [(a[i], b[i], d[i]) for i in random.permutation(count)], whole)
    return Workload(row, [whole], whole)


def router_logits(tokens: int, experts: int, device: str) -> torch.Tensor:
    """Each expert has a popularity of its own, so groups are uneven."""
    torch.manual_seed(tokens + experts)
    return torch.randn(tokens, experts, device=device) + torch.randn(experts, device=device) / 4


def addresses_of(
    matrices: Sequence[torch.Tensor], sizes_on_device: bool = False
) -> gemmgen.Pointers:
    """A table of raw addresses, with true promises."""
    rows = np.array([[x.data_ptr(), *x.shape, *x.stride()] for x in matrices]).T.copy()
    on_device = torch.from_numpy(rows).to(matrices[0].device)
    m, n, *strides = (on_device if sizes_on_device else rows)[1:]
    # The kernel must know which stride is 1.
    is_unit = (rows[3:] == 1).all(axis=1)
    strides = [1 if unit else x for unit, x in zip(is_unit, strides, strict=True)]
    pitches = rows[3:][~is_unit].ravel() * matrices[0].element_size()
    return gemmgen.Pointers(
        on_device[0],
        matrices[0].dtype,
        (m, n),
        strides,
        alignment=gcd(16, *rows[0], *pitches),
        max_shape=rows[1:3].max(axis=1),
    )


def distinct(x: torch.Tensor) -> torch.Tensor:
    """The view with one matrix along each batch axis that only repeats it."""
    return x[tuple(slice(None if step else 1) for step in x.stride()[:-2])]


def reference(
    a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, further: float = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The product in float64, and the most that rounding can move each element of d from it.

    Each term may be off by a `further` share. The worst case of a long sum would admit any result,
    so the bound stops at a small part of a typical sum of random terms.
    """
    wide = torch.complex128 if a.is_complex() else torch.float64
    output, sums = torch.finfo(d.dtype), torch.finfo(torch.promote_types(d.dtype, torch.float32))
    a, b, k = distinct(a).to(wide), distinct(b).to(wide), a.shape[-1]
    # Unlike matmul, it never copies a factor that is broadcast.
    multiply = partial(torch.einsum, "...mk,...kn->...mn")
    expected = multiply(a, b)
    share = min((k + 4) * sums.eps + further, _OF_A_TYPICAL_SUM / max(k, 1) ** 0.5)
    bound = multiply(a.abs(), b.abs()).mul_(share)
    bound += output.eps * (expected.abs() + output.tiny)
    return expected, bound
