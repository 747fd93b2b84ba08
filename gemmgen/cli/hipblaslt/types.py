"""The types that hipblaslt-bench's flags ask for."""

from gemmgen.cli.flags import Flags
from gemmgen.cli.hipblaslt.block_formats import format_of
from gemmgen.cli.values import TYPE_NAMES, type_of
from gemmgen.model.dtypes import FP8, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import BYTES, WIDENED, product_type, scales_of
from gemmgen.model.spec import Compute

_TF32 = ("xf32_r", "x")
_ROUNDED_TO = {"f32_f16_r": DType.FLOAT16, "f32_bf16_r": DType.BFLOAT16}


def types_of(flags: Flags) -> dict[str, DType]:
    """The types of a, b, c, d, e and the bias, checked against each other; those of any block
    scales; and that of the `product`, which decides its sums'."""
    precision = type_of("--precision", flags.precision)
    given = {x: getattr(flags, f"{x}_type") for x in "abcd"}
    types = {x: type_of(f"--{x}_type", text) if text else precision for x, text in given.items()}
    for name, flag, text in (
        ("e", "--aux_type", flags.aux_type),
        ("bias", "--bias_type", flags.bias_type),
    ):
        types[name] = types["d"] if text == "default" else type_of(flag, text)
    formats = {x: found for x in "ab" if (found := format_of(flags, x))}
    types |= {x: found.element for x, found in formats.items()}
    model = next((types[x] for x in "abd" if types[x] in WIDENED), DType.FLOAT32)
    types |= {scales_of(x): found.scales or model for x, found in formats.items()}
    if formats:
        _check_quantized_pair(types, "".join(formats))
    else:
        _check("--b_type", types["b"], types["a"].partners, "--a_type", types["a"])
    types["product"] = product_type(types)
    leader = "b" if types["a"] != types["product"] == types["b"] else "a"
    outputs, other = types["product"].outputs, (f"--{leader}_type", types[leader])
    _check("--c_type", types["c"], (types["d"],), "--d_type", types["d"])
    _check("--d_type", types["d"], outputs, *other)
    if flags.use_e:
        _check("--aux_type", types["e"], outputs, *other)
    for name, asked in (("a", flags.input_type_a), ("b", flags.input_type_b)):
        flag = f"--compute_input_type{name.upper()}"
        if asked:
            _check(flag, type_of(flag, asked), (types[name],), f"--{name}_type", types[name])
    return types


def compute_of(flags: Flags, a: DType) -> Compute:
    """The `compute` that --compute_type asks for.

    Unlike hipblaslt-bench's, the default follows the factors' type.
    """
    text = (flags.compute_type or "").lower()
    if text in _TF32 and a.real == DType.FLOAT32:
        return "tf32"
    if text in _ROUNDED_TO:
        is_right = a == _ROUNDED_TO[text] or a in FP8
    else:
        is_right = not text or (
            text not in _TF32 and type_of("--compute_type", text).real == a.sums.real
        )
    if not is_right:
        raise ArgumentError(
            f"--compute_type is {text}, but {_name(a)} is multiplied as it is,"
            f" and summed in {_name(a.sums)}"
        )
    return "strict"


def _check_quantized_pair(types: dict[str, DType], quantized: str) -> None:
    is_widened = any(types[x] in WIDENED for x in "ab" if x not in quantized)
    if not is_widened and not (types["a"] in BYTES and types["b"] in types["a"].partners):
        shown = (f"{x.upper()} is {_name(types[x])}{' in blocks' * (x in quantized)}" for x in "ab")
        raise ArgumentError(
            f"{' and '.join(shown)}, which is not supported: a factor with block scales takes one"
            f" of {' or '.join(map(_name, WIDENED))}, or else both must be fp8, or i8_r"
        )


def _check(flag: str, dtype: DType, allowed: tuple[DType, ...], other: str, its: DType) -> None:
    if dtype not in allowed:
        raise ArgumentError(
            f"{flag} is {_name(dtype)}; where {other} is {_name(its)},"
            f" it must be {' or '.join(map(_name, allowed))}"
        )


def _name(dtype: DType) -> str:
    return TYPE_NAMES[dtype][0]
