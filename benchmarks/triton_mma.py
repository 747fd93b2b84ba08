"""A plain Triton kernel on mma.sync, the instruction that the staged family uses."""

import os
from functools import partial

# Without this, Triton takes wgmma on Hopper.
os.environ["DISABLE_MMA_V3"] = "1"

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers import Peers
from benchmarks.workload import Workload

# A tile's rows, columns and bytes along k, then its stages and warps.
_TILES = (128, 128, 128, 3, 4), (128, 256, 128, 3, 8)
_BAND = 8


# Triton gives annotations a meaning of its own.
@triton.jit  # type: ignore[untyped-decorator]
def _product(  # type: ignore[no-untyped-def]
    a, b, d, m, n, k, a_p, a_m, a_k, b_p, b_k, b_n, d_p, d_m,
    height: tl.constexpr, width: tl.constexpr, depth: tl.constexpr, band: tl.constexpr,
):  # fmt: skip
    tile, problem = tl.program_id(0), tl.program_id(1).to(tl.int64)
    top = tile // (band * (n // width)) * band
    rows_in_band, within = min(m // height - top, band), tile % (band * (n // width))
    rows = (top + within % rows_in_band) * height + tl.arange(0, height)[:, None]
    columns = within // rows_in_band * width + tl.arange(0, width)[None, :]
    left = a + problem * a_p + rows * a_m + tl.arange(0, depth)[None, :] * a_k
    right = b + problem * b_p + tl.arange(0, depth)[:, None] * b_k + columns * b_n
    sums = tl.zeros((height, width), tl.int32 if d.dtype.element_ty == tl.int32 else tl.float32)
    for _ in range(k // depth):
        sums = tl.dot(tl.load(left), tl.load(right), sums, out_dtype=sums.dtype)
        left += depth * a_k
        right += depth * b_k
    tl.store(d + problem * d_p + rows * d_m + columns, sums.to(d.dtype.element_ty))


def mma_peers(work: Workload) -> Peers:
    """It has no masks, so it takes only strided batches of whole tiles. float32 is TF32."""
    row = work.row
    is_on_tensor_cores = row.dtype in ("float16", "bfloat16", "int8") or "tf32" in row.steps
    if row.mode != "strided" or row.quantized or row.fused or not is_on_tensor_cores:
        return {}
    a, b, d = (x if x.dim() == 3 else x[None] for x in work.parts[0])
    sizes = *d.shape[1:], a.shape[2] * a.element_size()
    return {
        "Triton {}x{}".format(*tile): partial(_launch, a, b, d, *tile)
        for tile in _TILES
        if not any(size % side for size, side in zip(sizes, tile, strict=False))
    }


def _launch(
    a: Tensor, b: Tensor, d: Tensor, height: int, width: int, step: int, stages: int, warps: int
) -> None:
    count, m, n = d.shape
    kernel = _product[m // height * (n // width), count](
        *(a, b, d, m, n, a.shape[2], *a.stride(), *b.stride(), *d.stride()[:2]),
        *(height, width, step // a.element_size(), _BAND),
        num_stages=stages,
        num_warps=warps,
    )
    if not torch.version.hip and "mma.sync" not in kernel.asm["ptx"]:
        raise RuntimeError("Triton did not take mma.sync")
