"""`gemmgen build --blas`."""

import re
from collections.abc import Sequence

from typer import echo

from gemmgen.bundles.blas.building import write_blas
from gemmgen.bundles.blas.selecting import Shape
from gemmgen.bundles.blas.variants import LETTERS, letters_on
from gemmgen.cli.flags import Given
from gemmgen.cli.line_parser import spellings
from gemmgen.cli.places import chips_named
from gemmgen.cli.values import one_of
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import LARGEST_SIZE
from gemmgen.targets.chip import CpuChip


def build(
    words: Sequence[str], shapes: Sequence[str], given: Given, targets: Sequence[str], folder: str
) -> None:
    """Writes a BLAS for the letters in `words`. `given` are the command's other flags."""
    letters, chips = [x for word in words for x in word.split(",")], chips_named(targets)
    for name in (x for x in given if x != "workspace"):
        raise ArgumentError(f"{spellings().get(name, f'--{name}')} has no meaning with --blas")
    offered = {chip.name: letters_on(not isinstance(chip, CpuChip)) for chip in chips}
    for letter in letters:
        one_of("--blas", letter, LETTERS)
        if not any(letter in x for x in offered.values()):
            raise ArgumentError(f"--blas {letter} needs a GPU among the targets")
    for target in (x for x, own in offered.items() if set(own).isdisjoint(letters)):
        raise ArgumentError(f"--blas {' '.join(letters)} has no function for {target}")
    wanted = write_blas(letters, chips, [*map(_shape, shapes)], given.get("workspace"), folder)
    for target in offered:
        recipes = {y for x in wanted if x.routing.target == target for y, _ in x.kernels}
        echo(f"blas: {len(recipes)} kernels for {target}")


def _shape(text: str) -> Shape:
    if found := re.fullmatch(r"([0-9]{1,10})x([0-9]{1,10})x([0-9]{1,10})", text):
        m, n, k = map(int, found.groups())
        if min(m, n, k) and max(m * n, m * k, k * n) <= LARGEST_SIZE:
            return m, n, k
    raise ArgumentError(
        f"--shape is {text!r}; it must be MxNxK, with 1 to {LARGEST_SIZE} elements in a matrix"
    )
