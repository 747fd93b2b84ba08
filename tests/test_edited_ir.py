"""The linalg IR is the kernel: editing it changes the result."""

import re

import numpy as np
import pytest

import gemmgen
from tests.support.products import configs


def replaced(text, old, new):
    assert text.count(old) == 1, text
    return text.replace(old, new)


@pytest.mark.parametrize("mode", ["strided", "array", "grouped", "ragged"])
def test_changing_one_op(place, mode):
    a, b, bias = place.integers(40, 24), place.integers(24, 72), place.integers(72)
    left, right, given = place.input(a), place.input(b), place.input(bias)
    function, arrays = {
        "strided": (gemmgen.gemm, (left, right)),
        "array": (gemmgen.gemm_array, ([left], [right])),
        "grouped": (gemmgen.gemm_grouped, ([left], [right])),
        "ragged": (gemmgen.gemm_ragged, (left, right[None], place.put(np.array([40])))),
    }[mode]
    plan = gemmgen.plan(function, *arrays, bias=given)
    edited = plan.with_ir(replaced(plan.ir("linalg"), "arith.addf", "arith.subf"))
    for planned, expected in [(edited, a @ b - bias), (plan, a @ b + bias)]:
        result = planned(*arrays, bias=given)
        place.check(result[0] if isinstance(result, list) else result, expected)
    assert "arith.subf" in edited.ir("vector")


@pytest.mark.parametrize("family", ["tiny", "^(?!.*(tiny|hopper))"])
def test_every_family_is_compiled_from_the_ir(anywhere, family):
    a, b = anywhere.integers(2, 40, 6, 6)
    arrays = anywhere.input(a), anywhere.input(b)
    plan = gemmgen.plan(gemmgen.gemm, *arrays, config=configs(family, gemmgen.gemm, *arrays)[0])
    ramp = """%problem = linalg.index 0 : index
        %column = linalg.index 2 : index
        %sum = arith.addi %problem, %column : index
        %integer = arith.index_cast %sum : index to i32
        %real = arith.sitofp %integer : i32 to f32
        %kept = arith.addf %real, %product_element : f32"""
    text = replaced(plan.ir(), "%kept = arith.select %skipped, %zero, %product_element : f32", ramp)
    anywhere.check(plan.with_ir(text)(*arrays), a @ b + np.arange(40)[:, None, None] + np.arange(6))


@pytest.fixture
def square(place):
    a, b = place.integers(2, 2, 136, 136)
    arrays = place.input(a), place.input(b)
    plan = gemmgen.plan(gemmgen.gemm, *arrays)
    return a, b, lambda old, new: plan.with_ir(replaced(plan.ir(), old, new))(*arrays)


def test_changing_the_initial_sum(place, square):
    a, b, edit = square
    fill = "%zeros = linalg.fill ins(%zero"
    place.check(
        edit(fill, "%five = arith.constant 5.0 : f32\n" + fill.replace("(%zero", "(%five")),
        a @ b + 5,
    )


def test_changing_the_products_maps(place, square):
    a, b, edit = square
    maps = ", ".join(f"affine_map<(p, m, n, k) -> (p, {x})>" for x in ("m, k", "n, k", "m, n"))
    place.check(edit("batch_matmul", f"batch_matmul indexing_maps = [{maps}]"), a @ b.mT)


def test_using_an_elements_position(place, square):
    a, b, edit = square
    causal = """%row = linalg.index 1 : index
        %column = linalg.index 2 : index
        %is_masked = arith.cmpi sgt, %column, %row : index
        %kept = arith.select %is_masked, %zero, %product_element : f32"""
    place.check(
        edit("%kept = arith.select %skipped, %zero, %product_element : f32", causal), np.tril(a @ b)
    )


def test_calling_a_function(place, square):
    a, b, edit = square
    d = edit("arith.mulf %scale, %kept", "math.tanh %kept")
    np.testing.assert_allclose(place.get(d), np.tanh(a @ b), atol=1e-3)


