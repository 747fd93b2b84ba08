"""Batches that no single stride steps through, and batches that come last."""

import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder


@pytest.mark.parametrize(
    ("in_a", "in_b"),
    [((2, 3), (2, 1)), ((4, 1), (5,)), ((2, 1, 3), (4, 1)), ((2, 1) * 4, (1, 2) * 4)],
)
def test_broadcasting_over_several_axes(anywhere, in_a, in_b):
    a, b = anywhere.integers(*in_a, 24, 16), anywhere.integers(*in_b, 16, 8)
    d = anywhere.output((a @ b).shape)
    gemmgen.gemm(anywhere.input(a), anywhere.input(b), out=d.array)
    d.check(a @ b)


def test_the_epilogue_follows_each_axis(anywhere):
    a, b = anywhere.integers(2, 3, 136, 72), anywhere.integers(2, 1, 72, 136)
    c, bias, alpha = (anywhere.integers(*x) for x in [(3, 136, 136), (2, 1, 1, 136), (2, 3)])
    d = gemmgen.gemm(
        *map(anywhere.input, (a, b, c)),
        bias=anywhere.input(bias),
        alpha=anywhere.input(alpha, "float32"),
    )
    anywhere.check(d, alpha[..., None, None] * (a @ b) + c + bias)


@pytest.mark.gpu
@pytest.mark.parametrize("pitch", [72, 73])
def test_every_candidate(gpu, pitch):
    a, b = gpu.integers(2, 3, 2, 136, 72), gpu.integers(3, 1, 72, 72)
    arrays = gpu.input(a, pitch=pitch), gpu.input(b, pitch=pitch)
    for config in gemmgen.plan(gemmgen.gemm, *arrays).candidates():
        gpu.check(gemmgen.gemm(*arrays, config=config), a @ b)


def test_axes_that_one_stride_steps_through_are_joined():
    a = Placeholder((2, 3, 8, 8), "float32")
    assert "linalg.batch_matmul" in gemmgen.plan(gemmgen.gemm, a, a).ir()


def test_batch_axis(anywhere):
    a, b, c = (anywhere.integers(*x) for x in [(5, 7, 9), (7, 4, 1), (5, 4, 9)])
    bias, alpha = anywhere.integers(9, 1, 4), anywhere.integers(9)
    expected = np.einsum("mkp,kn,p->mnp", a, b[..., 0], alpha) + c + np.moveaxis(bias, 0, -1)
    arrays = [anywhere.input(x) for x in (a, b, c)]
    options = {"bias": anywhere.input(bias), "alpha": anywhere.input(alpha), "batch_axis": -1}
    anywhere.check(gemmgen.gemm(*arrays, **options), expected)
    d = anywhere.output(c.shape)
    assert gemmgen.gemm(*arrays, out=d.array, **options) is d.array
    d.check(expected)
