"""An epilogue within the limits works, and one beyond them is refused with no compile."""

from itertools import count

import numpy as np
import pytest

import gemmgen
from tests.support.programs import command, failure_of

ONES = np.ones((8, 8), np.float32)


def chain(steps):
    def epilogue(x):
        for _ in steps:
            x = x + 1
        return x

    return epilogue


def tree(term, terms):
    """A sum whose chains are short."""

    def epilogue(x):
        values = [term(x, i) for i in range(terms)]
        while len(values) > 1:
            values = [*values[2:], values[0] + values[1]]
        return values[0]

    return epilogue


def test_the_longest_chain():
    assert (gemmgen.gemm(ONES, ONES, epilogue=chain(range(512))) == 520).all()


def test_many_more_steps_side_by_side():
    assert (gemmgen.gemm(ONES, ONES, epilogue=tree(np.add, 256)) == 256 * 8 + 32640).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": chain(range(513))}, "513 steps that each use the one before, .* is 512"),
        ({"epilogue": chain(range(2000))}, "2000 steps that each use the one before, .* is 512"),
        ({"epilogue": chain(count())}, "had not returned after 40000 steps, .* limit is 10000"),
        ({"epilogue": tree(np.add, 3334)}, "10002 steps, and the limit is 10000"),
        ({"epilogue": tree(lambda x, i: np.tanh(x + i), 321)}, "321 calls of exp, .* is 320"),
        ({"epilogue": lambda x: (x,) * 257}, "257 outputs, and the limit is 256"),
        ({"epilogue": lambda x, *rest: x, "extras": (1,) * 512}, "513 arguments.* is 512"),
    ],
)
def test_beyond_a_limit(uninstall, options, message):
    uninstall()
    with pytest.raises(ValueError, match=message):
        gemmgen.gemm(ONES, ONES, **options)


def test_a_logged_line_has_the_same_limits(tmp_path):
    steps = "/".join(["argument=0", *(f"add:{i}:0" for i in range(2000)), "return:2000"])
    arrays = "--array a:float32:m,k --array b:float32:k,n --array d:float32:m,n"
    process = command(f"build {arrays} --epilogue {steps} --target cpu -o", tmp_path / "kernels")
    assert "2000 steps that each use the one before, and the limit is 512" in failure_of(process)


def test_huge_powers_keep_their_sign():
    def powers(x):
        return tuple(x**exponent for exponent in (100_000, 100_001, -100_001, 1e300, np.inf))

    a = np.array([[-2], [-1], [-0.5], [0], [0.5], [1], [2], [np.nan]], np.float32)
    with np.errstate(all="ignore"):
        expected = powers(a)
    np.testing.assert_array_equal(gemmgen.gemm(a, ONES[:1, :1], epilogue=powers), expected)


def test_a_huge_power_of_a_complex_number_is_refused():
    a = ONES.astype(np.complex64)
    with pytest.raises(TypeError, match="to a complex number"):
        gemmgen.gemm(a, a, epilogue=lambda x: x**100_000)


def test_a_long_chain_on_a_number():
    def epilogue(x, number):
        for _ in range(100):
            number = number * number
        return x * number

    assert (gemmgen.gemm(ONES, ONES, epilogue=epilogue, extras=(-1.0,)) == 8).all()
