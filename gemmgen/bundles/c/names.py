"""What goes into C from elsewhere: checked names, and text that stays text."""

import re
from collections.abc import Sequence

from gemmgen.model.errors import ArgumentError

# The keywords of C and C++, and what the sources call or a program must define.
_TAKEN = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept
const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default
delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
public register reinterpret_cast requires restrict return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
union unsigned using virtual void volatile while xor xor_eq main linux unix NULL args stream v abs
atoi calloc clock div exit free getenv index labs malloc memcpy memmove memset rand random select
strcmp strcspn strlen strtol system time access alarm asprintf close dup errno fclose fopen fork
fscanf getline kill link nice open pause pipe printf raise read remove rename rewind signal sleep
stderr stdin stdout strrchr strsep strstr sync syscall truncate unlink write
"""
_RESERVED = re.compile(r"(gg|gemmgen|omp|pthread|sched)_.*|(GG|GEMMGEN|CU).*|(cu|hip)[A-Z].*|.*_t")
_LONGEST = 100


def check_names(names: Sequence[object]) -> None:
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise ArgumentError(
                f"the name {name!r} must be a C identifier: a letter, then letters, digits and _"
            )
        if name in _TAKEN.split() or _RESERVED.fullmatch(name) or len(name) > _LONGEST:
            raise ArgumentError(f"the name {name!r} is too long, or has a meaning in C already")
        for derived in (x for x in (f"{name}_args", f"{name}_workspace") if x in names):
            raise ArgumentError(f"the name {derived!r} is needed in C by the plan {name!r}")


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", text)


def comment(text: str) -> str:
    return f"/* {re.sub(r'[^ -)+->@-Z_-z]', '.', text)} */"


_ESCAPES = [chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in range(256)]
_BYTES_IN_A_LINE = 512


def string(data: bytes) -> str:
    lines = (data[i : i + _BYTES_IN_A_LINE] for i in range(0, len(data) or 1, _BYTES_IN_A_LINE))
    return "\n".join(f'"{"".join(map(_ESCAPES.__getitem__, line))}"' for line in lines)
