"""A bad call names its fault, and writes nothing."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import gemmgen
from gemmgen import Placeholder, Pointers


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def refused(kind, message, function, *arguments, **options):
    with pytest.raises(kind, match=message) as caught:
        function(*arguments, **options)
    assert isinstance(caught.value, gemmgen.Error)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"b": ones(2, 6, 5)}, ValueError, r"a has shape \(2, 3, 4\) and b has shape \(2, 6, 5\)"),
        ({"b": ones(3, 4, 5)}, ValueError, r"\(2, 3, 4\) and b has shape \(3, 4, 5\).*broadcast"),
        ({"b": ones(2, 4, 6)}, ValueError, r"out has shape \(2, 3, 5\).*\(2, 3, 6\)"),
        ({"a": ones()}, ValueError, r"a has shape \(\)"),
        ({"c": ones(3, 4)}, ValueError, r"c has shape \(3, 4\).*\(2, 3, 5\)"),
        ({"bias": ones(4)}, ValueError, r"bias has shape \(4,\).*\(2, 3, 5\)"),
        ({"alpha": ones(3)}, ValueError, r"alpha has shape \(3,\).*\(2,\)"),
        ({"b": ones(2, 4, 5, dtype="f8")}, TypeError, "b has type float64.*a has type float32"),
        ({"c": ones(5, dtype="f8")}, TypeError, "c has type float64.*out has type float32"),
        ({"bias": ones(5, dtype="f8")}, TypeError, "bias has type float64.*a has type float32"),
        ({"a": ones(2, 3, 4, dtype="i4")}, TypeError, "a has type int32"),
        ({"a": ones(2, 3, 4, dtype=">f4")}, TypeError, r"wrong order.*astype\('float32'\)"),
        ({"out_dtype": "float64"}, TypeError, "out_dtype is float64, but out has type float32"),
        ({"out_dtype": "real"}, TypeError, "out_dtype has type real"),
        ({"a": [[1.0]]}, TypeError, "a is a list"),
        ({"a": np.ma.ones((2, 3, 4), "f4")}, TypeError, r"a is a MaskedArray.*its mask.*filled"),
        ({"a": Placeholder((2, 3, 4), "float32")}, TypeError, "a is a Placeholder"),
        ({"alpha": 1j}, TypeError, "alpha is 1j"),
        ({"alpha": ones(2, dtype="c8")}, TypeError, "alpha has type complex64"),
        ({"bias": ones(5, dtype="c8")}, TypeError, "bias has type complex64"),
        ({"batch_axis": 1}, ValueError, "batch_axis is 1; it must be 0 or -1"),
        ({"compute": "fast"}, ValueError, "compute is 'fast'"),
        ({"conj_a": "yes"}, TypeError, "conj_a is 'yes'; it must be True or False"),
        ({"beta": 2}, ValueError, "beta is 2, but c is None"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"alhpa": 2}, TypeError, "alhpa=2 is not an option"),
        ({"stream": 7}, ValueError, "stream is 7, but the operands are on cpu"),
        ({"config": "fast"}, ValueError, "config is 'fast'.*candidates are cpu-"),
        ({"max_workspace": -1}, ValueError, "max_workspace is -1"),
    ],
)
def test_strided(host, change, kind, message):
    d = host.output((2, 3, 5))
    arguments = {"a": ones(2, 3, 4), "b": ones(2, 4, 5), "out": d.array} | change
    refused(kind, message, gemmgen.gemm, **arguments)
    d.check_untouched()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"b": [ones(4, 5)]}, ValueError, "b has 1 entries, but there are 2 problems"),
        (
            {"b": [ones(4, 5), ones(6, 5)]},
            ValueError,
            r"a\[1\] has shape \(3, 4\) and b\[1\] has shape \(6, 5\)",
        ),
        (
            {"a": [ones(3, 4), ones(2, 4)]},
            ValueError,
            r"a\[1\] has shape \(2, 4\) and out\[1\] has shape \(3, 5\)",
        ),
        ({"a": [ones(3, 4), ones(4)]}, ValueError, r"a\[1\] has shape \(4,\); it must be 2-D"),
        (
            {"a": [ones(3, 4), ones(3, 4, dtype="f8")]},
            TypeError,
            r"a\[1\] has type float64.*float32",
        ),
        ({"a": ones(2, 3, 4)}, TypeError, "a is a ndarray; it must be a sequence"),
        ({"bias": ones(4)}, ValueError, "bias has 4 columns for problem 0, whose n is 5"),
        ({"bias": ones(3, 5)}, ValueError, r"bias has shape \(3, 5\).*\(2, 5\)"),
        ({"a": Pointers.of([ones(3, 4)] * 2), "out": None}, ValueError, "Pointers needs out"),
    ],
)
def test_grouped(host, change, kind, message):
    d = host.output((2, 3, 5))
    arguments = {"a": [ones(3, 4)] * 2, "b": [ones(4, 5)] * 2, "out": list(d.array)} | change
    refused(kind, message, gemmgen.gemm_grouped, **arguments)
    d.check_untouched()


def test_array_takes_one_shape():
    a, b = [ones(3, 4), ones(2, 4)], [ones(4, 5)] * 2
    refused(
        ValueError, r"a\[1\] has shape \(2, 4\).*\(3, 4\).*gemm_grouped", gemmgen.gemm_array, a, b
    )


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"offsets": np.array([1, 2, 3])}, ValueError, r"offsets has shape \(3,\).*\(2, 4, 5\)"),
        ({"offsets": ones(2)}, TypeError, "offsets has type float32.*int32 or int64"),
        ({"offsets": [1, 3]}, TypeError, "offsets is a list"),
        ({"a": ones(2, 3, 4)}, ValueError, "a ragged product is"),
        ({"c": ones(5)}, ValueError, r"c has shape \(5,\).*\(3, 5\)"),
        (
            {"bias": [ones(5), ones(4)]},
            ValueError,
            "bias has 4 columns for problem 1, whose n is 5",
        ),
    ],
)
def test_ragged(host, change, kind, message):
    d = host.output((3, 5))
    arguments = {"a": ones(3, 4), "b": ones(2, 4, 5), "offsets": np.array([1, 3]), "out": d.array}
    refused(kind, message, gemmgen.gemm_ragged, **arguments | change)
    d.check_untouched()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"addresses": ones(2, dtype="i4")}, TypeError, "addresses has type int32"),
        ({"shape": (3,)}, ValueError, r"shape is \(3,\)"),
        ({"shape": (3, -1)}, ValueError, r"shape\[1\] holds -1"),
        ({"shape": (np.arange(3), 4)}, ValueError, r"shape\[0\] has shape \(3,\).*\(2,\)"),
        ({"offset": 1.5}, TypeError, "offset is a float"),
        ({"alignment": 24}, ValueError, "alignment is 24"),
        ({"max_shape": (2, 4)}, ValueError, r"shape\[0\] holds 3, but max_shape is \(2, 4\)"),
    ],
)
def test_pointers(change, kind, message):
    arguments = {"addresses": np.zeros(2, np.int64), "dtype": "float32", "shape": (3, 4)}
    refused(kind, message, Pointers, **arguments | change)


def test_sizes_past_the_limit_are_refused_before_any_allocation():
    tall = np.broadcast_to(ones(1), (2**31, 1))
    refused(ValueError, "2147483648; the limit is 2147483647", gemmgen.gemm, tall, tall.T)
    refused(ValueError, "the batch", gemmgen.gemm, tall[..., None], ones(1, 1))


def test_a_result_too_large_for_memory():
    tall = np.broadcast_to(ones(1), (2**31 - 1, 1))
    refused(
        MemoryError, r"float32 result of \(2147483647, 2147483647\)", gemmgen.gemm, tall, tall.T
    )


def test_bad_outputs():
    memory = ones(9, 8)
    a, read_only = memory[:8], np.broadcast_to(ones(8, 8), (8, 8))
    for options, message in [
        ({"out": a}, "out overlaps a"),
        ({"out": memory[1:]}, "out overlaps a"),
        ({"out": read_only}, "out is read-only"),
        ({"out": as_strided(ones(64), (8, 8), (28, 4))}, "out overlaps itself"),
        ({"out": (c := ones(8, 8)).T, "c": c}, "out overlaps c"),
    ]:
        refused(ValueError, message, gemmgen.gemm, a, ones(8, 8), **options)
    assert (memory == 1).all()


def test_bad_output_entries():
    a, b, d = (list(x) for x in ones(3, 2, 8, 8))
    for options, message in [
        ({"out": [d[0], d[0]]}, "out overlaps out: their entries 1 and 0"),
        ({"out": [d[0], a[0].T]}, "out overlaps a: their entries 1 and 0"),
        ({"out": d, "c": d[::-1]}, "out overlaps c"),
        ({"out": [d[0], np.broadcast_to(d[1], (8, 8))]}, r"out\[1\] is read-only"),
    ]:
        refused(ValueError, message, gemmgen.gemm_array, a, b, **options)


def test_disjoint_interleaved_views_are_legal(host):
    memory = host.integers(3, 8, 16).astype(np.float32)
    a, b, d = memory[..., :8], ones(3, 8, 8), memory[..., 8:]
    host.check(gemmgen.gemm(a, b, out=d), a @ b)
    host.check(np.array(gemmgen.gemm_array(list(a), list(2 * b), out=list(d))), 2 * a @ b)


def test_options_that_mean_nothing_for_the_call():
    doubles, pairs = ones(2, 2, dtype="f8"), ones(2, 2, dtype="c8")
    refused(
        ValueError, "compute is 'tf32'.*float64", gemmgen.gemm, doubles, doubles, compute="tf32"
    )
    refused(
        ValueError, "activation is 'relu'.*complex64", gemmgen.gemm, pairs, pairs, activation="relu"
    )
    refused(ValueError, r"a has shape \(2, 2\).*3-D", gemmgen.gemm, pairs, pairs, batch_axis=-1)
    refused(ValueError, "only gemm takes", gemmgen.gemm_array, [pairs], [pairs], batch_axis=-1)


def test_bad_plans():
    a = ones(8, 8)
    refused(
        ValueError, "target is 'sm_70'.*sm_90a", gemmgen.plan, gemmgen.gemm, a, a, target="sm_70"
    )
    refused(TypeError, "function to plan", gemmgen.plan, np.matmul, a, a)
    refused(ValueError, "stage is 'ptx'", gemmgen.plan(gemmgen.gemm, a, a).ir, "ptx")


@pytest.mark.gpu
def test_mixed_devices(gpu):
    a, d = gpu.input(np.ones((8, 8))), gpu.output((8, 8))
    on_host = ones(8, 8, dtype=np.float16)
    refused(
        ValueError, "b is on cpu, but a is on (cuda|hip):0", gemmgen.gemm, a, on_host, out=d.array
    )
    refused(
        ValueError,
        r"a\[1\] is on cpu, but a\[0\] is on (cuda|hip):0",
        gemmgen.gemm_array,
        [a, on_host],
        [a, a],
    )
    d.check_untouched()
