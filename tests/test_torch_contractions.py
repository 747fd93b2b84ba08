"""`einsum` and `segments` in gemmgen.torch, with their gradients."""

import numpy as np
import pytest

import gemmgen
from gemmgen import take

torch = pytest.importorskip("torch")
import gemmgen.torch  # noqa: E402


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randint(-3, 4, x, device=device).to(dtype).requires_grad_() for x in shapes]


def check(ours, theirs, inputs):
    found, expected = ours(*inputs), theirs(*inputs)
    weights = torch.randn_like(expected)
    gradients = (torch.autograd.grad(x, inputs, weights) for x in (found, expected))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [("iijx,...kj->...ki", [(3, 3, 4, 2), (2, 5, 1)]), ("ij,jk,kl", [(9, 2), (2, 8), (8, 3)])],
)
def test_a_contraction_has_pytorchs_gradients(device, subscripts, shapes):
    ours, theirs = (lambda *x, f=y.einsum: f(subscripts, *x) for y in (gemmgen.torch, torch))
    check(ours, theirs, leaves(device, *shapes))


def test_a_contraction_with_an_ending_under_vmap(device):
    def ours(a, b, bias):
        return gemmgen.torch.einsum("kj,ik->ij", a, b, bias=bias, epilogue=lambda x: x * x)

    def theirs(a, b, bias):
        return (b @ a + bias) ** 2

    inputs = leaves(device, (4, 5), (2, 3, 4), (2, 5))
    check(*(torch.vmap(x, (None, 0, 0)) for x in (ours, theirs)), inputs)


def test_contractions_are_compiled_whole(device):
    def ours(a, b, c):
        plain = gemmgen.einsum("ij,jk->ik", a.detach(), b.detach())
        return gemmgen.torch.einsum("ij,jk,kl", a, b, c) + plain.sum()

    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    inputs = leaves(device, (9, 2), (2, 8), (8, 3))
    check(compiled, lambda a, b, c: a @ b @ c + (a @ b).sum().detach(), inputs)


def test_segments_pass_gradients_to_their_blocks(device):
    i, ends = torch.tensor([2, 0, 0, 1], device=device), torch.tensor([1, 1, 3], device=device)

    def theirs(a, b, c):
        return c.index_add(0, torch.tensor([0, 2, 2], device=device), (a[i] @ b)[:3])

    def ours(a, b, c):
        return gemmgen.torch.gemm(take(a, i), b, c, segments=ends)

    check(ours, theirs, leaves(device, (3, 2, 5), (4, 5, 6), (3, 2, 6)))


def test_a_real_factor_gets_a_real_gradient(device):
    inputs = *leaves(device, (3, 4)), *leaves(device, (4, 5), dtype=torch.complex128)
    options = {"alpha": 0.1j, "epilogue": lambda x: np.exp(x).real}
    check(
        lambda a, b: gemmgen.torch.gemm(a, b, out_dtype=torch.float64, **options),
        lambda a, b: (0.1j * a.to(b.dtype) @ b).exp().real,
        inputs,
    )
