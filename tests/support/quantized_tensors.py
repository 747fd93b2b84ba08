"""The quantized operands of `tests.support.quantized`, as PyTorch tensors."""

import numpy as np
import torch

from tests.support.places import Host
from tests.support.quantized import drawn


def weights(device, form, *shape, seed=0):
    """A Quantized, and its values in float64."""
    host = Host()
    host.random = np.random.default_rng(seed)
    made, values = drawn(host, form, *shape)

    def tensor(part):
        if not isinstance(part, np.ndarray):
            return part
        raw = torch.from_numpy(np.ascontiguousarray(part).view(np.uint8)).to(device)
        return raw.view(getattr(torch, part.dtype.name))

    return made.with_parts(*map(tensor, made.parts)), torch.from_numpy(values).to(device)


def straight_through(x):
    """`x` rounded to e4m3 in blocks of 128 columns, with the gradient of `x` itself."""
    blocks = x.detach().float().split(128, -1)
    scales = [y.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448 for y in blocks]
    each = [
        (y / s).to(torch.float8_e4m3fn).float() * s for y, s in zip(blocks, scales, strict=True)
    ]
    return x + (torch.cat(each, -1) - x.detach())
