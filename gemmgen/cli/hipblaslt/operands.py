"""The operands and the arithmetic that hipblaslt-bench's flags stand for."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from gemmgen.calls.options import Settings
from gemmgen.calls.types import reduced_type
from gemmgen.cli.flags import Flags
from gemmgen.cli.hipblaslt.block_formats import format_of
from gemmgen.cli.hipblaslt.gradients import bias_use, has_a_slope
from gemmgen.cli.hipblaslt.layout import Stored, blocks, matrices, row_values, vector
from gemmgen.cli.sizes import LineShape
from gemmgen.cli.values import one_of
from gemmgen.model.dtypes import UNSIGNED, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import scales_of, zeros_of
from gemmgen.model.roles import numbered
from gemmgen.sketches.sketch import Matrices, Number
from gemmgen.tracing.activations import GATED, PLAIN
from gemmgen.tracing.derivatives import formula_of, pulled_back
from gemmgen.tracing.tracer import trace

Operand = Matrices | Number


def operands_of(
    flags: Flags, shape: LineShape, types: Mapping[str, DType], stored: Mapping[str, Stored]
) -> dict[str, Operand]:
    """The operands by name. `e` is the auxiliary matrix, and `scale_c` will become an extra."""
    one_of("--function", flags.function, ("matmul",))
    has_c = bool(flags.beta or (flags.betai and types["product"].parts > 1))
    letters = "ab" + "c" * has_c + "d" + "e" * flags.use_e
    stored = {**stored, "c": stored["d"]} if flags.c_equal_d else stored
    found: list[Operand] = [matrices(x, types[x], stored[x], shape) for x in letters]
    found += [y for x in found[:2] for y in _parts(flags, cast(Matrices, x), types, stored[x.name])]
    found.append(_number("alpha", flags.alpha, flags.alphai, types["product"]))
    found += [_number("beta", flags.beta, flags.betai, types["product"])] * has_c
    if shape.split:
        found.append(Matrices("offsets", DType.INT32, "array", ("p",), ("1",)))
    if bias_use(flags) == "added":
        found.append(vector("bias", types["bias"], "m", shape, flags.bias_stride))
    return {x.name: x for x in (*found, *_scales(flags, shape, has_c))}


def with_epilogue(
    flags: Flags, shape: LineShape, operands: Mapping[str, Operand], settings: Settings
) -> tuple[dict[str, Operand], Settings]:
    """Traces what a call has no option for as an epilogue, which takes over the activation.

    Only a strided call's bias can run along m.
    """
    activation, is_backward = settings.activation, has_a_slope(flags)
    late = ["c", "beta", "scale_c"] * ("scale_c" in operands)
    late += ["bias"] * ("bias" in operands and shape.mode != "strided") + ["e"] * is_backward
    reasons = {
        "--scaleC": "c" in late,
        "--use_e": flags.use_e,
        "--bias_vector": "bias" in late,
        "--amaxD": flags.amax_d,
    }
    flag = next((name for name, is_given in reasons.items() if is_given), "")
    if not (flag or activation == "clamp"):
        return dict(operands), settings
    if activation in GATED or (flags.c_equal_d and "c" in late):
        other = "--c_equal_d" if activation not in GATED else f"--activation_type {activation}"
        raise ArgumentError(f"{flag} is not supported together with {other} in this mode")
    further = ["e"] * (flags.use_e and not is_backward)
    further += ["sums"] * (bias_use(flags) == "d") + ["amax"] * flags.amax_d

    def activate(x: Any) -> Any:
        if activation == "clamp":
            return np.clip(x, flags.activation_arg1, flags.activation_arg2)
        return PLAIN[activation](x) if activation else x

    def epilogue(x: Any, *extras: Any) -> Any:
        given = dict(zip(late, extras, strict=True))
        x = x + given["beta"] * given["scale_c"] * given["c"] if "c" in given else x
        x = x + given["bias"] if "bias" in given else x
        (d,) = pulled_back(forward, [given["e"]], [x]) if is_backward else [activate(x)]
        assert d is not None
        values = {"e": x, "sums": d.sum(-1), "amax": abs(d).max()}
        return (d, *map(values.get, further)) if further else d

    forward = formula_of(activation) if activation in PLAIN else trace(activate, 1).formula
    extras = tuple(numbered("extra", i) for i in range(len(late)))
    names = {name: numbered("d", i) for i, name in enumerate(further, 1)}
    names |= dict(zip(late, extras, strict=True))
    renamed = [replace(x, name=names.get(name, name)) for name, x in operands.items()]
    formula, returns_tuple = trace(epilogue, 1 + len(late))
    settings = replace(
        settings, activation=None, epilogue=formula, extras=extras, returns_tuple=returns_tuple
    )
    found = {x.name: x for x in renamed}
    return found | _reduced(found, shape, settings), settings


def _reduced(
    operands: Mapping[str, Operand], shape: LineShape, settings: Settings
) -> dict[str, Operand]:
    """The reduced outputs, which have the epilogue's type."""
    dtypes = {
        name: x.scalar.layout if isinstance(x, Number) else x.dtype for name, x in operands.items()
    }
    d, found = operands["d"], dict[str, Operand]()
    assert isinstance(d, Matrices)
    for name, axis in settings.reduced.items():
        dtype = reduced_type(name, dtypes, settings)
        whole = Matrices(name, dtype, "array", (), ())
        found[name] = row_values(name, dtype, d, shape) if axis == "n" else whole
    return found


def _number(name: str, real: float, imaginary: float, a: DType) -> Number:
    """A scalar for factors of type `a`.

    Real types ignore the imaginary part, and integer ones take a whole number as an integer.
    """
    if a.parts > 1:
        return Number(name, repr(complex(real, imaginary)))
    return Number(name, repr(int(real) if a == DType.INT8 and real.is_integer() else real))


def _parts(
    flags: Flags, factor: Matrices, types: Mapping[str, DType], layout: Stored
) -> Iterator[Operand]:
    """A factor's block scales and zero points, if it has them."""
    if not (found := format_of(flags, name := factor.name)):
        return
    block = (found.lines, found.group) if name == "a" else (found.group, found.lines)
    yield blocks(scales_of(name), types[scales_of(name)], block, factor, layout)
    if found.zero is not None:
        yield Number(zeros_of(name), repr(found.zero))
    elif found.element in UNSIGNED:
        yield blocks(zeros_of(name), DType.UINT8, block, factor, layout)


def _scales(flags: Flags, shape: LineShape, has_c: bool) -> Iterator[Matrices]:
    kinds = {"a": flags.scale_a, "b": flags.scale_b, "c": flags.scale_c, "d": flags.scale_d}
    # The further kinds are of blocks.
    kinds |= {x: 0 for x in "ab" if kinds[x] > 2}
    for letter, kind in kinds.items():
        flag = f"--scale{letter.upper()}"
        one_of(flag, kind, (0, 1, 2) if letter in "ab" else (0, 1))
        if kind == 2:
            yield vector(f"scale_{letter}", DType.FLOAT32, {"a": "m", "b": "n"}[letter], shape)
        elif kind and (letter != "c" or has_c):
            yield Matrices(f"scale_{letter}", DType.FLOAT32, "array", ("1",), ("1",))
    if flags.alpha_vector:
        if kinds["a"] and kinds["b"]:
            raise ArgumentError(
                "--scaleAlpha_vector is not supported with both --scaleA and --scaleB"
            )
        yield vector("scale_b" if kinds["a"] else "scale_a", DType.FLOAT32, "m", shape)
