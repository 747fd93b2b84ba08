"""A measurement as hipblaslt-bench prints it, for the scripts that read that tool."""

from gemmgen.cli.flags import PRECISIONS, ProblemFlags
from gemmgen.cli.verify import Verdict
from gemmgen.model.dtypes import DType


def flop(problem: ProblemFlags) -> int:
    return 2 * problem.batch_count * problem.m * problem.n * problem.k


def csv_lines(problem: ProblemFlags, seconds: float, verdict: Verdict | None) -> list[str]:
    stored = {name: problem.stored(name) for name in "abcd"}
    type_name = _type_name(problem.dtype)

    def layout(name: str) -> dict[str, int]:
        return {f"ld{name}": stored[name].pitch, f"stride_{name}": stored[name].stride}

    columns: dict[str, object] = {
        "transA": problem.trans_a.upper(),
        "transB": problem.trans_b.upper(),
        "grouped_gemm": 0,
        "batch_count": problem.batch_count,
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "alpha": problem.alpha,
        **layout("a"),
        "beta": problem.beta,
        **layout("b"),
        **layout("c"),
        **layout("d"),
        **{f"{name}_type": type_name for name in "abcd"},
        "compute_type": _type_name(problem.dtype.sums),
        **dict.fromkeys(("scaleA", "scaleB", "scaleC", "scaleD", "amaxD"), 0),
        **dict.fromkeys(("swizzle_a", "swizzle_b"), 0),
        "activation_type": "none",
        "bias_vector": 0,
        "bias_type": type_name,
        "aux_type": type_name,
        **dict.fromkeys(("rotating_buffer", "flush", "use_gpu_timer"), 0),
        "hipblaslt-Gflops": flop(problem) / 1e9 / seconds,
        "hipblaslt-GB/s": problem.stored_bytes / 2**30 / seconds,
        "us": seconds * 1e6,
    }
    if verdict:
        atol, rtol = verdict.tolerances or ("failed", "failed")
        columns["CPU-Gflops"] = flop(problem) / 1e9 / verdict.reference_seconds
        columns["CPU-us"] = verdict.reference_seconds * 1e6
        columns |= {"norm_error": verdict.norm_error, "atol": atol, "rtol": rtol}
    row = (f"{x:g}" if isinstance(x, float) else str(x) for x in columns.values())
    return ["[0]:" + ",".join(columns), "    " + ",".join(row)]


def _type_name(dtype: DType) -> str:
    return next(name for name, known in PRECISIONS.items() if known == dtype)
