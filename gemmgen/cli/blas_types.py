"""The types that hipblaslt-bench's flags ask for."""

from gemmgen.cli.flags import Flags
from gemmgen.cli.values import TYPE_NAMES, type_of
from gemmgen.model.dtypes import FP8, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.spec import Compute

_TF32 = ("xf32_r", "x")
_ROUNDED_TO = {"f32_f16_r": DType.FLOAT16, "f32_bf16_r": DType.BFLOAT16}


def types_of(flags: Flags) -> dict[str, DType]:
    """The types of a, b, c, d, e and the bias, checked against each other."""
    precision = type_of("--precision", flags.precision)
    given = {x: getattr(flags, f"{x}_type") for x in "abcd"}
    types = {x: type_of(f"--{x}_type", text) if text else precision for x, text in given.items()}
    for name, flag, text in (
        ("e", "--aux_type", flags.aux_type),
        ("bias", "--bias_type", flags.bias_type),
    ):
        types[name] = types["d"] if text == "default" else type_of(flag, text)
    a, outputs = types["a"], types["a"].outputs
    _check("--b_type", types["b"], a.partners, "--a_type", a)
    _check("--c_type", types["c"], (types["d"],), "--d_type", types["d"])
    _check("--d_type", types["d"], outputs, "--a_type", a)
    if flags.use_e:
        _check("--aux_type", types["e"], outputs, "--a_type", a)
    for name, asked in (("a", flags.input_type_a), ("b", flags.input_type_b)):
        flag = f"--compute_input_type{name.upper()}"
        if asked:
            _check(flag, type_of(flag, asked), (types[name],), f"--{name}_type", types[name])
    return types


def compute_of(flags: Flags, a: DType) -> Compute:
    """Unlike hipblaslt-bench's, the default follows the factors' type."""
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


def _check(flag: str, dtype: DType, allowed: tuple[DType, ...], other: str, its: DType) -> None:
    if dtype not in allowed:
        raise ArgumentError(
            f"{flag} is {_name(dtype)}; where {other} is {_name(its)},"
            f" it must be {' or '.join(map(_name, allowed))}"
        )


def _name(dtype: DType) -> str:
    return TYPE_NAMES[dtype][0]
