"""What hipblaslt-bench's --gradient makes of the activation and the bias."""

from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from gemmgen.calls.options import Settings
from gemmgen.cli.flags import Flags
from gemmgen.cli.sizes import LineShape
from gemmgen.cli.values import one_of
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import scales_of
from gemmgen.sketches.extents import packed
from gemmgen.sketches.sketch import Matrices, Sketch

BiasUse = Literal["", "added", "a", "b", "d"]
"""A letter names the matrix whose sums the bias receives."""


def has_a_slope(flags: Flags) -> bool:
    """Whether the product is multiplied by the activation's slope at E."""
    if flags.gradient and flags.activation != "none" and not flags.use_e:
        raise ArgumentError(
            f"--gradient with --activation_type {flags.activation} needs --use_e, for its input"
        )
    return flags.gradient and flags.activation != "none"


def bias_use(flags: Flags) -> BiasUse:
    """What the bias is for.

    As in hipBLASLt, D is summed only with an activation, and a factor only without.
    """
    if not flags.bias_vector:
        return ""
    one_of("--bias_source", flags.bias_source, ("a", "b", "d") if flags.gradient else ("d",))
    if has_a_slope(flags):
        return "d"
    return "a" if flags.bias_source == "a" else "b" if flags.bias_source == "b" else "added"


def factor_sums(
    flags: Flags, shape: LineShape, product: Sketch, types: Mapping[str, DType]
) -> Sketch | None:
    """The call that sums a factor along k: its product with a single 1, repeated."""
    if (summed := bias_use(flags)) not in ("a", "b"):
        return None
    ones, lost = ("b", "n") if summed == "a" else ("a", "m")
    if shape.split == lost:
        raise ArgumentError(f"--bias_source is {summed}, which every group has the same sums of")
    if any(scales_of(x) in types for x in "ab"):
        raise ArgumentError(f"--bias_source is {summed}, which is not supported with block scales")
    given = {x.name: x for x in product.operands if isinstance(x, Matrices)}
    dtype = types["bias"] if types["bias"] in types["a"].outputs else types["a"].sums
    operands = {name: given[name] for name in (summed, "offsets") if name in given}
    operands[ones] = replace(given[ones], strides=("0",) * len(given[ones].shape))
    operands["d"] = replace(given["d"], dtype=dtype, strides=packed(given["d"].shape))
    kept = product.settings
    settings = Settings(max_sms=kept.max_sms, max_workspace=kept.max_workspace)
    return Sketch.of(product.mode, product.sizes | {lost: 1}, operands, settings)
