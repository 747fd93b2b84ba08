"""The generic that widens a factor is its format, and `gemm.amax` is how an output is scaled."""

import re

import numpy as np
import pytest

import gemmgen
from gemmgen.model.errors import ArgumentError
from tests.support import references
from tests.support.places import Host
from tests.support.products import configs
from tests.support.quantized import (
    E2M1,
    FORMATS,
    QuantizedOutput,
    as_multiplied,
    drawn,
    drawn_parts,
    quantized,
    spread,
)
from tests.test_edited_ir import replaced

AMAX = re.compile(r'%block_scale = "gemm.amax"\((%\w+)\) \{columns = 32 : i64\} : \(f32\) -> f32')
UNEVEN_STEPS = np.array([-64, -44, -33, -25, -18, -12, -6, 0, 5, 10, 16, 22, 28, 36, 46, 64]) / 64


def with_widening(text, body, number=0):
    """The text with a new body, which ends in %w, for one of B's widenings."""
    found = list(re.finditer(r"\^bb0\(%b_element.*\n((?s:.*?)linalg.yield %\w+)", text))[number]
    return f"{text[: found.start(1)]}{body}\nlinalg.yield %w{text[found.end(1) :]}"


def weights(place, form, *shape):
    """A Quantized, its codes, and each one's scale and zero point."""
    form = FORMATS[form]
    codes, scales, zeros = drawn_parts(place, form, shape)
    w, _ = quantized(place, form, codes, scales, zeros)
    zeros = spread(zeros, shape, form.block) if np.ndim(zeros) else zeros
    return w, codes, spread(scales, shape, form.block), zeros


@pytest.mark.parametrize("m", [1, 40])
def test_a_table_of_selects_is_a_new_format(place, m):
    """As NF4 is."""
    (w, codes, scales, _), a = weights(place, "int4", 40, 328), place.integers(m, 328)
    body = f"%t0 = arith.constant {UNEVEN_STEPS[0]} : bf16"
    for code in range(1, 16):
        body += f"""
        %code{code} = arith.constant {code} : i4
        %is{code} = arith.cmpi eq, %b_element, %code{code} : i4
        %value{code} = arith.constant {UNEVEN_STEPS[code]} : bf16
        %t{code} = arith.select %is{code}, %value{code}, %t{code - 1} : bf16"""
    body += "\n%w = arith.mulf %t15, %b_scales_element : bf16"
    arrays = place.input(a, "bfloat16"), w.T
    plan = gemmgen.plan(gemmgen.gemm, *arrays, out_dtype="float32")
    edited = plan.with_ir(with_widening(plan.ir(), body))
    place.check(edited(*arrays), a @ (UNEVEN_STEPS[codes] * scales).T)


@pytest.mark.parametrize(("gate", "m"), [("interleaved", 2), ("halves", 40)])
def test_each_half_of_a_gate_has_its_own_widening(place, gate, m):
    """The second takes the codes as two's complement, and subtracts integers."""
    (w, codes, scales, zeros), a = weights(place, "int4-zeros", 48, 200), place.integers(m, 200)
    body = """%code = arith.extsi %b_element : i4 to i32
        %point = arith.extui %b_zeros_element : i8 to i32
        %whole = arith.subi %code, %point : i32
        %real = arith.sitofp %whole : i32 to f16
        %w = arith.mulf %real, %b_scales_element : f16"""
    arrays = place.input(a, "float16"), w.T
    options = {"gate": gate, "epilogue": lambda x, y: x - 2 * y, "out_dtype": "float32"}
    if place.architecture != "cpu":
        # TMA cannot part the columns of an interleaved gate.
        options["config"] = configs("staged", gemmgen.gemm, *arrays, **options)[0]
    plan = gemmgen.plan(gemmgen.gemm, *arrays, **options)
    x, _ = references.columns(a @ ((codes - zeros) * scales).T, gate)
    _, y = references.columns(a @ (((codes ^ 8) - 8 - zeros) * scales).T, gate)
    place.check(plan.with_ir(with_widening(plan.ir(), body, 1))(*arrays), x - 2 * y)


