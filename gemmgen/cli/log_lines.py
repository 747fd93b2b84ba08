"""Tells apart the kinds of line that one log may hold, and mends those that are almost YAML."""

import re

# hipBLASLt writes every level that is switched on to one stream.
_MESSAGE = re.compile(r"[^#]*\[HIPBLASLT\]\[|rocblaslt (error|warning|info):")
_LOGGED_COMMAND = re.compile(r"hipblaslt-bench +--api_method ")
_LOGGED_ENTRY = re.compile(r"- \{ function: .* call_count: \d+ \}")
# A row of PyTorch's TunableOp has its own name for the problem, and then an entry of a profile.
_TUNABLE_ROW = re.compile(r"(?P<signature>[^#]*),BLAS_PARAMS: - \{(?P<keys>.*)\}\s*")
_TUNABLE_SCALES = "scaleA: f32_r, scaleB: f32_r"


def is_beside_commands(line: str) -> bool:
    """Return whether the library logged this line at another level than that of its commands."""
    return bool(_MESSAGE.match(line) or _LOGGED_ENTRY.match(line))


def as_yaml(line: str) -> str:
    """Return a profile's entry as YAML, nothing for a log's other lines, and any other as it is."""
    if _MESSAGE.match(line) or _LOGGED_COMMAND.match(line) or line.startswith("Validator,"):
        return ""
    if row := _TUNABLE_ROW.fullmatch(line):
        return _tunable_entry(row["signature"], row["keys"])
    # The logger gives grouped_gemm no value, and leaves out the comma before a last stride_e.
    line = re.sub(r"grouped_gemm: +m:", "grouped_gemm: true, m:", line)
    return re.sub(r"(?<=\d) stride_e:", ", stride_e:", line)


def _tunable_entry(signature: str, keys: str) -> str:
    """Return the entry in hipBLASLt's terms, with what only the rest of its row says."""
    keys, is_complex = re.subn(r"(alpha|beta): \((\S+), (\S+)\)", r"\1: \2, \1i: \3", keys)
    if is_complex:
        keys = re.sub(r"(_type: f\d+)_r", r"\1_c", keys)
    if _TUNABLE_SCALES in keys:
        kind = 2 if "_rw_1" in signature else 1
        scales = f"scaleA: {kind}, scaleB: {kind}, bias_vector: {'bias_type' in keys}"
        keys = keys.replace(_TUNABLE_SCALES, scales)
    # The strides are a call's own, so 0 is a shared matrix.
    return f"- {{{keys}, any_stride: true }}"
