"""One launch for products whose leading dimensions differ, and are known only at run time."""

import torch

import gemmgen

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
SIZE, PITCHES = 512, [1024, 2048, 8192, 4096, 640, 1536, 512]


def column_major():
    pitches = [PITCHES[i] for i in torch.randperm(len(PITCHES))]
    return [torch.randn(SIZE, pitch, device=device).T[:SIZE] for pitch in pitches]


for _ in range(2):
    a, b, d = column_major(), column_major(), column_major()
    gemmgen.gemm_grouped(a, b, out=d)
    torch.testing.assert_close(
        torch.stack(d), torch.stack(a) @ torch.stack(b), rtol=1e-4, atol=1e-3
    )
assert gemmgen.cache_info().compiles <= 1
print(f"{len(PITCHES)} products with other pitches each time, and one kernel")
