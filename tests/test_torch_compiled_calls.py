"""The plain calls under torch.compile(fullgraph=True)."""

from unittest import mock

import numpy as np
import pytest

import gemmgen
from gemmgen import ROW, take

torch = pytest.importorskip("torch")


def shifted(x, row, step):
    return x + row * step, x


def into_a_slice(a, b, index):
    out = a.new_ones(2, len(a), 4)
    assert gemmgen.gemm(a, b, out[1], out=out[1], beta=0.5).shape == (len(a), 4)
    return out + 1


def into_one_of_two(a, b, index):
    out = a.new_empty(len(a), 4)
    first, second = gemmgen.gemm(a, b, out=(None, out), epilogue=shifted, extras=(ROW, len(a)))
    assert second is out
    return first, out


def into_taken_rows(a, b, index):
    rows = take(a.new_ones(9, 4), index)
    assert gemmgen.gemm(take(a, index), b, out=rows) is rows
    return rows.source


def counted(a, b, index):
    out = a.new_ones(2, len(a), 4)
    options = {"counts": index[:2], "epilogue": lambda x: (x, x.sum(-2))}
    return gemmgen.gemm(a.expand(2, -1, -1), b, out=(out, None), **options)


def into_a_list(a, b, index):
    out = a.new_empty(2, len(a), 4)
    gemmgen.gemm_array([a, a + 1], (b, b), out=(out[0], out[1]))
    return out


def into_a_copy_of_a(a, b, index):
    hidden = a @ b
    out = hidden.clone()
    return gemmgen.gemm(hidden, b.T @ b, out, out=out)


def from_a_copy_of_out(a, b, index):
    out = a @ b
    return gemmgen.gemm(out.clone(), b.T @ b, out=out)


CALLS = {
    "plain": lambda a, b, index: gemmgen.gemm(a + 1, b=b, alpha=2.5, out_dtype=np.float32) * 2,
    "ragged": lambda a, b, index: gemmgen.gemm_ragged(a, b[None], index[:1], activation="swiglu"),
    "batch last": lambda a, b, index: gemmgen.gemm(a[..., None], b[..., None], batch_axis=-1),
    "outputs": lambda a, b, index: gemmgen.gemm(a, b, epilogue=shifted, extras=(ROW, len(a))),
    "integers": lambda a, b, index: gemmgen.gemm(a.char(), b.char(), epilogue=lambda x: x.max(-1)),
    "reduced lists": lambda a, b, index: gemmgen.gemm_array(
        [a.char()] * 2,
        [b.char()] * 2,
        epilogue=lambda x, y: (x.sum(), (x * y).max(-1)),
        extras=([b[0].char()] * 2,),
    ),
    "lists": lambda a, b, index: gemmgen.gemm_grouped([a, a[:2]], [b, b[:, :3]]),
    **{
        x.__name__: x
        for x in (into_a_slice, into_one_of_two, into_taken_rows, counted, into_a_list)
    },
    **{x.__name__: x for x in (into_a_copy_of_a, from_a_copy_of_out)},
}


