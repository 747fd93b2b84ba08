"""Every arith and math op that an edit may use, against NumPy. One kernel holds many."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import gemmgen
from gemmgen import Placeholder
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from tests.support.assembler import report_on
from tests.support.products import configs

TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
IN_NUMPY = """sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
exp exp2 expm1 log log2 log10 log1p cbrt"""
NEAR = {
    **{
        f"math.{x} %x": lambda x, y, name=x: getattr(np, name)(x.astype(np.longdouble))
        for x in IN_NUMPY.split()
    },
    "math.erf %x": lambda x, y: np.vectorize(math.erf)(x),
    "math.erfc %x": lambda x, y: np.vectorize(math.erfc)(x),
    "math.rsqrt %x": lambda x, y: 1 / np.sqrt(x),
    "math.atan2 %x, %y": np.atan2,
    "math.powf %x, %y": np.power,
    "math.fma %x, %y, %x": lambda x, y: np.where(
        np.isfinite(x), x * (y.astype(np.longdouble) + 1), x * y + x
    ),
}
EXACT = {
    "math.sqrt %x": lambda x, y: np.sqrt(x),
    "math.absf %x": lambda x, y: abs(x),
    "math.ceil %x": lambda x, y: np.ceil(x),
    "math.floor %x": lambda x, y: np.floor(x),
    "math.trunc %x": lambda x, y: np.trunc(x),
    "math.roundeven %x": lambda x, y: np.rint(x),
    "math.round %x": lambda x, y: np.where(abs(x) % 1 == 0.5, x + np.sign(x) / 2, np.rint(x)),
    "%n = arith.negf %x\nmath.copysign %x, %n": lambda x, y: -x,
    "math.clampf %x to [%y, %y]": lambda x, y: np.clip(x, y, y),
    "arith.remf %x, %y": np.fmod,
    "arith.addf %x, %y": np.add,
    "arith.mulf %x, %y": np.multiply,
    "arith.divf %x, %y": np.divide,
    "arith.maxnumf %x, %y": np.fmax,
    "arith.minimumnumf %x, %y": np.fmin,
}


def plan_of(ops, a, b, extras, target=None):
    """Its outputs are the ops' values. An op is lines of IR that make %z from %x and %y."""
    options = {"epilogue": lambda p, x, y: (p * x * y,) * len(ops), "extras": extras}
    smallest = min(
        configs("^(?!.*tiny)", gemmgen.gemm, a, b, target=target, **options),
        key=lambda x: x.tile.m * x.tile.n,
    )
    plan = gemmgen.plan(gemmgen.gemm, a, b, target=target, config=smallest, **options)
    names = {"%x": "%extra_element", "%y": "%extra1_element"}
    body = [
        re.sub(r"%\w+", lambda x, i=i: names.get(x[0], f"{x[0]}_{i}"), op)
        for i, op in enumerate(ops)
    ]
    results = ", ".join(f"%z_{i}" for i in range(len(ops)))
    # The product must be used. alpha is 1, so it is never chosen.
    edit = "\n".join([*body, "%used = arith.select %skipped, %product_element, %z_0 : f64"])
    text = re.sub(r"linalg.yield .* :", f"{edit}\nlinalg.yield {results} :", plan.ir())
    return plan.with_ir(text.replace("yield %z_0", "yield %used"))


def applied(place, ops, x, y):
    """The kernel takes and gives float64."""
    a, b = place.input([[1]], "float64"), place.input(np.ones((1, len(x))), "float64")
    extras = tuple(place.put(each) for each in (x, y))
    return [place.get(z)[0] for z in plan_of(ops, a, b, extras)(a, b, extras=extras)]


def in_type(op, type_, result=None):
    """The op, on operands that are rounded to a type. Its last line gives the value."""
    lines = op.replace("%x", "%u").replace("%y", "%v").split("\n")
    *lines, last = (x if " : " in x else f"{x} : {type_}" for x in lines)
    into, back = (
        ("arith.fptosi", "arith.sitofp") if type_[0] == "i" else ("arith.truncf", "arith.extf")
    )
    into, back = ("arith.bitcast",) * 2 if type_ in ("f64", "i64") else (into, back)
    back = f"arith.uitofp %w : {result}" if result else f"{back} %w : {type_}"
    before = [f"%{new} = {into} %{old} : f64 to {type_}" for new, old in ("ux", "vy")]
    return "\n".join([*before, *lines, f"%w = {last}", f"%z = {back} to f64"])


