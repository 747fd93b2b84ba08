import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmgen
from gemmgen import COLUMN, PROBLEM, ROW, api
from gemmgen.arrays.array import Array
from gemmgen.calls.bind import bind
from gemmgen.calls.folding import forms_of
from gemmgen.calls.options import SUBSCRIPTS

LETTERS = "abcdeZ"


@st.composite
def contractions(draw, counts=(2, 2, 3, 4)):
    """Subscripts that NumPy takes, and operands of any strides."""
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    sizes = {x: draw(st.sampled_from([2, 3, 4, 5, 1, 7, 2, 3, 0])) for x in LETTERS}
    batch = draw(st.lists(st.integers(1, 3), max_size=2))
    terms, operands = [], []
    for _ in range(draw(st.sampled_from(counts))):
        labels = draw(st.text(LETTERS, max_size=4))
        own = {x: 1 if draw(st.integers(0, 9)) == 9 else sizes[x] for x in labels}
        shape = [own[x] for x in labels]
        if draw(st.booleans()) and batch:
            place, rank = draw(st.integers(0, len(labels))), draw(st.integers(0, len(batch)))
            shape[place:place] = batch[len(batch) - rank :]
            labels = f"{labels[:place]}...{labels[place:]}"
        order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, 2, -1], len(shape))
        whole = random.integers(-3, 4, [shape[x] * abs(steps[x]) for x in order]).astype(np.float64)
        cuts = (slice(None, None, x) for x in steps)
        terms.append(labels)
        operands.append(whole.transpose(np.argsort(order))[*cuts, ...])
    subscripts = ",".join(terms)
    if draw(st.booleans()):
        output = draw(st.permutations(sorted({*subscripts} & {*LETTERS})))
        output = output[: draw(st.integers(0, len(output)))]
        output.insert(draw(st.integers(0, len(output))), "..." * ("." in subscripts))
        subscripts += " -> " + "".join(output)
    return subscripts, operands


def with_no_kernel(arrays, options):
    """What the kernels are given, multiplied by NumPy. A compile for each draw would allow few."""
    call = bind("strided", dict(zip(("a", "b", "c", "out"), arrays, strict=True)), options)
    problem, views = call.problem, {}
    for name in (x for x in "abd" if isinstance(call.operands[x], Array)):
        shape, strides = problem.shape(name).values(), problem.strides(name).values()
        views[name] = np.lib.stride_tricks.as_strided(call.operands[name].owner, shape, strides)
    summed = range(-2 - len(problem.spec.summed_axes), -2)
    views["d"][...] = (views["a"] @ views["b"]).sum(tuple(summed))
    assert all(
        x.products * x.m * x.n == problem.products * problem.m * problem.n
        for x in forms_of(problem)
    )
    return call.result


@settings(max_examples=400, deadline=None)
@given(contractions())
def test_drawn_contractions_are_viewed_as_numpy_reads_them(drawn):
    subscripts, operands = drawn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "_strided", with_no_kernel)
        found = gemmgen.einsum(subscripts, *operands)
    np.testing.assert_array_equal(found, np.einsum(subscripts, *operands), strict=True)


@given(contractions())
def test_drawn_contractions_match_numpy(drawn):
    subscripts, operands = drawn
    found, expected = (x.einsum(subscripts, *operands) for x in (gemmgen, np))
    np.testing.assert_array_equal(found, expected, strict=True)


@settings(max_examples=400, deadline=None)
@given(st.lists(st.sampled_from([*"iijjk,,. 1-", "...", "->"]), max_size=9).map("".join))
def test_subscripts_are_refused_just_where_numpy_refuses_them(subscripts):
    operands = np.ones((2, 2)), np.ones(2)
    try:
        expected = np.einsum(subscripts, *operands)
    except ValueError:
        with pytest.raises(gemmgen.Error, match="subscripts is"):
            gemmgen.einsum(subscripts, *operands)
    else:
        np.testing.assert_array_equal(
            with_no_kernel((*operands, None, None), {SUBSCRIPTS: subscripts}), expected
        )


def test_axes_that_do_not_merge_take_one_kernel(anywhere):
    place = anywhere
    a, b, d = place.integers(5, 3, 6, 20), place.integers(3, 4, 9, 20), place.output((5, 4, 6, 9))
    gemmgen.einsum("aebf,ecdf->acbd", place.input(a), place.input(b), out=d.array)
    d.check(np.einsum("aebf,ecdf->acbd", a, b))


