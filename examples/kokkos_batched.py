"""Tiny complex matrices in KokkosKernels' layouts: the batch first, last or innermost."""

import torch

import gemmgen

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
COUNT, SIZE, LANES = 2400, 5, 4


def pair(*shape):
    return torch.randn(2, *shape, dtype=torch.complex128, device=device)


# A transpose and a conjugate transpose are views.
a, b = pair(COUNT, SIZE, SIZE)
for left, right in [(a, b), (a.mT, b.mH), (a.mH, b.mT)]:
    torch.testing.assert_close(gemmgen.gemm(left, right), left @ right)

a, b = pair(SIZE, SIZE, COUNT)
d = gemmgen.gemm(a, b, out=torch.empty_like(a), batch_axis=-1, conj_b=True)
torch.testing.assert_close(d, torch.einsum("mkp,knp->mnp", a, b.conj()))

# Rank 4, with a short batch axis innermost for the vector lanes.
a, b = pair(COUNT // LANES, SIZE, SIZE, LANES).movedim(-1, 2)
torch.testing.assert_close(gemmgen.gemm(a, b, out=torch.empty_like(a)), a @ b)
print(f"{COUNT} products in three layouts")