def pairs(dtype):
    """Every pair of special values, and then points all over the type's range."""
    random, limits = np.random.default_rng(0), ml_dtypes.finfo(NUMPY_DTYPES[dtype])
    ends = [float(x) for x in (limits.max, limits.smallest_normal, limits.smallest_subnormal)]
    special = [0.0, 0.5, 1, 2, 2.5, 3, np.inf, np.nan, *ends]
    special = np.array([*special, *np.negative(special)])
    reach, count = math.log(ends[0]), 600
    sizes = [
        np.exp(random.uniform(math.log(ends[2]), reach, count)),
        random.uniform(0, 4, count),
        random.uniform(0, 28, count),
        random.uniform(0.9, 1.1, count) * reach,
        1 + random.normal(0, 1, count) * 10 ** random.uniform(-16, 0, count),
        np.arange(count) * np.pi / 2,
        # Of all float64 and float32, these are the nearest to a multiple of pi / 2.
        [min(x, ends[0]) for x in (6381956970095103 * 2.0**797, 16367173 * 2.0**72)],
    ]
    x = np.concatenate(sizes) * random.choice([-1, 1], 6 * count + 2)
    with np.errstate(all="ignore"):
        # So that many powers are large but finite.
        y = random.uniform(-reach, reach, len(x)) / np.log(abs(x))
        y = random.choice(3, len(x)).choose([y, np.rint(y), random.permutation(x)])
        x, y = (
            np.append(special.repeat(len(special)), x),
            np.append(np.resize(special, len(special) ** 2), y),
        )
        return [each.astype(NUMPY_DTYPES[dtype]).astype(np.float64) for each in (x, y)]


