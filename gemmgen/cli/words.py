"""Takes out of a pasted line what only hipblaslt-bench can use, and respells the rest."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gemmgen.model.errors import ArgumentError

ADAPTIVE_SETTINGS = (
    *("warmup_time", "sample_time", "measure_time", "max_measure_time", "min_iters", "max_iters"),
    *("noise_threshold", "stability_threshold", "stability_window", "stability_interval"),
)
STEERING_SWITCHES = (
    *("--flush", "--use_gpu_timer", "--use_user_args", "--HMM", "--dump_matrix", "--adaptive"),
    "--ulp",
)
STEERING_OPTIONS = (
    *("--algo_method", "--api_method", "--solution_index", "--requested_solution"),
    *("--skip_slow_solution_ratio", "--splitk", "--wgm", "--uniform_summation_order"),
    *("--sm_count_target", "--hybrid_assignment_policy", "--streamk_tile_scheduling"),
    *("--cotenant-cus", "--cotenant-max-occupancy"),
    *("--scale_type", "--function_filter"),
    *(f"--adaptive_{name}" for name in ADAPTIVE_SETTINGS),
)
REFUSED = {
    **dict.fromkeys(("--amaxScaleA", "--amaxScaleB"), "give the scale itself, with --scaleA or B"),
    **dict.fromkeys(("--swizzleA", "--swizzleB"), "that layout is hipBLASLt's own"),
    "--scaleE": "the auxiliary output takes no scale",
    "--data": "give the YAML that it was made from to --yaml",
}
_SCALES = ("--scaleA", "--scaleB", "--scaleC", "--scaleD")
_PROGRAM = re.compile(r"hipblaslt-bench(\.exe)?$")
_LISTS = ("--target", "--blas", "--shape")
_PATHS = ("--from", "--yaml", "--input", "--output", "-o")


class Words(NamedTuple):
    """The words to parse, and the flags that were `ignored`."""

    kept: list[str]
    ignored: list[str]


def respelled(words: Sequence[str]) -> Words:
    left, kept, ignored = list(reversed(words)), list[str](), []
    while left:
        word, following = left.pop(), left[-1] if left else "-"
        flag, equals, _ = word.partition("=")
        if flag in REFUSED:
            raise ArgumentError(f"{flag} is not supported: {REFUSED[flag]}")
        if flag in STEERING_OPTIONS + STEERING_SWITCHES:
            ignored.append(flag)
            # There are no columns of ULPs here, but the check that they imply is made.
            kept += ["--verify"] * (flag == "--ulp")
            has_value = flag in STEERING_OPTIONS and not equals
            if has_value and (not left or left.pop().startswith("--")):
                raise ArgumentError(f"{flag} needs a value")
        elif _PROGRAM.search(word) and "".join(kept[-1:]) not in _PATHS:
            continue
        elif word in _SCALES and following.startswith("-"):
            # The library logs these bare.
            kept += [word, "1"]
        elif word in ("-v", "--verify") and following in ("0", "1"):
            # Older releases took a number.
            kept += [word] * int(left.pop())
        elif len(kept) > 1 and kept[-2] in _LISTS and not word.startswith("-"):
            kept += [kept[-2], word]
        else:
            kept.append("--batch_count" if word == "--batch" else word)
    return Words(kept, ignored)
