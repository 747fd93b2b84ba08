"""Gates, scales, extras, several outputs and 8-bit types, given wrongly."""

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import Pointers
from tests.test_errors import ones, refused

E4M3, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
PAIR = {"epilogue": lambda x: (x, x)}
ADD = {"epilogue": lambda x, y: x + y}


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"gate": "halves"}, ValueError, "gate is 'halves', but activation is None"),
        ({"gate": "halves", "activation": "relu"}, ValueError, "a gate needs swiglu or geglu"),
        ({"gate": "both", "activation": "swiglu"}, ValueError, "gate is 'both'"),
        ({"activation": "swiglu"}, ValueError, r"out has shape \(2, 3, 6\).*\(2, 3, 3\)"),
        ({"activation": "geglu", "b": ones(4, 13)}, ValueError, r"\(4, 13\).*an even number"),
        (
            {"activation": "geglu", "b": ones(4, 12), "bias": ones(6)},
            ValueError,
            r"bias has shape \(6,\).*\(2, 3, 12\)",
        ),
        ({"extras": (1,)}, ValueError, "extras has 1 entries, but epilogue is None"),
        (ADD | {"extras": ones(1)}, TypeError, "extras is a ndarray; it must be a tuple"),
        (ADD | {"extras": ("x",)}, TypeError, r"extras\[0\] is 'x'"),
        (ADD | {"extras": (1j,)}, TypeError, r"extras\[0\] is 1j"),
        (ADD | {"extras": (ones(5),)}, ValueError, r"extras\[0\] has shape \(5,\).*\(2, 3, 6\)"),
        (ADD | {"extras": (ones(6, dtype="f8"),)}, TypeError, r"extras\[0\] has type float64"),
        (PAIR, ValueError, "out is a ndarray, but epilogue returns a tuple of 2"),
        (PAIR | {"out": None, "scale_d": (1,)}, ValueError, "scale_d is a tuple of 1"),
        (PAIR | {"out": (None, ones(2, 3, 5))}, ValueError, r"out\[1\] has shape \(2, 3, 5\)"),
        ({"scale_a": ones(3)}, ValueError, r"scale_a has shape \(3,\).*one value a row"),
        ({"scale_b": ones(3, 6)}, ValueError, r"scale_b has shape \(3, 6\)"),
        ({"scale_d": ones(4, 1)}, ValueError, r"scale_d has shape \(4, 1\)"),
        ({"scale_a": ones(2, dtype="f8")}, TypeError, "scale_a has type float64.*or float32"),
    ],
)
def test_strided(host, change, kind, message):
    d = host.output((2, 3, 6))
    arguments = {"a": ones(2, 3, 4), "b": ones(2, 4, 6), "out": d.array} | change
    refused(kind, message, gemmgen.gemm, **arguments)
    d.check_untouched()


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (E4M3, FNUZ, {}, "b has type float8_e4m3fnuz.*float8_e4m3fn or float8_e5m2"),
        (E4M3, "f2", {}, "b has type float16"),
        ("f4", "f4", {"out_dtype": E4M3}, "out has type float8_e4m3fn"),
        ("f2", "f2", {"out_dtype": "int8"}, "out has type int8"),
        ("u1", "u1", {}, "a has type uint8"),
        ("i1", "i1", {"scale_a": 2}, "scale_a is given, so .* cannot be int32.*must name int8"),
        ("i1", "i1", {"alpha": 0.5}, "alpha is not an integer"),
        ("i1", "i1", {"activation": "relu", "out_dtype": "int32"}, "activation is 'relu'"),
        ("i1", "i1", {"bias": ones(4)}, "bias is not an integer"),
        ("i1", "i1", {"epilogue": lambda x: x / 2}, "epilogue leaves the integers"),
        ("c8", "c8", {"epilogue": np.log}, "applies log to a complex number"),
        ("c8", "c8", {"scale_d": 1j}, "scale_d is 1j"),
    ],
)
def test_types(a, b, options, message):
    refused(TypeError, message, gemmgen.gemm, ones(4, 4, dtype=a), ones(4, 4, dtype=b), **options)


def test_outputs_overlap_nothing_but_the_first_c():
    a, c, d = ones(4, 4), ones(4, 4), ones(4, 4)
    refused(ValueError, r"out\[1\] overlaps out,", gemmgen.gemm, a, a, out=(d, d), **PAIR)
    refused(ValueError, r"out\[1\] overlaps c", gemmgen.gemm, a, a, c, out=(d, c), **PAIR)
    refused(ValueError, r"out overlaps extras\[0\]", gemmgen.gemm, a, a, out=d, extras=(d,), **ADD)
    refused(
        ValueError, r"out\[1\] overlaps out", gemmgen.gemm_array, [a], [a], out=([d], [d]), **PAIR
    )
    assert (d == 1).all()


def test_ragged():
    a, b, ends = ones(5, 4), ones(2, 4, 6), np.array([2, 5])
    for options, message in [
        ({"scale_a": ones(5)}, r"scale_a has shape \(5,\).*the batch's shape \(2,\)"),
        ({"scale_b": ones(2, 6)}, r"scale_b has shape \(2, 6\).*\(\.\.\., 1, n\)"),
        (ADD | {"extras": (ones(2, 6),)}, r"extras\[0\] has shape \(2, 6\)"),
        (ADD | {"extras": (ones(2, 5, 6),)}, r"one row for each group is \(2, 1, 6\)"),
    ]:
        refused(ValueError, message, gemmgen.gemm_ragged, a, b, ends, **options)
    message = "a gate cannot pair columns that offsets cut"
    refused(ValueError, message, gemmgen.gemm_ragged, b.mT, a.T[:, :4], ends, activation="swiglu")


def test_lists():
    a, b = [ones(2, 4), ones(3, 4)], [ones(4, 6), ones(4, 8)]
    for options, message in [
        ({"scale_a": ones(2, 1)}, "scale_a has 2 rows for problem 1, whose m is 3"),
        ({"scale_b": [ones(6), ones(6, 8)]}, r"scale_b\[1\] has shape \(6, 8\); it must be 1-D"),
        ({"scale_b": [ones(2, 6), ones(3, 8)]}, r"scale_b has entries of shape \(2, 6\)"),
        (ADD | {"extras": ([ones(2, 6)],)}, r"extras\[0\] has 1 entries"),
        (ADD | {"extras": ([ones(6), ones(7)],)}, r"extras\[0\]\[1\] has shape \(7,\)"),
        ({"activation": "swiglu", "bias": [ones(3), ones(4)]}, r"bias\[0\].*an even number"),
        (
            {"activation": "swiglu", "out": [ones(2, 6), ones(3, 8)]},
            "after the gate n is 3 in one and 6 in the other",
        ),
    ]:
        refused(ValueError, message, gemmgen.gemm_grouped, a, b, **options)
    outputs = Pointers.of([ones(2, 6), ones(3, 8)]), None
    message = r"out\[1\] is None; a call with Pointers needs out"
    refused(ValueError, message, gemmgen.gemm_grouped, Pointers.of(a), b, out=outputs, **PAIR)
