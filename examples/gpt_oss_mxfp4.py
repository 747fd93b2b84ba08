"""Runs a layer of gpt-oss's experts on its MXFP4 weights, as a safetensors file stores them.

    python -m examples.gpt_oss_mxfp4 [FILE ...]

It takes the first layer that the files hold whole. With none, it writes a small random one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import gemmgen.torch

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
TOKENS, TOP, ALPHA, LIMIT = 16, 4, 1.702, 7.0
NAMES = [f"{x}_proj_{y}" for x in ("gate_up", "down") for y in ("blocks", "scales", "bias")]


def write_random(path, experts=8, size=96):
    made = []
    for n in (2 * size, size):
        made.append(torch.randint(256, (experts, n, size // 32, 16), dtype=torch.uint8))
        made.append(torch.randint(120, 123, (experts, n, size // 32), dtype=torch.uint8))
        made.append(torch.randn(experts, n, dtype=torch.bfloat16))
    names = [f"model.layers.0.mlp.experts.{name}" for name in NAMES]
    save_file(dict(zip(names, made, strict=True)), path)
    return path


def read_layer(paths):
    files = [safe_open(path, "pt", device) for path in paths]
    homes = {key: file for file in files for key in file.keys()}  # noqa: SIM118
    for layer in (key.removesuffix(NAMES[0]) for key in homes if key.endswith(NAMES[0])):
        if all(layer + name in homes for name in NAMES):
            return [homes[layer + name].get_tensor(layer + name) for name in NAMES]
    sys.exit(f"no layer in these files has all of {', '.join(NAMES)}")


def mxfp4(blocks, scales):
    """A view: each run of 16 bytes is a block of 32 elements along k."""
    return gemmgen.Quantized(blocks.flatten(-2), scales, (1, 32), element="float4_e2m1fn")


def clamped_swiglu(gate, up):
    gate, up = np.minimum(gate, LIMIT), np.clip(up, -LIMIT, LIMIT)
    return gate / (1 + np.exp(-ALPHA * gate)) * (up + 1)


with tempfile.TemporaryDirectory() as folder:
    tensors = read_layer(sys.argv[1:] or [write_random(Path(folder, "random.safetensors"))])
up, up_bias, down, down_bias = mxfp4(*tensors[:2]), tensors[2], mxfp4(*tensors[3:5]), tensors[5]
experts, hidden, _ = down.shape

x = torch.randn(TOKENS, hidden, dtype=torch.bfloat16, device=device)
logits, ids = torch.randn(TOKENS, experts, device=device).topk(TOP)
weights = logits.softmax(1)
y = gemmgen.torch.experts(
    *(x, ids, weights, up, down),
    up_bias=up_bias,
    down_bias=down_bias,
    gate="interleaved",
    epilogue=clamped_swiglu,
)

# Check the first token, expanding one expert at a time.
expected = 0
for e, weight in zip(ids[0].tolist(), weights[0], strict=True):
    first, second = (mxfp4(tensors[i][e], tensors[i + 1][e]).dequantize("float32") for i in (0, 3))
    both = (first @ x[0].float() + up_bias[e]).cpu().numpy()
    activated = torch.from_numpy(clamped_swiglu(both[::2], both[1::2])).to(device)
    expected += weight * (second @ activated + down_bias[e])
assert (y[0] - expected).norm() < 0.02 * expected.norm()
print(f"{TOKENS} tokens, each sent to {TOP} of {experts} experts; up is {up}")
