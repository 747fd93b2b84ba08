"""Layers of real models, each in one launch, against float64."""

import re

import numpy as np
import pytest

import gemmgen
from gemmgen import COLUMN, PROBLEM, ROW
from tests.support import references
from tests.support.products import each_family
from tests.support.references import gelu_tanh

# float32's rounding of sums of about this many terms of size 1, through a gentle function.
ERROR = 2e-5


@pytest.fixture
def normal(anywhere):
    """Random values as the place's type holds them, and the array."""

    def make(*shape, scale=1, **layout):
        array = anywhere.input(anywhere.random.normal(0, scale, shape), **layout)
        return anywhere.get(array).astype(np.float64), array

    return make


def one_launch_configs(function, *arrays, **options):
    found = [
        x
        for x in each_family(function, *arrays, **options)
        if not re.search("sliced|claimed", str(x))
    ]
    planned = gemmgen.plan(function, *arrays, config=found[0], **options)
    assert len(planned._first.kernel.interface.launches) == 1
    return found


def test_attention_scores_with_a_scale_and_a_causal_mask(anywhere, normal):
    def causal(x, row, column):
        return np.where(column <= row, x, -np.inf)

    (q, queries), (k, keys) = normal(2, 200, 64), normal(2, 64, 200, transposed=True)
    options = {"alpha": 0.125, "epilogue": causal, "extras": (ROW, COLUMN)}
    for config in one_launch_configs(gemmgen.gemm, queries, keys, **options):
        scores = anywhere.output((2, 200, 200))
        gemmgen.gemm(queries, keys, out=scores.array, config=config, **options)
        scores.check_near(causal(q @ k / 8, *np.ogrid[:200, :200]), ERROR)


def test_the_first_expert_layer_of_gpt_oss(anywhere, normal):
    def clamped_swiglu(gate, up):
        g, u = np.minimum(gate, 7), np.clip(up, -7, 7)
        return g / (1 + np.exp(-1.702 * g)) * (u + 1)

    sizes = [70, 0, 131, 9]
    (x, tokens), (w, weights), (b, bias) = normal(210, 72), normal(4, 72, 272), normal(4, 272)
    product, experts = references.ragged(x, w, sizes)
    expected = clamped_swiglu(*references.columns(product + b[experts], "interleaved"))
    assert (product > 7).any()
    arrays = tokens, weights, anywhere.put(np.cumsum(sizes))
    options = {"bias": bias, "gate": "interleaved", "epilogue": clamped_swiglu}
    for config in one_launch_configs(gemmgen.gemm_ragged, *arrays, **options):
        hidden = anywhere.output((210, 136))
        gemmgen.gemm_ragged(*arrays, out=hidden.array, config=config, **options)
        hidden.check_near(expected, 10 * ERROR)


def test_gelu_that_saves_its_input(anywhere, normal):
    (x, inputs), (w, weights), (b, bias) = normal(150, 40), normal(40, 136, scale=0.2), normal(136)
    options = {"bias": bias, "epilogue": lambda x: (gelu_tanh(x), x)}
    for config in one_launch_configs(gemmgen.gemm, inputs, weights, **options):
        activated, saved = anywhere.output((150, 136)), anywhere.output((150, 136))
        outputs = activated.array, saved.array
        returned = gemmgen.gemm(inputs, weights, out=outputs, config=config, **options)
        assert [id(x) for x in returned] == [id(x) for x in outputs]
        activated.check_near(gelu_tanh(x @ w + b), ERROR)
        saved.check_near(x @ w + b, ERROR)


def test_the_gradient_of_gelu(anywhere, normal):
    def backward(gradient, x):
        t = np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
        slope = np.sqrt(2 / np.pi) * (1 + 3 * 0.044715 * x**2)
        return gradient * (1 + t + x * (1 - t**2) * slope) / 2

    (g, gradients), (w, weights) = normal(150, 40), normal(40, 136, scale=0.2, transposed=True)
    x, saved = normal(150, 136, scale=2)
    by_differences = (gelu_tanh(x + 1e-6) - gelu_tanh(x - 1e-6)) / 2e-6
    options = {"epilogue": backward, "extras": (saved,)}
    for config in one_launch_configs(gemmgen.gemm, gradients, weights, **options):
        result = anywhere.output((150, 136))
        gemmgen.gemm(gradients, weights, out=result.array, config=config, **options)
        result.check_near(g @ w * by_differences, ERROR)


def test_a_lora_update_in_place(anywhere, normal):
    """Each adapter has a strength, and the last rows have no adapter."""
    sizes, strengths = [33, 0, 100], np.array([2, 1, 0.25])
    (x, shrunk), (w, adapters), (y, _) = normal(140, 16), normal(3, 16, 264), normal(140, 264)
    update, groups = references.ragged(x[:133], w, sizes)
    expected = y + np.pad(update * strengths[groups, None], [(0, 7), (0, 0)])
    arrays = shrunk, adapters, anywhere.put(np.cumsum(sizes))
    alpha, stand_in = anywhere.input(strengths, "float32"), anywhere.input(y)
    for config in one_launch_configs(gemmgen.gemm_ragged, *arrays, stand_in, alpha=alpha):
        base = anywhere.output(y.shape, values=y)
        gemmgen.gemm_ragged(*arrays, base.array, out=base.array, alpha=alpha, config=config)
        base.check_near(expected, ERROR)


def test_a_mask_from_each_sequences_length(anywhere, normal):
    def padded(x, length, column, head):
        return np.where(column < length, x - column * 2.0 ** -(head % 3), -np.inf)

    (q, queries), (k, keys) = normal(2, 3, 24, 16), normal(2, 3, 16, 40)
    lengths = np.array([17, 40]).reshape(2, 1, 1, 1)
    extras = anywhere.input(lengths, "int32"), COLUMN, PROBLEM
    expected = padded(q @ k, lengths, np.arange(40), np.arange(6).reshape(2, 3, 1, 1))
    for config in one_launch_configs(gemmgen.gemm, queries, keys, epilogue=padded, extras=extras):
        scores = anywhere.output(expected.shape)
        gemmgen.gemm(queries, keys, out=scores.array, epilogue=padded, extras=extras, config=config)
        scores.check_near(expected, ERROR)