def test_a_rounding_inside_a_widening_is_kept(place):
    (w, codes, scales, _), a = weights(place, "mxfp4", 24, 200), place.integers(1, 200)
    body = """%code = arith.extf %b_element : f4E2M1FN to bf16
        %power = arith.extf %b_scales_element : f8E8M0FNU to bf16
        %scaled = arith.mulf %code, %power : bf16
        %large = arith.constant 192.0 : bf16
        %coarse = arith.addf %scaled, %large : bf16
        %w = arith.subf %coarse, %large : bf16"""
    arrays = place.input(a, "bfloat16"), w.T
    plan = gemmgen.plan(gemmgen.gemm, *arrays, out_dtype="float32")
    values = as_multiplied(E2M1[codes] * scales + 192, "bfloat16") - 192
    place.check(plan.with_ir(with_widening(plan.ir(), body))(*arrays), a @ values.T)


@pytest.mark.parametrize("form", ["mxfp4", "int4", "channel-fp8"])
def test_an_edit_elsewhere_leaves_a_widening_as_it_is(host, form):
    w, _ = drawn(host, form, 24, 256)
    plan = gemmgen.plan(gemmgen.gemm, host.input(host.integers(1, 256), "bfloat16"), w.T)
    edited = plan.with_ir(replaced(plan.ir(), "arith.mulf %scale,", "arith.addf %scale,"))
    loops = (re.search(r"(?s)scf.for .*?scf.yield", x.ir("vector"))[0] for x in (plan, edited))
    before, after = (re.findall(r"arith\.\w+", x) for x in loops)
    assert "arith.mulf" in before
    assert after == before


@pytest.mark.parametrize("m", [2, 40])
def test_an_amax_may_depend_on_another(place, m):
    """Each block is first moved down by its own amax."""
    a, b, d = place.integers(m, 24), place.integers(24, 72), QuantizedOutput(place, (m, 72), 32)
    arrays = place.input(a), place.input(b)
    plan = gemmgen.plan(gemmgen.gemm, *arrays, out=d.array)
    found = AMAX.search(plan.ir())
    first = found[0].replace("%block_scale", "%first")
    moved = f"{first}\n%moved = arith.subf {found[1]}, %first : f32\n"
    before, after = plan.ir()[: found.start()], plan.ir()[found.start() :]
    plan.with_ir(before + moved + re.sub(found[1] + r"\b", "%moved", after))(*arrays, out=d.array)
    amax = np.maximum.reduceat(abs(a @ b), [0, 32, 64], axis=1)
    d.check(a @ b - spread(amax, (m, 72), (1, 32)))


@pytest.fixture(scope="module")
def layer():
    host = Host()
    w, d = drawn(host, "mxfp4", 64, 64)[0], QuantizedOutput(host, (1, 64), 32)
    return gemmgen.plan(gemmgen.gemm, host.input(host.integers(1, 64)), w.T, out=d.array)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%w = arith.extf %b_scales_element : f8E8M0FNU to f32", "must read a or b once"),
        ("%w = arith.addf %widened_element, %zero : f32", "not loaded from an operand"),
        (
            "%x = arith.negf %b_element : f4E2M1FN\n%w = arith.extf %x : f4E2M1FN to f32",
            "arith.negf to f4E2M1FN; gemmgen only takes that type's bits, or widens",
        ),
        (
            "%x = arith.truncf %zero : f32 to f8E8M0FNU\n%w = arith.extf %x : f8E8M0FNU to f32",
            "arith.truncf to f8E8M0FNU",
        ),
        (
            "%i = linalg.index 1 : index\n%j = arith.index_cast %i : index to i32\n"
            "%w = arith.sitofp %j : i32 to f32",
            "no reduction or linalg.index",
        ),
        (
            '%w = "gemm.amax"(%zero) {columns = 32 : i64} : (f32) -> f32',
            "gemm.amax can only be in the linalg.generic that follows",
        ),
    ],
    ids=lambda x: x.split()[-1],
)
def test_widenings_that_cannot_be_lowered(layer, body, message):
    with pytest.raises(ArgumentError, match=message):
        layer.with_ir(with_widening(layer.ir(), body))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("columns = 32", "columns = 48", r"must keep its blocks of gemm.amax \[32\]"),
        ("columns = 32", "rows = 32", "must take one f32 and give one, and have its columns"),
    ],
)
def test_edits_of_an_outputs_blocks_are_refused(layer, old, new, message):
    with pytest.raises(ArgumentError, match=message):
        layer.with_ir(replaced(layer.ir(), old, new))
