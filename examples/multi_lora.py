"""Multi-LoRA: each request adds its own adapter's term, and the adapters stay where they are."""

import torch

import gemmgen

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
HIDDEN, RANKS, LENGTHS, ADAPTER_OF = 256, [8, 16, 64], [5, 40, 1, 17], [2, 0, 0, 1]

base = torch.randn(HIDDEN, HIDDEN, device=device) / 16
down = [torch.randn(HIDDEN, rank, device=device) / 16 for rank in RANKS]
up = [torch.randn(rank, HIDDEN, device=device) / 4 for rank in RANKS]
x = torch.randn(sum(LENGTHS), HIDDEN, device=device)
y = gemmgen.gemm(x, base)
narrow = x.new_empty(len(x), max(RANKS))

# The tables are made on the device, so a step never waits for it, and can be replayed in a graph.
adapter, lengths = torch.tensor([ADAPTER_OF, LENGTHS], device=device)
starts, ranks = lengths.cumsum(0) - lengths, torch.tensor(RANKS, device=device)[adapter]


def requests(tensor, columns):
    addresses = tensor.data_ptr() + starts * tensor.stride(0) * tensor.itemsize
    return gemmgen.Pointers(
        addresses, tensor.dtype, (lengths, columns), tensor.stride(), alignment=16
    )


def adapters(tensors, shape):
    addresses = torch.tensor([each.data_ptr() for each in tensors], device=device)
    return gemmgen.Pointers(addresses[adapter], x.dtype, shape, alignment=16)


shrunk, outputs = requests(narrow, ranks), requests(y, HIDDEN)
gemmgen.gemm_grouped(requests(x, HIDDEN), adapters(down, (HIDDEN, ranks)), out=shrunk)
gemmgen.gemm_grouped(shrunk, adapters(up, (ranks, HIDDEN)), outputs, out=outputs, alpha=0.5)

terms = [rows @ down[i] @ up[i] for rows, i in zip(x.split(LENGTHS), ADAPTER_OF, strict=True)]
torch.testing.assert_close(y, x @ base + 0.5 * torch.cat(terms), rtol=1e-4, atol=1e-4)
print(f"{len(LENGTHS)} requests, adapters of ranks {RANKS}")
