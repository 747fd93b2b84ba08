"""CUTLASS's batched example: B's problems are interleaved. Then the same as shuffled pointers."""

import torch

import gemmgen

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
COUNT, M, N, K = 17, 520, 219, 129

# Column-major. B's leading dimension is K * COUNT, and its batch stride K.
a = torch.randn(COUNT, K, M, device=device).mT
b = torch.randn(N, COUNT, K, device=device).permute(1, 2, 0)
c = torch.randn(COUNT, N, M, device=device).mT
expected = a @ b + 2 * c

d = gemmgen.gemm(a, b, c, out=torch.empty_like(c), beta=2)
torch.testing.assert_close(d, expected, rtol=1e-4, atol=1e-4)

order = torch.randperm(COUNT).tolist()
left, right, in_place = (gemmgen.Pointers.of([x[i] for i in order]) for x in (a, b, c))
gemmgen.gemm_array(left, right, in_place, out=in_place, beta=2)
torch.testing.assert_close(c, expected, rtol=1e-4, atol=1e-4)
print(f"{COUNT} products, strided and then by pointers")
