import numpy as np
import pytest

import gemmgen

torch = pytest.importorskip("torch")


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        dtype
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_result_is_of_as_library(dtype):
    a, b = integers(2, 9, 8, dtype=dtype), integers(2, 7, 8, dtype=dtype).mT
    d = gemmgen.gemm(a, b, out_dtype=torch.float32)
    assert d.is_contiguous()
    assert torch.equal(d, a.float() @ b.float())


def test_libraries_may_mix_on_the_cpu():
    a, b = integers(9, 8), integers(8, 7)
    np.testing.assert_array_equal(gemmgen.gemm(a.numpy(), b), (a @ b).numpy(), strict=True)


def test_tables_of_tensors():
    a, b, d = integers(3, 9, 8), integers(3, 8, 7), torch.empty(3, 9, 7)
    table = gemmgen.Pointers(torch.tensor([x.data_ptr() for x in a]), torch.float32, (9, 8))
    gemmgen.gemm_array(table, b.unbind(), out=gemmgen.Pointers.of(d.unbind()))
    assert torch.equal(d, a @ b)


def test_a_lazy_negation_is_honoured():
    a, b = torch.complex(integers(9, 8), integers(9, 8) + 1).conj().imag, integers(8, 7)
    assert a.is_neg()
    planned = gemmgen.plan(gemmgen.gemm, a, b)
    picked = gemmgen.take(a, torch.arange(9))
    for _ in range(3):
        for result in (gemmgen.gemm(a, b), planned(a, b), gemmgen.gemm(picked, b)):
            assert torch.equal(result, a @ b)
        assert torch.equal(gemmgen.gemm_array([a], [b])[0], a @ b)
        a.mul_(2)
    with pytest.raises(gemmgen.Error, match=r"arrays\[0\] is lazily"):
        gemmgen.Pointers.of([a])


def test_lazy_conjugates_are_honoured():
    a, b, c = (
        torch.complex(integers(*x), integers(*x).flip(-1)) for x in [(9, 8), (2, 8, 7), (9, 7)]
    )
    assert torch.equal(gemmgen.gemm(a.conj(), b, c.conj()), a.conj() @ b + c.conj())
    assert torch.equal(gemmgen.gemm(a.conj(), b.conj(), conj_a=True), a @ b.conj())
    out = torch.empty_like(c).conj()
    gemmgen.gemm_ragged(a, b, torch.tensor([0, 4]), c, out=out)
    assert torch.equal(out, torch.cat([a[:4] @ b[1] + c[:4], c[4:]]))
    results = gemmgen.gemm_array([a, a.conj()], b.conj().unbind())
    assert torch.equal(torch.stack(results), torch.stack([a, a.conj()]) @ b.conj())
    with pytest.raises(gemmgen.Error, match=r"arrays\[1\] is lazily"):
        gemmgen.Pointers.of([a, a.conj()])


def test_a_gradient_is_never_silently_lost():
    a = integers(8, 8).requires_grad_()
    with pytest.raises(gemmgen.Error, match=r"a requires a gradient.*gemmgen\.torch\.gemm"):
        gemmgen.gemm(a, a)
    with torch.no_grad():
        assert torch.equal(gemmgen.gemm(a, a), a @ a)


def test_autograd_sees_that_out_was_written():
    saved, weight = integers(8, 8), integers(8, 8).requires_grad_()
    loss = (saved * weight).sum()
    gemmgen.gemm(integers(8, 4), integers(4, 8), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_with_no_dense_memory_are_refused():
    dense = integers(8, 8)
    for tensor, message in [
        (dense.to("meta"), "b is on meta"),
        (dense.to_sparse(), "b is a Tensor with no dense memory"),
    ]:
        with pytest.raises(gemmgen.Error, match=message):
            gemmgen.gemm(dense, tensor)
