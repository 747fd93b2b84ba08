"""hipBLASLt's general batched example: column-major matrices in separate allocations."""

import torch

import gemmgen

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
COUNT, M, N, K = 4, 128, 64, 96


def batch(rows, columns, offset):
    """Each matrix lies `offset` elements into an allocation of its own."""
    memory = [torch.randn(offset + rows * columns, device=device) for _ in range(COUNT)]
    addresses = torch.tensor([x.data_ptr() for x in memory], device=device)
    table = gemmgen.Pointers(addresses, "float32", (rows, columns), (1, rows), offset=offset)
    return table, [x[offset:].view(columns, rows).T for x in memory]


for offset in (0, 100):
    tables, matrices = zip(
        *(batch(*x, offset) for x in [(M, K), (K, N), (M, N), (M, N)]), strict=True
    )
    gemmgen.gemm_array(*tables[:3], out=tables[3], alpha=1.5, beta=-0.5)
    a, b, c, d = map(torch.stack, matrices)
    torch.testing.assert_close(d, 1.5 * a @ b - 0.5 * c, rtol=1e-4, atol=1e-4)
    print(f"{COUNT} products at offset {offset}")
