"""`--input`: edited IR, and the problem that it is for.

`gemmgen ir` starts the linalg stage with a comment that has its flags.
"""

import re
import shlex
from collections.abc import Iterator

from gemmgen.cli.flags import Given
from gemmgen.cli.ir_signature import flags_for
from gemmgen.cli.line_parser import problem_flags, spellings
from gemmgen.cli.problem import terms_of

_START = "// gemmgen ir"
_LINE = re.compile(rf"^{_START}( -.*)?$", re.M)
# These say how to run a problem, or where it was found. A configuration suits only one target.
_NOT_THE_PROBLEM = """config verify iters cold_iters rotating initialization device lines yaml
print_kernel_info log_function_name"""


def with_its_flags(text: str, given: Given) -> str:
    return " ".join([_START, *shlex.join(_words(given)).split()]) + f"\n{text}"


def stated_by(text: str, given: Given) -> str:
    """The flags that the IR adds to those `given`; none if it states operands in other terms."""
    if not (line := _LINE.search(text)):
        return "" if terms_of(given) else shlex.join(flags_for(text, given))
    own = "outright" if re.search(r" --(array|table) ", line[0]) else "hipblaslt"
    return line[1] or "" if terms_of(given) in ("", own) else ""


def _words(given: Given) -> Iterator[str]:
    for name, value in given.items():
        flag = spellings()[name]
        for each in value if isinstance(value, list | tuple) else [value]:
            if name not in _NOT_THE_PROBLEM.split():
                yield from [flag] if problem_flags()[flag] else [flag, str(each)]
