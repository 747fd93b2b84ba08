"""The flags that the keys of one case stand for."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gemmgen.cli.line_parser import problem_flags
from gemmgen.cli.words import ADAPTIVE_SETTINGS, REFUSED, STEERING_SWITCHES
from gemmgen.model.errors import ArgumentError

_FOR_THE_HARNESS = """name category gpu_arch gpu_arch_exclude known_bug_platforms call_count
solution_Name kernel_name threads streams devices threads_streams timing unit_check pad fortran algo
norm_check_assert use_ext use_ext_setproblem user_allocated_workspace workspace_size
print_solution_found matmul_algo tensile_solution_selection_method solution_index_list
skip_screen_prepass requires_streamk allow_no_solution placement placement_offset fast_check_repeat
fast_check_inject integer_exact_pattern"""
FOR_THE_HARNESS = frozenset(_FOR_THE_HARNESS.split())

_RENAMED = {
    **dict.fromkeys(("norm_check", "allclose_check", "fast_check"), "verify"),
    **{"M": "sizem", "N": "sizen", "K": "sizek", "swizzle_a": "swizzleA", "swizzle_b": "swizzleB"},
    **{"requested_solution_num": "requested_solution", "gsu_vector": "splitk", "wgm_vector": "wgm"},
    **{name: f"adaptive_{name}" for name in ADAPTIVE_SETTINGS},
    "ulp_check": "ulp",
}
# These have no flag. Each has one value that asks for nothing, and why any other is refused.
_ONLY = {
    **{f"batch_offset_{x}": (0, "pointers take no offset here") for x in "abcd"},
    "a2a_world": (1, "a problem runs on one device"),
    "a2a_extent": (0, "a problem runs on one device"),
}
_OPTIONAL = re.compile(
    r"trans[AB]|(bias|aux|scale)_type|compute_input_type[AB]|ld[a-e]|stride_[a-e]"
)
_UNSET = ("hipblaslt_datatype_invalid", "invalid", "non-supported type", "*", "", None)
_SCALE_KINDS = {
    **{"none": "0", "Scalar": "1", "Vector": "2", "Block": "3"},
    **{"Block_32_UE8M0": "3", "Block_16_UE8M0": "4", "Block_32_UE4M3": "5", "Block_16_UE4M3": "6"},
    **{"Block_32_UE5M3": "7", "Block_16_UE5M3": "8", "Block_32_UE8M0_32_8_EXT": "1001"},
    **{"Block_32": "1006", "Block_64": "1007", "Block_128": "1008"},
    **{"Block_32_ZP": "1009", "Block_64_ZP": "1010", "Block_128_ZP": "1011"},
}
_ALPHA_IS_A_VECTOR = 4


class Groups(tuple[Any, ...]):
    """A value for each group of one case, where a list would make a case of each."""


def states_the_problem(key: str) -> bool:
    return key in _ONLY or _flag(key) in problem_flags() or _flag(key) in REFUSED


def words_of(case: Mapping[str, Any]) -> Iterator[str]:
    yield from ("--initialization", "rand_int")
    for key, value in _in_the_tests_terms(dict(case)).items():
        flag = _flag(key)
        if value in _UNSET and _OPTIONAL.fullmatch(key):
            continue
        if value is None:
            raise ArgumentError(f"{key} has no value")
        if key in _ONLY:
            if value != _ONLY[key][0]:
                raise ArgumentError(f"{key} is not supported: {_ONLY[key][1]}")
        elif problem_flags().get(flag) or flag in STEERING_SWITCHES or flag in REFUSED:
            if not isinstance(value, int):
                raise ArgumentError(f"{key} is {value!r}; it must be true or false")
            yield from [flag] * bool(value)
        else:
            for each in value if isinstance(value, Groups) else [value]:
                yield from (flag, _text(key, each))


def _flag(key: str) -> str:
    return f"--{_RENAMED.get(key, key)}"


def _in_the_tests_terms(case: dict[str, Any]) -> dict[str, Any]:
    """Return the case with the keys that hipBLASLt's tests have for what only logs write."""
    if "activation_arg0" in case:
        # A profile counts a clamp's bounds from 0, and the flags count them from 1.
        case["activation_arg2"] = case.get("activation_arg1", math.inf)
        case["activation_arg1"] = case.pop("activation_arg0")
    # Whether a scalar is on the host or on the device does not change the product.
    if case.pop("pointer_mode", 0) == _ALPHA_IS_A_VECTOR:
        case["scaleAlpha_vector"] = True
    if "activation" in case:
        # TunableOp writes this key for a product with a bias, and for no other.
        case |= {"activation_type": str(case.pop("activation")).lower(), "bias_vector": True}
    if case.get("bias_type") == "xf32_r":
        # With no bias, TunableOp writes the compute type there.
        case["bias_type"] = "f32_r"
    return case


def _text(key: str, value: Any) -> str:
    if key in ("alpha", "alphai", "beta", "betai") and isinstance(value, float):
        # In the tests, NaN stands for a zero that must hide the NaNs in its operand.
        return "0" if math.isnan(value) else str(value)
    text = str(int(value) if isinstance(value, bool) else value)
    if key in ("scaleA", "scaleB"):
        if text == "f32_r":
            raise ArgumentError(
                f"{key} is f32_r, which may be one value or a vector;"
                " write 1 or 2, or give TunableOp's own file, which says"
            )
        return _SCALE_KINDS.get(text, text)
    return re.sub("^c_|_fast|_pedantic", "", text) if key == "compute_type" else text
