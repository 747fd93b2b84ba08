"""What an epilogue function is cached by, what a plan keeps of it, and what cannot be traced."""

import gc
import math
import weakref

import numpy as np
import pytest

import gemmgen
from gemmgen import ROW

ONES = np.ones((8, 8), np.float32)


def compiles():
    return gemmgen.cache_info().compiles


def test_a_changed_closure_gets_new_code():
    state = {}

    def shifted(x):
        return state["sign"](x) + state["shift"]

    for sign, shift in [(np.positive, 1), (np.positive, 2), (np.negative, 2)]:
        state.update(sign=sign, shift=shift)
        assert (gemmgen.gemm(ONES, ONES, epilogue=shifted) == shifted(8)).all()


def test_constants_that_compare_equal_may_differ():
    for zero in (0.0, -0.0):
        result = gemmgen.gemm(ONES, ONES, epilogue=lambda x, zero=zero: x / zero)
        assert (result == math.copysign(math.inf, zero)).all()


def test_one_expression_is_one_kernel():
    def wordy(x, extra):
        np.exp(x)
        return np.where(x > extra, x, float("nan"))

    gemmgen.gemm(ONES, ONES, epilogue=lambda x, y: np.where(y < x, x, np.nan), extras=(1.0,))
    before = compiles()
    assert np.isnan(gemmgen.gemm(ONES, ONES, epilogue=wordy, extras=(9.5,))).all()
    assert compiles() == before


def test_an_activation_is_no_more_than_its_function():
    named = gemmgen.plan(gemmgen.gemm, ONES, ONES, activation="silu")
    written = gemmgen.plan(gemmgen.gemm, ONES, ONES, epilogue=lambda x: x / (1.0 + np.exp(-x)))
    assert named.ir() == written.ir()
    assert "math.exp" in named.ir()


def test_a_plan_keeps_the_expression_and_its_numbers():
    weight = np.array(2.0)
    plan = gemmgen.plan(
        gemmgen.gemm,
        ONES,
        ONES,
        epilogue=lambda x, row, y, weight=weight: (x * weight + row * y, x),
        extras=(ROW, 0.5),
        scale_d=(None, 3.0),
    )
    weight[...], watcher = 5, weakref.ref(weight)
    del weight
    gc.collect()
    assert watcher() is None
    before, rows = compiles(), np.arange(8)[:, None]
    for options, step in [({}, 0.5), ({"extras": (ROW, 4)}, 4)]:
        first, second = plan(ONES, ONES, **options)
        assert (first == 16 + rows * step).all()
        assert (second == 24).all()
    assert compiles() == before
    for options, message in [
        ({"epilogue": lambda x, row, y: (x, x)}, "epilogue is .* but was planned as"),
        ({"extras": (gemmgen.COLUMN, 1.0)}, "extras is .*COLUMN.* but was planned as .*ROW"),
        ({"extras": (ROW,)}, "extras has 1 entries, but was planned with 2"),
        ({"extras": (ROW, ONES)}, r"extras\[1\] is float32 .* planned as a number"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan(ONES, ONES, **options)


def assign(x):
    x[x < 0] = 0
    return x


def keep(x, kept=[]):  # noqa: B006
    kept.append(x)
    return x + kept[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, r"np\.where\(condition, a, b\) for `if`"),
        (lambda x: max(x, 0), "np.maximum and np.minimum for max and min"),
        (lambda x: 0 < x < 1, r"&, \| and ~ for `and`"),
        (lambda x: x - x.max(), "computes with a reduction.*extras="),
        (lambda x: x / np.sum(x, axis=-1), "computes with a reduction"),
        (lambda x: np.add.reduce(x), "calls add.reduce, a reduction"),
        (lambda x: np.linalg.norm(x), "calls norm, a reduction"),
        (lambda x: x @ x, "calls matmul, a reduction"),
        (lambda x: np.tan(x), "calls tan, which cannot be traced; write it with .* tanh"),
        (lambda x: np.tril(x), "calls tril, which cannot be traced"),
        (lambda x: math.exp(x), r"np\.exp\(x\), not math\.exp\(x\)"),
        (lambda x: x[:, ::2], "use gate= to pair columns"),
        (assign, "write np.where"),
        (lambda x: np.asarray(x), "makes an array"),
        (lambda x: x.astype(np.float16), "out_dtype= rounds"),
        (lambda x: x.relu(), "uses .relu of a value"),
        (lambda x: x + ONES, "uses a ndarray that is not one of its arguments; pass it in extras="),
        (lambda x: ONES * x, "pass it in extras="),
        (lambda x: np.exp(x, where=x > 0), "calls np.exp with where="),
        (lambda x: np.where(x > 0), r"np\.where\(condition, a, b\)"),
        (lambda x: x**x, r"np\.exp\(exponent \* np\.log\(base\)\)"),
        (lambda x: x % 2, "remainder to a real number.*np.floor"),
        (lambda x: x > 0 & x, "put each comparison in brackets"),
        (lambda x: x * 1j, "uses a complex number, but a has type float32"),
        (lambda x, y: x, "missing 1 required.*it must take 1 argument "),
        (lambda x: [x, x], "must return a value, or a tuple"),
        (lambda x: None, "returned None"),
        (lambda x: 3.0, "nothing that depends on the product"),
        ("relu", "epilogue is 'relu'; it must be a function"),
    ],
)
def test_what_cannot_be_traced(host, function, message):
    d = host.output((8, 8))
    with pytest.raises(gemmgen.Error, match=message) as caught:
        gemmgen.gemm(ONES, ONES, out=d.array, epilogue=function)
    assert isinstance(caught.value, TypeError | ValueError)
    d.check_untouched()


def test_a_value_from_another_call_is_refused():
    gemmgen.gemm(ONES[:0], ONES, epilogue=keep)
    with pytest.raises(TypeError, match="kept from another call"):
        gemmgen.gemm(ONES, ONES, epilogue=keep)


def test_pytorchs_functions_are_refused():
    torch = pytest.importorskip("torch")
    for function in (torch.relu, torch.nn.functional.silu, lambda x: x * torch.ones(8)):
        with pytest.raises(TypeError, match=r"a.* [tT]ensor.* pass it in extras="):
            gemmgen.gemm(ONES, ONES, epilogue=function)