def inputs(device, rows=5):
    a, b = (torch.randn(x, device=device) for x in [(rows, 3), (3, 4)])
    return a, b, torch.tensor([4, 0, -1], device=device)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_recorded_in_a_whole_graph(device, name):
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True)
    for rows in (5, 7):
        given = inputs(device, rows)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            found, expected = compiled(*given), CALLS[name](*given)
        assert type(found) is type(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


def added_to_a_matrix(a, b, index, out):
    gemmgen.gemm(a, b, out[1], out=out[1])


def into_a_range(a, b, index, out):
    gemmgen.gemm(a.expand(2, -1, -1), b, out=out[1:])


def into_columns(a, b, index, out):
    gemmgen.gemm(b.T[:2], a.T, out=out[2, :, 2:].T)


def into_each_matrix(a, b, index, out):
    gemmgen.gemm_array([a, a + 1, a + 2], [b] * 3, out=out.unbind())


def into_rows_of_a_matrix(a, b, index, out):
    gemmgen.gemm(a[:3], b, out=take(out[1], index))


def counted_into_a_range(a, b, index, out):
    gemmgen.gemm(a.expand(2, -1, -1), b, out=out[1:], counts=index[:2])


def counted_into_a_copy(a, b, index, out):
    copy = out[1:].clone()
    gemmgen.gemm(a.expand(2, -1, -1), b, out=copy, counts=index[:2])
    out[:2] += copy


@pytest.mark.parametrize(
    ("backend", "dynamic", "infers"),
    [("inductor", True, False), ("inductor", False, True), ("aot_eager", False, False)],
)
@pytest.mark.parametrize(
    "write",
    [
        added_to_a_matrix,
        into_a_range,
        into_columns,
        into_each_matrix,
        into_rows_of_a_matrix,
        counted_into_a_range,
        counted_into_a_copy,
    ],
)
def test_a_view_of_a_slice_is_written_where_it_lies(device, write, backend, dynamic, infers):
    torch.compiler.reset()
    compiled = torch.compile(write, fullgraph=True, dynamic=dynamic, backend=backend)
    # Whole numbers, since a view and its stand-in may get kernels that round differently.
    given = [(x * 4).round() if x.is_floating_point() else x for x in inputs(device)]
    for start in (1, 2, 0):
        found, expected = (torch.arange(120.0, device=device).view(6, 5, 4) for _ in range(2))
        with torch.inference_mode(infers):
            compiled(*given, found[start : start + 3])
        write(*given, expected[start : start + 3])
        assert torch.equal(found, expected)


def test_a_view_that_is_passed_in_is_read_and_written_without_a_copy():
    (a, b, _), out = inputs("cpu"), torch.zeros(2, 5, 4)[1]
    compiled = torch.compile(lambda out: gemmgen.gemm(a, b, out, out=out), fullgraph=True)
    compiled(out)
    with mock.patch.object(gemmgen.api, "gemm") as called:
        compiled(out)
    assert [called.call_args.kwargs[x].data_ptr() for x in ("c", "out")] == [out.data_ptr()] * 2


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_operands_that_overlap_out_are_read_first(device, backend):
    def square(x):
        gemmgen.gemm(x, x, x.T, out=x, epilogue=lambda product, old: product - old, extras=(x,))

    x = torch.arange(16.0, device=device).view(4, 4)
    expected = x @ x + x.T - x
    torch.compile(square, fullgraph=True, backend=backend)(x)
    assert torch.equal(x, expected)


def test_out_with_a_stream_is_left_out_of_the_graph():
    (a, b, _), graphs = inputs("cpu"), []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def write(out):
        gemmgen.gemm(a + 1, b, out=out[1], stream=7)

    with pytest.raises(gemmgen.Error, match="stream is 7"):
        write(torch.zeros(2, 5, 4))
    assert graphs
    assert not any("gemmgen" in x.code for x in graphs)


def test_a_call_is_compiled_by_itself_and_writes_the_callers_out(device):
    (a, b, _), out = inputs(device), torch.zeros(5, 4, device=device)
    config = gemmgen.plan(gemmgen.gemm, a, b).config
    compiled = torch.compile(gemmgen.gemm, fullgraph=True, backend="aot_eager")
    for alpha in (1.5, 2.5, 3.5):
        assert compiled(a, b, out=out, alpha=alpha, config=config) is out
        torch.testing.assert_close(out, alpha * a @ b)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: gemmgen.gemm(a, a), "k is 3 in a and 5 in b"),
        (lambda a, b: gemmgen.gemm(a, b, activation="mish"), "activation is 'mish'"),
        (lambda a, b: gemmgen.gemm(a, b, stream=7), "stream is 7"),
    ],
)
def test_a_wrong_call_raises_as_it_runs(call, message):
    with pytest.raises(gemmgen.Error, match=message):
        torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs("cpu")[:2])


def test_a_gradient_is_not_lost(device):
    a, b, _ = inputs(device)
    for is_whole, kind in [(True, Exception), (False, gemmgen.Error)]:
        torch.compiler.reset()
        compiled = torch.compile(lambda *x: gemmgen.gemm(*x), fullgraph=is_whole, backend="eager")
        with torch.no_grad():
            torch.testing.assert_close(compiled(a, b.requires_grad_()), a @ b)
        with pytest.raises(kind, match="b requires a gradient"):
            compiled(a, b)


@pytest.mark.gpu
def test_a_call_follows_the_work_on_its_stream():
    (a, b, _), stream = inputs("cuda"), torch.cuda.Stream()
    compiled = torch.compile(lambda a, b: gemmgen.gemm(a, b, stream=stream) + 1, fullgraph=True)
    compiled(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        a.zero_()
    assert (compiled(a, b) == 1).all()