@pytest.mark.parametrize("step", [1, 2])
def test_a_factor_may_be_a_slice(place, step):
    """A times the transpose of some of its own rows."""
    a = place.integers(2, 200, 72)
    arrays = place.input(a), place.input(place.integers(2, 72, 40))
    # A tensor map has no steps.
    config = configs("^(?!.*(tiny|hopper))" if step > 1 else "^(?!.*tiny)", gemmgen.gemm, *arrays)[
        0
    ]
    plan = gemmgen.plan(gemmgen.gemm, *arrays, config=config)
    (tensor,) = re.findall(r"%a_values = .* -> (.*)", plan.ir())
    maps = ", ".join(f"affine_map<(p, m, n, k) -> (p, {x})>" for x in ("m, k", "n, k", "m, n"))
    text = replaced(
        plan.ir(),
        "%product = linalg.batch_matmul ins(%a_values, %b_values",
        f"""%rows = tensor.extract_slice %a_values[0, 5, 0] [%p, %n, %k] [1, {step}, 1]
            : {tensor} to {tensor}
        %product = linalg.batch_matmul indexing_maps = [{maps}] ins(%a_values, %rows""",
    )
    place.check(plan.with_ir(text)(*arrays), a @ a[:, 5::step][:, :40].mT)


def test_several_products_share_one_loop(place):
    a, b, c = place.integers(3, 2, 200, 200)
    arrays = [place.input(x) for x in (a, b, c)]
    smallest = min(configs("^(?!.*tiny)", gemmgen.gemm, *arrays), key=lambda x: x.tile.m * x.tile.n)
    plan = gemmgen.plan(gemmgen.gemm, *arrays, config=smallest)
    edited = plan.with_ir(with_second_product(plan.ir()))
    assert edited.ir("vector").count("vector.contract") == 2
    assert edited.ir("vector").count("scf.for ") == 1
    place.check(edited(*arrays, beta=-2), a @ b - 2 * a @ c)


def with_second_product(text):
    """beta * (A @ C) in place of beta * C."""
    (product,) = re.findall(r"%product = .*", text)
    second = product.replace("%product", "%second").replace("%b_values", "%c_values")
    text = replaced(text, product, f"{product}\n{second}")
    text = re.sub(
        r"ins\(%product, %c_values : (\S+), \S+\)", r"ins(%product, %second : \1, \1)", text
    )
    text = re.sub(r"%c_element: \w+", "%c_element: f32", text)
    return re.sub(r"arith.extf %c_element : \w+ to f32", "arith.addf %c_element, %zero : f32", text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("arith.mulf", "arith.mlf", "invalid.*arith.mlf"),
        ("f32", "f64", "must keep its signature"),
        ('"pkn"', '"pnk"', "must keep its argument labels"),
        (", %d :", ", %a :", "must keep its outputs"),
        ("    return", '"other.op"() : () -> ()\nreturn', "holds other.op"),
        ("ins(%product :", "ins(%a_values :", "feed the linalg.generic"),
    ],
)
def test_bad_edits_are_refused(old, new, message):
    plan = gemmgen.plan(gemmgen.gemm, *np.ones((2, 8, 8), np.float32))
    with pytest.raises(ValueError, match=message) as caught:
        plan.with_ir(plan.ir().replace(old, new))
    assert isinstance(caught.value, gemmgen.Error)


def test_text_as_windows_saves_it(host):
    a, b = host.integers(2, 8, 8).astype(np.float32)
    plan = gemmgen.plan(gemmgen.gemm, a, b, alpha=3)
    text = "\N{BYTE ORDER MARK}// Added, not scaled.\n\n" + plan.ir().replace("mulf", "addf")
    host.check(plan.with_ir(text.replace("\n", "\r\n"))(a, b), a @ b + 3)
