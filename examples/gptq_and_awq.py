"""Converts the tensors of a 4-bit GPTQ or AWQ layer, once, into a Quantized of shape (n, k).

Both pack eight nibbles in an int32, from its lowest bits. The result takes no more memory for its
codes than they do.
"""

import torch

import gemmgen

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
"""The column of each of a word's nibbles."""


def from_gptq(qweight, qzeros, scales, g_idx, group, *, is_v2=False):
    """`qweight` is (k/8, n), `qzeros` (k/group, n/8), `scales` (k/group, n) and `g_idx` (k,)."""
    in_order = torch.arange(len(g_idx), device=g_idx.device) // (group if group > 0 else len(g_idx))
    if not torch.equal(g_idx.long(), in_order):
        raise ValueError("g_idx is in activation order, so a group is no block of columns")
    # Version 1 of the format stores each zero point less one.
    zeros = nibbles(qzeros) + (not is_v2)
    return int4(qweight.T.contiguous().view(torch.uint8), scales, zeros, group)


def from_awq(qweight, qzeros, scales, group):
    """The GEMM layout: `qweight` is (k, n/8), `qzeros` (k/group, n/8) and `scales` (k/group, n)."""
    places = [AWQ_ORDER.index(column) for column in range(8)]
    codes, zeros = (nibbles(x, places) for x in (qweight, qzeros))
    return int4((codes[::2] | codes[1::2] << 4).T.contiguous(), scales, zeros, group)


def nibbles(words, places=range(8)):
    shifts = 4 * torch.tensor(places, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).to(torch.uint8).flatten(-2)


def int4(values, scales, zeros, group):
    """A `group` of -1 is the whole row."""
    block = 1, None if len(scales) == 1 else group
    scales, zeros = scales.T.contiguous(), zeros.T.contiguous()
    return gemmgen.Quantized(values, scales, block, element="uint4", zeros=zeros)


def words(codes, order=range(8)):
    """Packs the last axis, as a checkpoint's writer does."""
    shifts = 4 * torch.arange(8, device=codes.device)
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << shifts).sum(-1).int()


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    N, K, GROUP = 64, 256, 128
    codes, zeros = torch.randint(16, (K, N)), torch.randint(1, 16, (K // GROUP, N))
    scales, g_idx = torch.rand(K // GROUP, N).half() / 64, torch.arange(K) // GROUP

    gptq = from_gptq(words(codes.T).T, words(zeros - 1), scales, g_idx, GROUP)
    awq = from_awq(words(codes, AWQ_ORDER), words(zeros, AWQ_ORDER), scales, GROUP)

    x = torch.randn(5, K).half()
    # A GPU rounds each weight to float16, and the CPU does not.
    widened = (codes - zeros[g_idx]) * scales[g_idx].to(x.dtype if x.is_cuda else torch.float32)
    expected = x.float() @ widened.float()
    for weight in (gptq, awq):
        torch.testing.assert_close(gemmgen.gemm(x, weight.T), expected.half())
    print(f"GPTQ and AWQ both became {gptq}")
