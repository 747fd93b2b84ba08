"""Which family keeps a call to batch_invariant.

Each one's `is_invariant` picks the configurations that take the same instructions through k, in the
same order. The family depends on no size and no alignment, since a lone row has no pitch to be
unaligned.
"""

from gemmgen.model.dtypes import HALVES, OCP_FP8, DType
from gemmgen.model.roles import index_of
from gemmgen.model.spec import Spec
from gemmgen.targets.chip import Chip, GpuChip
from gemmgen.targets.gpu.geometry import copy_of
from gemmgen.targets.parts.geometry import has_uneven_sizes


def restricts_choice(spec: Spec) -> bool:
    """int8's sums are exact in any order."""
    return spec.is_batch_invariant and (spec.widened != DType.INT8 or needs_one_tile(spec))


def needs_one_tile(spec: Spec) -> bool:
    """The order in which a row is reduced depends on the tile and its storer."""
    return spec.is_batch_invariant and any(x.reduced == "n" for x in spec.outputs)


def needs_hopper(spec: Spec, chip: Chip | GpuChip) -> bool:
    """Whether that family takes the Spec at any alignment, given the workspace for copies."""
    dtype, is_tf32 = spec.widened, spec.compute == "tf32"
    is_fast = dtype in (*HALVES, *OCP_FP8) or (dtype == DType.FLOAT32 and is_tf32)
    factors = spec["a"], spec["b"]
    rows = [copy_of(x, spec.split, is_tf32).unit_axis for x in factors]
    return (
        restricts_choice(spec)
        and chip.name == "sm_90a"
        and is_fast
        and not (spec.quantized or spec.output_block or spec.is_joined)
        and spec["a"].storage == "array"
        and all(x == "k" if dtype.size == 1 else x for x in rows)
        and not any(x.taken and spec[index_of(x.name)].batch_axes for x in factors)
        and (spec["b"].gate != "interleaved" or spec.across == "n")
    )


def can_stream(spec: Spec) -> bool:
    dtype = spec.widened
    is_real = dtype.parts == 1 and dtype != DType.INT8 and not spec["b"].gate
    is_plain = not (has_uneven_sizes(spec) or spec.has_reductions or spec.is_joined)
    is_plain &= not (spec.quantized or spec.output_block)
    return is_real and is_plain and spec.across == "n" and not spec["b"].picked.strip("k")


def needs_streamed(spec: Spec) -> bool:
    """Whether each problem sums rows of its own choice, which no other family does well."""
    is_a_bag = spec["b"].taken == "k" and bool(spec[index_of("b")].batch_axes)
    return is_a_bag and can_stream(spec)
