"""The named activations in float64, as their definitions have them."""

import math

import numpy as np

erf, erfc = (np.vectorize(x, otypes=[float]) for x in (math.erf, math.erfc))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * erfc(-x / math.sqrt(2)) / 2


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def columns(x, gate):
    """The gate's and the up's."""
    return np.split(x, 2, axis=-1) if gate == "halves" else (x[..., ::2], x[..., 1::2])


def ragged(a, b, sizes, split="m"):
    """The product, and the group of each of its rows or columns."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    if split == "m":
        return np.einsum("mk,mkn->mn", a, b[groups]), groups
    return np.einsum("nmk,kn->mn", a[groups], b), groups
