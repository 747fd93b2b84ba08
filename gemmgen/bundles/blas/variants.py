"""The calls that a BLAS needs a plan for. All are column-major: C turns a row-major one round."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from msgspec.structs import replace

from gemmgen.calls.options import Settings
from gemmgen.model.dtypes import DType
from gemmgen.model.problem import WIDEST_ACCESS, Alignment, Problem
from gemmgen.model.roles import Mode
from gemmgen.model.selection import Sizes
from gemmgen.sketches.sketch import Matrices, Sketch

LETTERS = {
    "s": DType.FLOAT32,
    "d": DType.FLOAT64,
    "c": DType.COMPLEX64,
    "z": DType.COMPLEX128,
    "h": DType.FLOAT16,
}
_LEAST = Sizes(2, 2, 2, 2)
"""The least sizes that fix a Spec. With a size of 1, either axis could be the contiguous one."""


class Variant(NamedTuple):
    """One call of the BLAS that has a plan. `transposes` has N, T or C for each factor."""

    letter: str
    mode: Mode
    transposes: str
    has_c: bool = True

    @property
    def name(self) -> str:
        return f"gg_{self.letter}_{self.mode}_{self.transposes}" + "_without_c" * (not self.has_c)

    def sketch(self, sizes: Sizes = _LEAST) -> Sketch:
        """The call on packed matrices. A table's entries are only as aligned as their elements."""
        dtype, operands = LETTERS[self.letter], {}
        for name, axes, how in zip(
            "abcd", ("mk", "kn", "mn", "mn"), f"{self.transposes}NN", strict=True
        ):
            strides = ("1", axes[0]) if how == "N" else (axes[1], "1")
            if self.mode == "strided":
                own = Matrices(name, dtype, "array", ("p", *axes), (axes, *strides))
            else:
                own = Matrices(name, dtype, "table", tuple(axes), strides, dtype.size)
            operands[name] = replace(own, conjugate=how == "C")
        given = {name: x for name, x in operands.items() if name != "c" or self.has_c}
        return Sketch.of(self.mode, dict(zip("pmnk", sizes, strict=True)), given, Settings())

    def problem(self, sizes: Sizes = _LEAST) -> Problem:
        """The Problem at these sizes, which always has the variant's one Spec."""
        found = self.sketch(sizes).problem({})
        if 1 not in sizes:
            return found
        spec, element = self.problem().spec, min(LETTERS[self.letter].size, WIDEST_ACCESS)
        alignments = (
            own if x == y else Alignment(element, element)
            for own, x, y in zip(found.alignments, found.spec.operands, spec.operands, strict=True)
        )
        return replace(found, spec=spec, alignments=tuple(alignments))


def letters_on(is_a_card: bool) -> str:
    return "sdcz" + "h" * is_a_card


def variants(letter: str, is_a_card: bool) -> Iterator[tuple[Variant, bool, bool]]:
    """A letter's variants, each with whether it has kernels for any size, and for exact shapes.

    Kernels read C whatever beta is. On a card that is a quarter of a small product's traffic, while
    a processor fetches what it writes anyway.
    """
    each = "NTC" if LETTERS[letter].parts > 1 else "NT"
    for transposes in map("".join, product(each, repeat=2)):
        yield Variant(letter, "strided", transposes), True, True
        yield Variant(letter, "array", transposes), is_a_card, True
        if is_a_card:
            yield Variant(letter, "strided", transposes, has_c=False), False, True
            yield Variant(letter, "array", transposes, has_c=False), False, True
        else:
            yield Variant(letter, "grouped", transposes), True, False