def test_the_sine_of_a_float64(anywhere):
    x = np.array([1.0, -2.5, 1e22])
    np.testing.assert_allclose(
        *applied(anywhere, ["%z = math.sin %x : f64"], x, x), np.sin(x), 5e-16
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("functions", [NEAR, EXACT], ids=["near", "exact"])
def test_functions_of_floats(anywhere, functions, dtype):
    (x, y), limits = pairs(dtype), ml_dtypes.finfo(NUMPY_DTYPES[dtype])
    units = (functions is NEAR) * (5 if limits.bits > 16 else 1)
    results = applied(anywhere, [in_type(op, TYPES[dtype]) for op in functions], x, y)
    for (op, function), actual in zip(functions.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x, y).astype(np.float64).astype(limits.dtype).astype(np.float64)
        bounds = units * float(limits.eps), units * float(limits.smallest_subnormal)
        np.testing.assert_allclose(actual, expected, *bounds, err_msg=op)
        has_sign = ~np.isnan(expected) & ~np.isnan(y) & (x != y) & ("fma" not in op)
        assert (np.signbit(actual) == np.signbit(expected))[has_sign].all(), op


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_classes_and_other_signatures(anywhere, dtype):
    x, type_ = pairs(dtype)[0], TYPES[dtype]
    n, limits = np.resize([-3, 0, 1, 2, 7, -40], len(x)).astype(float), np.finfo(dtype)
    is_tiny = abs(x) < limits.smallest_normal
    classes = {
        "isnan": np.isnan(x),
        "isinf": np.isinf(x),
        "isfinite": np.isfinite(x),
        "isnormal": np.isfinite(x) & ~is_tiny,
    }
    both = f"%s, %c = math.sincos %x : {type_}\n"
    with np.errstate(all="ignore"):
        others = {
            "arith.flush_denormals %x": np.where(is_tiny, 0, x),
            both + "math.copysign %s, %c": np.copysign(np.sin(x), np.cos(x)),
            f"%n = arith.fptosi %y : {type_} to i32\nmath.fpowi %x, %n : {type_}, i32": x**n,
        }
        expected = [z.astype(dtype) for z in (*classes.values(), *others.values())]
    ops = [in_type(f"math.{name} %x", type_, "i1") for name in classes]
    ops += [in_type(op, type_) for op in others]
    for op, actual, wanted in zip(ops, applied(anywhere, ops, x, n), expected, strict=True):
        bounds = 4 * limits.eps, limits.smallest_subnormal * ("flush" not in op)
        np.testing.assert_allclose(actual, wanted.astype(float), *map(float, bounds), err_msg=op)


@pytest.mark.parametrize("bits", [32, 64])
def test_functions_of_integers(anywhere, bits):
    """The length leaves lanes past the edge, whose divisors are 0."""
    random, whole, type_ = np.random.default_rng(0), 2**bits, f"i{bits}"
    x = [
        0,
        1,
        -1,
        -whole // 2,
        *random.integers(-whole // 2, whole // 2, 20).tolist(),
        *range(-6, 7),
    ]
    y = np.resize([-3, 5, 2, 7, -1, -64], len(x)).tolist()
    functions = {
        "math.absi %x": lambda x, y: abs(x),
        "math.ctlz %x": lambda x, y: bits - (x % whole).bit_length(),
        "math.cttz %x": lambda x, y: (x & -x).bit_length() - 1 if x else bits,
        "math.ctpop %x": lambda x, y: (x % whole).bit_count(),
        "math.ipowi %x, %y": lambda x, y: x ** abs(y) * (y > 0 or abs(x) == 1),
        "arith.remsi %x, %y": lambda x, y: abs(x) % abs(y) * (1 if x > 0 else -1),
        "arith.floordivsi %x, %y": lambda x, y: x // y,
        "arith.ceildivsi %x, %y": lambda x, y: -(-x // y),
        "arith.ceildivui %x, %y": lambda x, y: -(-(x % whole) // (y % whole)),
    }
    seconds = {
        f"mulsi_extended %x, %y : {type_}": lambda x, y: x * y >> bits,
        f"mului_extended %x, %y : {type_}": lambda x, y: (x % whole) * (y % whole) >> bits,
        f"addui_extended %x, %y : {type_}, i1": lambda x, y: (
            x + y + (x % whole + y % whole >= whole)
        ),
        f"subui_extended %x, %y : {type_}, i1": lambda x, y: x - y + (x % whole < y % whole),
    }
    for op, function in seconds.items():
        carry = f"%c = arith.extui %high : i1 to {type_}\narith.addi %low, %c"
        rest = carry if op.endswith("i1") else "arith.ori %high, %high"
        functions[f"%low, %high = arith.{op}\n{rest}"] = function

    def held(values):
        wrapped = np.array([each % whole for each in values], f"uint{bits}").view(f"int{bits}")
        return wrapped.view(float) if bits == 64 else wrapped.astype(float)

    results = applied(anywhere, [in_type(op, type_) for op in functions], held(x), held(y))
    for (op, function), actual in zip(functions.items(), results, strict=True):
        # The least integer has no absolute value, and ptxas converts the one that it would have.
        is_defined = [each != -whole // 2 or "absi" not in op for each in x]
        assert actual[is_defined].tobytes() == held(map(function, x, y))[is_defined].tobytes(), op


def test_narrow_floats_are_rounded_once(anywhere):
    """Through a plain float32, each would become a tie and round down."""
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1 + 2**-4 + 2**-40])
    y = np.full(3, 2**60 + 2**52 + 1).view(float)
    ops = [in_type("math.absf %x", type_) for type_ in ("f16", "bf16", "f8E4M3FN")]
    ops.append(
        """%n = arith.bitcast %y : f64 to i64
        %w = arith.sitofp %n : i64 to bf16
        %z = arith.extf %w : bf16 to f64"""
    )
    ops.append(
        in_type("%h = arith.convertf %x : f16 to bf16\narith.convertf %h : bf16 to f16", "f16")
    )
    results = applied(anywhere, ops, x, y)
    expected = [1 + 2**-10, 1 + 2**-7, 1 + 2**-3, 2**60 + 2**53, 1]
    assert [z[i % 3] for i, z in enumerate(results)] == expected


def with_sine(*arrays, **options):
    """The sine of the product plus that of alpha, which is one number for all elements."""
    plan = gemmgen.plan(gemmgen.gemm, *arrays, **options)
    sines = """%first = math.sin %kept : f32
        %second = math.sin %scale : f32
        \\1 = arith.addf %first, %second"""
    return plan.with_ir(re.sub(r"(%\w+) = arith.mulf %scale, %kept", sines, plan.ir()))


@pytest.mark.parametrize("family", ["tiny", "hopper"])
def test_the_other_families(anywhere, family):
    a, b = anywhere.integers(2, 3, 16, 16)
    arrays, options = (anywhere.input(a), anywhere.input(b)), {"out_dtype": "float32", "alpha": 1e9}
    config = configs(family, gemmgen.gemm, *arrays, **options)[0]
    d = anywhere.get(with_sine(*arrays, config=config, **options)(*arrays))
    np.testing.assert_allclose(d, np.sin(a @ b) + np.sin(1e9), atol=5e-7)


@pytest.mark.parametrize("target", ["aarch64", "sm_90a", "gfx942"])
def test_other_targets_need_no_library(target):
    a = Placeholder((1024, 1024), "bfloat16")
    text = with_sine(a, a, target=target).ir("asm")
    assert not re.search(r"\b(call|s_swappc_b64)\b", text)
    if target == "sm_90a":
        assert "registers" in report_on(text, target)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("%w = arith.extf %x : f64 to f128", "arith.extf to f128"),
        ("%w = arith.scaling_truncf %x, %y : f64, f64 to f16", "arith.scaling_truncf"),
        ("%w = arith.truncf %x upward : f64 to f32", "arith.truncf has a rounding mode"),
    ],
)
def test_what_cannot_be_lowered_is_named(op, message):
    a = Placeholder((8, 8), "float64")
    with pytest.raises(ValueError, match=message):
        plan_of([f"{op}\n%z = math.absf %x : f64"], a, a, (a, a))
