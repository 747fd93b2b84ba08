"""What to tell a caller whose argument has a type that it can have in no call."""

import re

from gemmgen.model.dtypes import OF_ARRAYS
from gemmgen.model.roles import ARGUMENTS

_ADVICE = {name: role.types.advice for name, role in ARGUMENTS.items()}
_ADVICE |= {"out_dtype": _ADVICE["out"], "addresses": "convert it to int64"}
_ADVICE |= dict.fromkeys(("shape", "strides", "offset"), _ADVICE["offsets"])


def refusal(argument: str, dtype: str) -> str:
    """The error's text. The argument may be an entry of a list, such as `a[2]`."""
    kind = re.split(r"\W", argument.removeprefix("an entry of "))[0]
    cause = "cannot multiply" if kind in ("a", "b") else "has no kernels for"
    advice = _ADVICE.get(kind, f"the types are {', '.join(OF_ARRAYS)}")
    if kind in ("a", "b") and re.search("uint[48]|float4", dtype):
        advice += "; or give its bytes to Quantized, with their scales"
    return f"{argument} has type {dtype}, which gemmgen {cause}; {advice}"
