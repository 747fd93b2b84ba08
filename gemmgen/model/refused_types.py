"""What to tell a caller whose argument has a type that it can have in no call."""

import re

from gemmgen.model.dtypes import FACTORS, DType

_OF_INDICES = "convert it to int32 or int64"
_OF_OUTPUTS = "leave out both out and out_dtype to get the default type, and convert the result"
# The other arguments are unknown here, so each names only what is right whatever they are.
_ADVICE = {
    "a": f"convert a and b to one of {', '.join(FACTORS)}",
    "b": "convert it to a's type",
    "c": "convert it to the output's type",
    "bias": "convert it to a's type, or to the type of a's sums",
    "extras": "convert it to int64 if it holds integers, and otherwise to a's type",
    "addresses": "convert it to int64",
    **dict.fromkeys(("alpha", "beta"), "pass a number, or convert it to the type of a's sums"),
    **dict.fromkeys(("scale_a", "scale_b", "scale_d"), "convert it to float32"),
    **dict.fromkeys(("offsets", "shape", "strides", "offset"), _OF_INDICES),
    **dict.fromkeys(("out", "out_dtype"), _OF_OUTPUTS),
}


def refusal(argument: str, dtype: str) -> str:
    """The error's text. The argument may be an entry of a list, such as `a[2]`."""
    kind = re.split(r"\W", argument.removeprefix("an entry of "))[0]
    cause = "cannot multiply" if kind in ("a", "b") else "has no kernels for"
    advice = _ADVICE.get(kind, f"the types are {', '.join(DType)}")
    return f"{argument} has type {dtype}, which gemmgen {cause}; {advice}"
