"""C that folds a call's batch axes, as `calls/folding.py` did the plan's, if its strides allow."""

from collections.abc import Iterator
from functools import reduce

from gemmgen.bundles.c.reader import rows_of
from gemmgen.bundles.c.slots import COMMON, Slots
from gemmgen.model import facts, fields
from gemmgen.model.problem import Fold
from gemmgen.model.spec import BATCH_AXES, Operand, Spec

Levels = dict[str, tuple[str, ...]]
"""For each folded axis, the given axes that it steps through, as in a Fold."""


def fold_function(
    name: str, fold: Fold, given: Spec, folded: Spec, old: Slots, new: Slots
) -> Iterator[str]:
    """The function that replaces the slots of the call as given, and says whether it could."""
    batch = *(fold.batch or [""]), *given.summed_axes
    levels: Levels = {axis: (x,) for axis, x in zip(BATCH_AXES, batch, strict=False)}
    levels |= {"m": fold.m, "n": fold.n, "k": ("k",)}
    yield f"static int {name}(int64_t *v) {{"
    yield "  int64_t w[GG_SLOTS] = {0};"
    yield "  int folds = 1;"
    yield f"  memcpy(w, v, {len(COMMON)} * sizeof *w);"
    for operand in folded.operands:
        if operand.storage == "array":
            lines = *_axes(operand, given, levels, old), *_array(operand, old, new)
            yield from ("  {", *(f"    {line}" for line in lines), "  }")
        else:
            for field in (operand.name, fields.imaginary(operand.name)):
                yield f"  w[{new[field]}] = {old.value(field)};"
    output = folded["d"]
    sizes = {axis: f"w[{new[facts.size(output, axis)]}]" for axis in output.axes}
    yield f"  w[GG_count] = {' * '.join(sizes[x] for x in output.batch_axes)};"
    for side in "mn":
        yield f"  w[GG_{side}] = w[GG_largest_{side}] = {sizes[side]};"
        if len(levels[side]) > 1:
            length = " * ".join(old.value(facts.size(given["d"], x)) for x in levels[side][-1])
            places = ", ".join(f"w + {new[field]}" for field in fields.runs(side))
            yield f"  if (folds) gg_runs({length}, {places});"
    yield "  if (folds) memcpy(v, w, sizeof w);"
    yield "  return folds;"
    yield "}"


def _axes(operand: Operand, given: Spec, levels: Levels, old: Slots) -> Iterator[str]:
    """Declares each folded axis of an array, and tests its strides."""
    before = given[operand.name]

    def step(axis: str) -> str:
        return old.value(facts.stride(before, axis)) if axis in before.axes else "0"

    def dimension(axis: str) -> str:
        size = old.value(facts.size(before if axis in before.axes else given["d"], axis))
        return f"(gg_axis){{{size}, {step(axis)}}}"

    def joined(letters: str) -> str:
        each = [*map(dimension, letters)] or ["(gg_axis){1, 0}"]
        return reduce(lambda outer, inner: f"gg_join({outer}, {inner}, &folds)", each)

    absent = "".join(x for side in "mn" if side not in operand.axes for x in levels[side])
    yield from (f"folds &= !{step(x)};" for x in absent if x in before.axes)
    for axis in operand.axes:
        whole = joined("".join(levels[axis]))
        if axis in operand.picked:
            yield f"const gg_axis runs_{axis} = {joined(levels[axis][0])};"
            yield f"const gg_axis run_{axis} = {joined(levels[axis][1])};"
            whole = f"{{runs_{axis}.size * run_{axis}.size, run_{axis}.step}}"
        yield f"const gg_axis along_{axis} = {whole};"
        yield f"folds &= gg_is_size(along_{axis}.size);"
    if unit := operand.unit_axis:
        yield f"folds &= along_{unit}.size <= 1 || along_{unit}.step == {operand.dtype.size};"


def _array(operand: Operand, old: Slots, new: Slots) -> Iterator[str]:
    name, size, unit = operand.name, operand.dtype.size, operand.unit_axis
    described = {
        "address": f"(const void *)(intptr_t){old.value(fields.address(name))}",
        "element": size,
        "rank": len(operand.axes),
        "unit": operand.axes.index(unit) if unit else -1,
        **{member: x for member, x in rows_of(operand).items() if x},
        "sizes": f"{{{', '.join(f'along_{x}.size' for x in operand.axes)}}}",
        "strides": f"{{{', '.join(f'along_{x}.step / {size}' for x in operand.axes)}}}",
    }
    own = f"w + {new[facts.base(name)]}"
    yield f"const gg_operand x = {{{', '.join(f'.{x} = {y}' for x, y in described.items())}}};"
    yield f"folds = folds && !gg_array({own}, &x);"
    for axis in operand.picked:
        gap = new[fields.gap(name, operand.axes.index(axis))]
        yield f"w[{gap}] = gg_pick_runs({own}, runs_{axis}, run_{axis}, {int(axis == unit)});"
