"""The peers of the quantized rows. Each gets its own padding and layout of scales beforehand."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from benchmarks.formats import BLOCK
from benchmarks.peers import Peers, or_left_out
from benchmarks.quantized import QuantizedWorkload

Peer = Callable[[], Any]
# DeepGEMM's masked form is tuned for the most rows that a group is expected to have.
_ABOVE_THE_MEAN = 1.2


def quantized_peers(work: QuantizedWorkload) -> Peers:
    peers: Peers = {f"gemmgen, expanded to {work.row.dtype}": work.expanded_call()}
    if work.row.quantized != "block-fp8" or not work.out.is_cuda:
        return peers
    for name, make in _block_fp8_peers(is_ragged=work.offsets is not None).items():
        with or_left_out(f"{work.row.name}: {name}"):
            peers[name] = make(work)
    return peers


def _block_fp8_peers(is_ragged: bool) -> dict[str, Callable[[QuantizedWorkload], Peer]]:
    grouped = {"DeepGEMM, contiguous": _contiguous, "DeepGEMM, masked": _masked}
    forms = grouped if is_ragged else {"DeepGEMM": _dense}
    pytorchs = "a loop of torch._scaled_mm" if is_ragged else "torch._scaled_mm"
    return {**(forms if find_spec("deep_gemm") else {}), pytorchs: _scaled_mm}


class _Padded:
    """The tokens and an output, with `lengths` rows for each group."""

    def __init__(self, work: QuantizedWorkload, lengths: list[int]) -> None:
        starts = zip(accumulate([0, *lengths]), work.sizes, strict=False)
        self._places = torch.cat([torch.arange(x, x + y) for x, y in starts]).to(work.out.device)
        self.lengths, tokens = lengths, work.tokens
        self.values = self.spread(tokens.values.view(torch.uint8)).view(tokens.values.dtype)
        self.scales, self.out = self.spread(tokens.scales), self.spread(torch.zeros_like(work.out))

    def spread(self, rows: Tensor, fill: int = 0) -> Tensor:
        padded = rows.new_full((sum(self.lengths), *rows.shape[1:]), fill)
        return padded.index_copy_(0, self._places, rows)

    def rows(self) -> Tensor:
        return self.out[self._places]

    def peer(self, *calls: Peer) -> Peer:
        def run() -> Callable[[], Tensor]:
            for call in calls:
                call()
            return self.rows

        return run


def _rounded_up(sizes: list[int], step: int) -> list[int]:
    return [-(-x // step) * step for x in sizes]


def _dense(work: QuantizedWorkload) -> Peer:
    deep_gemm = import_module("deep_gemm")
    a = work.tokens.values, deep_gemm.get_mn_major_tma_aligned_tensor(work.tokens.scales)
    return partial(deep_gemm.fp8_gemm_nt, a, work.weights.parts[:2], work.out)


def _contiguous(work: QuantizedWorkload) -> Peer:
    deep_gemm = import_module("deep_gemm")
    step = deep_gemm.get_mk_alignment_for_contiguous_layout()
    padded = _Padded(work, _rounded_up(work.sizes, step))
    groups = torch.repeat_interleave(torch.tensor(work.sizes)).to(work.out.device, torch.int32)
    a = padded.values, deep_gemm.get_mn_major_tma_aligned_tensor(padded.scales)
    given = a, work.weights.parts[:2], padded.out, padded.spread(groups, fill=-1)
    return padded.peer(partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, *given))


def _masked(work: QuantizedWorkload) -> Peer:
    deep_gemm, groups = import_module("deep_gemm"), len(work.sizes)
    padded = _Padded(work, [max(_rounded_up(work.sizes, BLOCK))] * groups)
    values, scales, out = (
        x.view(groups, -1, x.shape[1]) for x in (padded.values, padded.scales, padded.out)
    )
    counts = torch.tensor(work.sizes, dtype=torch.int32, device=out.device)
    a = values, deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    given = a, work.weights.parts[:2], out, counts, int(_ABOVE_THE_MEAN * work.row.m / groups)
    return padded.peer(partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, *given))


def _scaled_mm(work: QuantizedWorkload) -> Peer:
    padded, calls = _Padded(work, _rounded_up(work.sizes, BLOCK)), []
    pieces = (x.split(padded.lengths) for x in (padded.values, padded.scales, padded.out))
    for (_, b, _), values, scales, out in zip(work.parts, *pieces, strict=True):
        if len(values):
            given = values, b.values.T, scales.T.contiguous().T, b.scales.T
            calls.append(partial(torch._scaled_mm, *given, out_dtype=out.dtype, out=out))
    return padded.peer(*calls)
