"""A measurement as hipblaslt-bench prints it, for the scripts that read that tool."""

from collections.abc import Mapping

import numpy as np

from gemmgen.cli.hipblaslt.layout import Stored
from gemmgen.cli.hipblaslt.types import types_of
from gemmgen.cli.problem import Line
from gemmgen.cli.values import TYPE_NAMES
from gemmgen.measure.scratch import Scratch
from gemmgen.measure.verify import Verdict
from gemmgen.sketches.extents import value_of
from gemmgen.sketches.sketch import Matrices

_OPERATIONS_IN_AN_ACTIVATION = {"relu": 1, "gelu": 9}


def operations(line: Line, scratch: Scratch) -> float:
    problem, spec = scratch.problem, scratch.problem.spec
    if spec["a"].storage == "table":
        results = _volume(scratch.entry_sizes, "mn")
        terms = _volume(scratch.member_sizes, "mnk")
    else:
        results = np.prod(list(problem.shape("d").values()), dtype=float)
        if counts := scratch.regions.get("counts"):
            rows = counts.views(scratch.memory["counts"])[0].sum()
            results *= rows / max(problem.count * problem.whole_length, 1)
        # Groups that cut k share it, and a problem that adds up products has one for each.
        depths = 1 if spec.split == "k" else problem.products
        terms = results * problem.shape("a")["k"] * depths / max(problem.count, 1)
    activating = _OPERATIONS_IN_AN_ACTIVATION.get(line.flags.activation, 0)
    return float(2 * spec.real_products * terms + activating * results)


def columns(
    line: Line, scratch: Scratch, seconds: float, verdict: Verdict | None
) -> dict[str, object]:
    flags, shape, spec = line.flags, line.shape, scratch.problem.spec
    operands = {x.name: x for x in line.sketch.operands if isinstance(x, Matrices)}
    stored = line.stored or {x: _stored(operands.get(x, operands["d"])) for x in "abcd"}
    types = {
        x: TYPE_NAMES[operands.get(x, operands["d"]).dtype][0] for x in (*"abcd", "bias", "d1")
    }
    numbers = {name: x.value.real for name, x in scratch.numbers.items()}
    second = "d" if line.stored else "d1"
    rate = operations(line, scratch) / 1e9

    def value(extent: str) -> object:
        """An extent's value: a tuple for groups, and 0 for what only the device knows."""
        found = value_of(extent, line.sketch.largest)
        each = np.broadcast_to(0 if found is None else found, shape.groups * shape.repeats)
        return (
            tuple(each[:: shape.repeats].tolist())
            if shape.groups > 1 and each.size
            else int(each[:1].sum())
        )

    def layout(name: str) -> dict[str, object]:
        return {
            f"ld{name}": value(stored[name].pitch),
            f"stride_{name}": value(stored[name].stride),
        }

    found: dict[str, object] = {
        **({"function": "matmul"} if flags.log_function_name else {}),
        "transA": stored["a"].transpose,
        "transB": stored["b"].transpose,
        "grouped_gemm": shape.groups * (shape.mode == "grouped"),
        "batch_count": scratch.problem.count // shape.groups,
        **{axis: value(axis) for axis in "mnk"},
        "alpha": float(numbers.get("alpha", flags.alpha)),
        **layout("a"),
        "beta": float(numbers.get("beta", flags.beta)),
        **layout("b"),
        **layout("c"),
        **layout("d"),
        **{f"{name}_type": types[name] for name in "abcd"},
        "compute_type": "xf32_r" if spec.compute == "tf32" else TYPE_NAMES[spec.dtype.sums.real][0],
        **{f"scale{x.upper()}": getattr(flags, f"scale_{x}") for x in "abcd"},
        "amaxD": int(flags.amax_d),
        **dict.fromkeys(("swizzle_a", "swizzle_b"), 0),
        "activation_type": flags.activation,
        "bias_vector": int(flags.bias_vector or "bias" in operands),
        "bias_type": types["bias"] if flags.bias_type == "default" else flags.bias_type,
        "aux_type": TYPE_NAMES[types_of(flags)["e"]][0]
        if line.stored and flags.use_e
        else types[second],
        "rotating_buffer": flags.rotating,
        **dict.fromkeys(("flush", "use_gpu_timer"), 0),
        "hipblaslt-Gflops": rate / seconds,
        "hipblaslt-GB/s": scratch.size / 2**30 / seconds,
        "us": seconds * 1e6,
    }
    if verdict:
        atol, rtol = verdict.tolerances or ("failed", "failed")
        found["CPU-Gflops"] = rate / verdict.reference_seconds if verdict.reference_seconds else 0.0
        found["CPU-us"] = verdict.reference_seconds * 1e6
        found |= {"norm_error": verdict.norm_error, "atol": atol, "rtol": rtol}
    return found


def csv_lines(found: Mapping[str, object]) -> list[str]:
    row = (f"{x:g}" if isinstance(x, float) else str(x).replace(" ", "") for x in found.values())
    return ["[0]:" + ",".join(found), "    " + ",".join(row)]


def _volume(sizes: Mapping[str, np.ndarray], axes: str) -> float:
    """The sum, over a table's entries, of the product of their sizes along the axes."""
    return float(np.prod([sizes[axis] for axis in axes], 0, dtype=float).sum())


def _stored(operand: Matrices) -> Stored:
    """The BLAS layout that comes nearest to an operand's."""
    *batch, down, across = ("0",) * (3 - len(operand.strides)) + operand.strides
    transpose, pitch = ("T", down) if across == "1" and down != "1" else ("N", across)
    return Stored(("", ""), transpose, pitch.rstrip("B"), batch[-1].rstrip("B"))
