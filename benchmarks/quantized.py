"""The rows whose weights are quantized. With block fp8, the tokens are too."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

import gemmgen
from benchmarks.formats import BLOCK, expanded, part, random_weights, stored_bytes
from benchmarks.fused import FP8_SUMS_ERROR
from benchmarks.suite import Row
from benchmarks.workload import Triple, Workload, reference, router_logits

# A kernel may round each weight to the tokens' type.
_WIDENING_ERROR = 2**-8
# A lone matrix of 4-bit weights is expanded so many rows at a time.
_ROWS_IN_A_PART = 1024


@dataclass(kw_only=True)
class QuantizedWorkload(Workload):
    """`weights` are (n, k), or a stack. So is each part's b, as a Quantized with k last."""

    tokens: Any
    weights: gemmgen.Quantized
    out: Tensor
    sizes: list[int]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.out]

    @property
    def flop(self) -> int:
        return 2 * self.row.m * self.row.n * self.row.k

    @property
    def least_bytes(self) -> int:
        weights = sum(stored_bytes(b) for _, b, d in self.parts if d.numel())
        return weights + stored_bytes(self.tokens) + stored_bytes(self.out)

    def gemmgen_call(self) -> partial[Any]:
        return self._call(self.tokens, self.weights)

    def expanded_call(self) -> partial[Any]:
        """The same product, on factors of the output's type."""
        dtype = self.out.dtype
        weights = torch.cat([expanded(b, dtype) for _, b, _ in self.parts])
        return self._call(expanded(self.tokens, dtype), weights.view(self.weights.shape))

    def keep(self, returned: object) -> None:
        """A peer with a padded output returns what finds the rows in it, which is not timed."""
        super().keep(returned() if callable(returned) else returned)

    def reference(self, number: int, part: Triple) -> tuple[Tensor, Tensor]:
        a, b = (expanded(x, torch.float64) for x in part[:2])
        return reference(a, b.T, part[2], FP8_SUMS_ERROR + _WIDENING_ERROR)

    def _call(self, tokens: Any, weights: Any) -> partial[Any]:
        if self.offsets is None:
            return partial(gemmgen.gemm, tokens, weights.mT, out=self.out)
        return partial(gemmgen.gemm_ragged, tokens, weights.mT, self.offsets, out=self.out)


def build(row: Row, device: str) -> QuantizedWorkload:
    assert row.quantized
    sizes, offsets, dtype = [row.m], None, getattr(torch, row.dtype)
    if is_ragged := row.mode == "ragged":
        ids = router_logits(row.m // row.top, row.batch, device).topk(row.top).indices
        sizes = ids.flatten().bincount(minlength=row.batch).tolist()
        offsets = torch.tensor([*accumulate(sizes)], dtype=torch.int32, device=device)
    torch.manual_seed(0)
    weights = random_weights(row.quantized, (*[row.batch] * is_ragged, row.n, row.k), device)
    tokens, out = (torch.randn(row.m, x, dtype=dtype, device=device) for x in (row.k, row.n))
    if row.quantized == "block-fp8":
        tokens = gemmgen.quantize(tokens, (1, BLOCK))
    if is_ragged:
        groups = enumerate(slice(*x) for x in pairwise([0, *accumulate(sizes)]))
        parts = [(part(tokens, rows), part(weights, i), out[rows]) for i, rows in groups]
    elif row.quantized == "block-fp8":
        parts = [(tokens, weights, out)]
    else:
        runs = (slice(x, x + _ROWS_IN_A_PART) for x in range(0, row.n, _ROWS_IN_A_PART))
        parts = [(tokens, part(weights, x), out[:, x]) for x in runs]
    return QuantizedWorkload(
        row, parts, offsets=offsets, tokens=tokens, weights=weights, out=out, sizes=sizes
    )