def test_more_axes_than_there_are_plain_letters(host):
    a, b = host.integers(*[2] * 12), host.integers(*[2] * 12)
    subscripts = "abcdefghijkl,lkjihgfedcAB->AaBbcdefghi"
    host.check(gemmgen.einsum(subscripts, a, b), np.einsum(subscripts, a, b))


def test_options_act_on_the_result(host):
    a, b, c = host.integers(4, 3, 5), host.integers(2, 3), host.integers(2, 1, 5)
    alpha, scale, bias = np.array([2.0, -1]), host.integers(2, 4, 1), host.integers(5)
    found = gemmgen.einsum("jlk,il->ijk", a, b, c=c, alpha=alpha, scale_a=scale, bias=bias)
    host.check(found, np.einsum("jlk,il,i->ijk", a, b, alpha) * scale + c + bias)


def test_places_and_gates_are_the_results_whichever_operand_comes_first(host):
    a, b = host.integers(2, 6, 3), host.integers(3, 4, 2)

    def epilogue(gate, up, row, column, problem):
        return gate - 2 * up + row + 10 * column + 100 * problem, up.sum(-1)

    options = {"gate": "halves", "epilogue": epilogue, "extras": (ROW, COLUMN, PROBLEM)}
    found = gemmgen.einsum("bjk,kib->bij", a, b, **options)
    problem, row, column = np.indices((2, 4, 3))
    halves = np.split(np.einsum("bjk,kib->bij", a, b), 2, -1)
    for x, y in zip(found, epilogue(*halves, row, column, problem), strict=True):
        host.check(x, y)


def test_a_repeated_call_is_warm_and_so_is_a_new_size(host, monkeypatch):
    def check(count):
        a, b = host.integers(5, 3, count, 20), host.integers(3, 4, 9, 20)
        host.check(gemmgen.einsum("aebf,ecdf->acbd", a, b), np.einsum("aebf,ecdf->acbd", a, b))

    for count in (6, 7):
        check(count)
    monkeypatch.setattr(api, "bind", None)
    for count in (6, 7, 6):
        check(count)


SQUARE = np.ones((2, 2))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("ii", SQUARE), {}, "two operands or more, but has 1"),
        ((SQUARE, [0, 1], SQUARE, [1, 2]), {}, "it must be a string"),
        (("ij,jk", SQUARE, np.ones((3, 2))), {}, r"\(2, 2\), \(3, 2\), in which j is 2 and 3"),
        (("ii,i", SQUARE[:1], SQUARE[0]), {}, "i is 1 and 2"),
        (("ij,jk", SQUARE, SQUARE), {"out": np.ones(2)}, r"a result of shape \(2, 2\)"),
        (("ij,jk", SQUARE, SQUARE), {"bias": np.ones(3)}, r"bias has shape \(3,\)"),
        (("ij,jk", SQUARE, SQUARE), {"batch_axis": -1}, "subscripts place every axis"),
        (("ij,jk", SQUARE, SQUARE), {"segments": np.ones(1, int)}, "einsum does not take"),
        (("ij,jk", gemmgen.take(SQUARE, np.ones(1, int)), SQUARE), {}, "a is taken"),
        (("ij,ij->ij", SQUARE, SQUARE), {"activation": "swiglu"}, "from one operand alone"),
        (("i,i,i", *SQUARE, SQUARE[0]), {"conj_a": True}, "exactly two operands"),
    ],
)
def test_what_is_refused(arguments, options, message):
    with pytest.raises(gemmgen.Error, match=message):
        gemmgen.einsum(*arguments, **options)


def test_a_copy_turns_a_factor_that_adjoins_along_another_summed_axis(card):
    a, b, d = card.integers(9, 70, 20), card.integers(12, 20, 70), card.output((9, 12))
    arrays, options = (card.input(a), card.input(b)), {"out": d.array, SUBSCRIPTS: "icd,jdc->ij"}
    candidates = gemmgen.plan(gemmgen.gemm, *arrays, **options).candidates()
    gemmgen.gemm(*arrays, **options, config=next(x for x in candidates if x.repacked))
    d.check(np.einsum("icd,jdc->ij", a, b))


def test_a_label_of_one_operand_is_summed_before_the_product(host):
    a, b = host.integers(2**17, 2), host.integers(2, 2**17)
    assert gemmgen.einsum("ij,jk->", a, b) == a.sum(0) @ b.sum(1)
