"""The BLAS's functions, each stated once and written as C and as Fortran."""

import textwrap
from collections.abc import Iterable, Iterator
from typing import NamedTuple

CONSTANTS = {
    "GEMMGEN_ROW_MAJOR": 101,
    "GEMMGEN_COL_MAJOR": 102,
    "GEMMGEN_NO_TRANS": 111,
    "GEMMGEN_TRANS": 112,
    "GEMMGEN_CONJ_TRANS": 113,
    "GEMMGEN_OP_N": 0,
    "GEMMGEN_OP_T": 1,
    "GEMMGEN_OP_C": 2,
}
"""CBLAS's values, and then cuBLAS's."""

# Each parameter's name, and its kind unless that is an int.
_ON_THE_CPU = {
    "gemm_batch_strided": """layout transa transb m n k alpha:scalar a:input lda stridea b:input ldb
        strideb beta:scalar c:output ldc stridec batch_size""",
    "gemm_batch": """layout transa:ints transb:ints m:ints n:ints k:ints alpha:input a:inputs
        lda:ints b:inputs ldb:ints beta:input c:outputs ldc:ints group_count group_size:ints""",
}
_ON_A_CARD = {
    "gemmStridedBatched": """stream:stream transa transb m n k alpha:scalar a:input lda
        stridea:long b:input ldb strideb:long beta:scalar c:output ldc stridec:long batch_count""",
    "gemmBatched": """stream:stream transa transb m n k alpha:scalar a:inputs lda b:inputs ldb
        beta:scalar c:outputs ldc batch_count""",
}
_C_TYPES = {"s": "float", "d": "double"}
_FORTRAN_TYPES = {
    "s": "real(c_float)",
    "d": "real(c_double)",
    "c": "complex(c_float_complex)",
    "z": "complex(c_double_complex)",
    "h": "integer(c_int16_t)",
}
_WIDTH = 100


class Function(NamedTuple):
    letter: str
    stem: str

    @property
    def is_on_a_card(self) -> bool:
        return self.stem in _ON_A_CARD

    @property
    def name(self) -> str:
        return (
            f"gemmgen{self.letter.upper() if self.is_on_a_card else '_' + self.letter}{self.stem}"
        )

    @property
    def kinds(self) -> dict[str, str]:
        words = (_ON_THE_CPU | _ON_A_CARD)[self.stem].split()
        return {name: kind or "int" for name, _, kind in (x.partition(":") for x in words)}

    def is_a_value(self, kind: str) -> bool:
        return kind == "scalar" and self.letter in _C_TYPES and not self.is_on_a_card

    def prototype(self) -> str:
        parameters = (
            f"{self._c_type(kind)}{name}".replace(" ", "\0") for name, kind in self.kinds.items()
        )
        lines = textwrap.wrap(
            f"int {self.name}({', '.join(parameters)})", _WIDTH, subsequent_indent="    "
        )
        return "\n".join(lines).replace("\0", " ")

    def definition(self) -> str:
        given = ", ".join("&" * self.is_a_value(kind) + name for name, kind in self.kinds.items())
        return f"{self.prototype()} {{\n  return gg_{self.stem}(&gg_{self.letter}, {given});\n}}"

    def interface(self) -> Iterator[str]:
        head = f"function {self.name}({', '.join(self.kinds)})"
        yield from (f"{x} &" for x in textwrap.wrap(head, _WIDTH - 6, subsequent_indent="    "))
        yield f'    bind(c, name="{self.name}") result(status)'
        yield "  import"
        yield from (f"  {self._in_fortran(kind, name)}" for name, kind in self.kinds.items())
        yield "  integer(c_int) :: status"
        yield "end function"

    def _c_type(self, kind: str) -> str:
        """A parameter's C type. Libraries' complex and half types differ, so those are void."""
        element = _C_TYPES.get(self.letter, "void")
        if self.is_a_value(kind):
            return f"{element} "
        if kind in ("inputs", "outputs") and element == "void":
            return "const void *"
        return {
            "int": "int ",
            "long": "long long ",
            "ints": "const int *",
            "stream": "void *",
            "scalar": f"const {element} *",
            "input": f"const {element} *",
            "output": f"{element} *",
            "inputs": f"const {element} *const *",
            "outputs": f"{element} *const *",
        }[kind]

    def _in_fortran(self, kind: str, name: str) -> str:
        element = _FORTRAN_TYPES[self.letter]
        if self.is_a_value(kind):
            return f"{element}, value :: {name}"
        if self.is_on_a_card and kind not in ("int", "long", "scalar"):
            return f"type(c_ptr), value :: {name}"
        return {
            "int": f"integer(c_int), value :: {name}",
            "long": f"integer(c_long_long), value :: {name}",
            "ints": f"integer(c_int), intent(in) :: {name}(*)",
            "scalar": f"{element}, intent(in) :: {name}",
            "input": f"{element}, intent(in) :: {name}(*)",
            "output": f"{element}, intent(inout) :: {name}(*)",
            "inputs": f"type(c_ptr), intent(in) :: {name}(*)",
            "outputs": f"type(c_ptr), intent(in) :: {name}(*)",
        }[kind]


def functions(letters: Iterable[str], is_on_a_card: bool) -> list[Function]:
    return [
        Function(x, stem) for x in letters for stem in (_ON_A_CARD if is_on_a_card else _ON_THE_CPU)
    ]
