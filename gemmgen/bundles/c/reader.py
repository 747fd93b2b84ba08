"""C that turns a plan's arguments into facts and fields, as `calls/describe.py` does in Python."""

from collections.abc import Iterator

from msgspec.structs import replace

from gemmgen.bundles.c import ignored
from gemmgen.bundles.c.members import (
    batch_axes,
    batch_member,
    is_a_whole_zero_point,
    needs_half_n,
    stride_member,
)
from gemmgen.bundles.c.slots import Slots
from gemmgen.calls.segments import SHORTEST_STEP
from gemmgen.model import facts, fields
from gemmgen.model.dtypes import INTEGERS, NIBBLES
from gemmgen.model.errors import ArgumentError
from gemmgen.model.problem import Problem
from gemmgen.model.roles import Place, index_of, whole_of
from gemmgen.model.spec import Operand, Spec

# An array's size where the tables' smaller ones count. It is even, for a gate.
_UNBOUNDED = 2**31 - 2
_MOST_BATCH_AXES = 8  # With a matrix's two, GG_MOST_AXES.


def reader(name: str, spec: Spec, planned: Problem, slots: Slots, is_edited: bool) -> Iterator[str]:
    """The function that reads a plan's struct into slots.

    A query for the workspace may come before the operands are placed or their tables filled, so
    only one that `is_a_call` has those checked. Edited IR may read what BLAS's rules ignore.
    """
    if len(batch_axes(spec)) > _MOST_BATCH_AXES:
        raise ArgumentError(
            f"{name} has {len(batch_axes(spec))} batch axes that do not merge;"
            f" a bundle takes {_MOST_BATCH_AXES}"
        )
    yield f"static int gg_read_{name}(const {name}_args *given, int64_t *v, int is_a_call) {{"
    yield "  if (!given || given->size != sizeof *given) return GEMMGEN_WRONG_STRUCT;"
    yield f"  {name}_args own = *given, *args = &own;"
    if spec.mode == "grouped" and spec.has_exact_sums:
        promised = "args->largest_k > 0 ? args->largest_k : INT32_MAX"
        yield f"  {slots.value(facts.largest('k'))} = {promised};"
    lines = (
        *_sizes(spec, planned, is_edited),
        *(_joined_depths(spec, slots) if spec.is_joined else ()),
    )
    lines += *_operands(spec, slots, is_edited), *_checks(spec)
    yield from (f"  {line}" for line in lines)
    yield "}"


def _sizes(spec: Spec, planned: Problem, is_edited: bool) -> Iterator[str]:
    counts = [f"args->{batch_member(spec, 'batch_count', x)}" for x in batch_axes(spec)]
    given = [f"args->{'typical_' * (spec.mode == 'grouped')}{axis}" for axis in "mnk"]
    for size in (*counts, *["args->product_count"] * spec.has_segments, *given):
        yield f"if (!gg_is_size({size})) return GEMMGEN_BAD_SIZE;"
    for axis in (x for x in "mnk" if _is_even(spec, x) and spec.mode != "grouped"):
        yield f"if (args->{axis} % 2) return GEMMGEN_BAD_SIZE;"
    yield from () if is_edited else ignored.without_k(spec)
    kept = len(counts) - len(spec.summed_axes)
    yield from _product("count", counts[:kept])
    if spec.is_joined:
        yield from _product("members", counts[kept:] or ["args->product_count"])
    for axis, size in zip("mnk", given, strict=True):
        own = f"({size} + 1) / 2" if spec.width(axis) > 1 else size
        own = (
            f"{size} ? {own} : {max(planned.product_size(axis), 1)}"
            if spec.mode == "grouped"
            else own
        )
        yield f"v[GG_{axis}] = {own};"
    for axis, largest in zip("mn", planned.largest, strict=True):
        least = largest if spec.mode == "grouped" else 0
        if spec.mode == "grouped" and spec.has_reductions:
            promised = f"args->largest_{axis}"
            yield f"if (!gg_is_size({promised}) || !{promised}) return GEMMGEN_BAD_SIZE;"
            yield f"v[GG_largest_{axis}] = {promised} / {spec.width(axis)};"
        else:
            yield f"v[GG_largest_{axis}] = gg_most(v[GG_{axis}], {least});"
    yield f"v[GG_processors] = {planned.max_sms or 'GG_NO_LIMIT'}; /* at most, on a card */"
    yield f"v[GG_knows_sizes] = {int(spec.mode != 'grouped')};"
    # With no groups, a ragged batch still has the output past its last offset to write.
    needed = ["m", "n"] + ["count"] * (spec.packed_axis not in ("m", "n"))
    if not spec.has_reductions:
        yield f"if ({' || '.join(f'!v[GG_{x}]' for x in needed)}) return GG_NOTHING_TO_DO;"
    if spec.packed_axis:
        groups = "gg_most(v[GG_count], 1)"
        yield f"v[GG_{spec.split}] = (v[GG_{spec.split}] + {groups} - 1) / {groups};"


def _product(slot: str, counts: list[str]) -> Iterator[str]:
    yield f"v[GG_{slot}] = {counts[0]};"
    for count in counts[1:]:
        yield f"v[GG_{slot}] = gg_times(v[GG_{slot}], {count});"
        yield f"if (!gg_is_size(v[GG_{slot}])) return GEMMGEN_BAD_SIZE;"


def _joined_depths(spec: Spec, slots: Slots) -> Iterator[str]:
    """C for the k of problems that add up several products, as in `calls/segments.py`."""
    steps = f"gg_times(v[GG_members], v[GG_k] / {SHORTEST_STEP} + 1)"
    yield f"if (!gg_is_size({steps})) return GEMMGEN_BAD_SIZE;"
    longest, among = (
        slots.value(facts.largest("k")),
        "gg_most(v[GG_count], 1)" if spec.has_segments else "1",
    )
    each = longest if spec.mode == "grouped" and spec.has_exact_sums else "v[GG_k]"
    yield f"{longest} = gg_least(v[GG_members] * gg_least({each}, INT32_MAX), INT32_MAX);"
    yield "v[GG_member_k] = v[GG_k];"
    yield f"v[GG_k] = gg_least((v[GG_members] * v[GG_k] + {among} - 1) / {among}, INT32_MAX);"


def _column(spec: Spec, axis: str, is_a_members: bool) -> str:
    return f"args->{'product_' * (spec.has_segments and is_a_members and axis != 'k')}{axis}"


def _is_even(spec: Spec, axis: str) -> bool:
    """Whether an axis runs over pairs: a gate's, or elements that share a byte."""
    packings = (x.block_along(axis) for x in spec.operands if x.dtype in NIBBLES)
    return max([spec.width(axis), *packings]) > 1


def _in_memory(spec: Spec) -> list[Operand]:
    """The operands that are no numbers.

    The outputs come last but for their scales, since each is checked against all before it.
    """
    stored = (x for x in spec.operands if x.storage != "number")
    return sorted(stored, key=lambda x: x in spec.output_scales)


def _operands(spec: Spec, slots: Slots, is_edited: bool) -> Iterator[str]:
    for operand in (x for x in spec.operands if x.storage == "number"):
        name = operand.name
        if is_a_whole_zero_point(operand):
            yield f"if ((uint64_t)args->{name} > UINT8_MAX) return GEMMGEN_BAD_ZERO_POINT;"
        value = f"args->{name}" if operand.dtype in INTEGERS else f"gg_bits(args->{name})"
        yield f"{slots.value(name)} = {value};"
        if operand.dtype.parts > 1:
            yield f"{slots.value(fields.imaginary(name))} = gg_bits(args->{name}_imaginary);"
    in_memory = _in_memory(spec)
    yield "gg_operand operands[] = {"
    for operand in in_memory:
        yield "  {"
        yield from (f"    .{x} = {y}," for x, y in _described(spec, operand).items() if y)
        yield "  },"
    yield "};"
    yield from () if is_edited else ignored.stand_ins(spec, in_memory, slots.__getitem__)
    yield "int status = 0;"
    for number, operand in enumerate(in_memory):
        own_slots = f"v + {slots[facts.base(operand.name)]}"
        yield f"if (!status) status = gg_{operand.storage}({own_slots}, operands + {number});"
        for axis in filter(operand.repeats_along, operand.axes * (operand.storage == "array")):
            yield f"{slots.value(facts.size(operand, axis))} = {_size(spec, operand, axis)};"


def _checks(spec: Spec) -> Iterator[str]:
    yield "if (status || !is_a_call) return status;"
    products = "v[GG_members]" if spec.has_segments else "v[GG_count]"
    for axis in "mnk" if spec.mode == "grouped" else "":
        largest = f"args->largest_{axis}" if spec.has_reductions and axis != "k" else "INT32_MAX"
        counts = {f"args->{axis}": "v[GG_count]", _column(spec, axis, True): products}
        for column, count in counts.items():
            arguments = f"{column}, {count}, {1 + _is_even(spec, axis)}, {largest}"
            yield f"if ((status = gg_check_sizes({arguments}))) return status;"
    if needs_half_n(spec):
        arguments = f"args->half_n, {_column(spec, 'n', True)}, {products}"
        yield f"if ((status = gg_check_halves({arguments}))) return status;"
    if spec.has_segments:
        ends = "args->segments, sizeof *args->segments, v[GG_count]"
        yield f"if ((status = gg_check_cuts({ends}, v[GG_members], 1))) return status;"
        for axis in "mn" if spec.mode == "grouped" else "":
            arguments = f"{ends}, args->{axis}, args->product_{axis}"
            yield f"if ((status = gg_check_members({arguments}))) return status;"
    if spec.split:
        cutter, length = f"args->{spec.cutter}", f"given->{spec.split}"
        arguments = (
            f"{cutter}, sizeof *{cutter}, v[GG_count], {length}, {int(bool(spec.packed_axis))}"
        )
        yield f"if ((status = gg_check_cuts({arguments}))) return status;"
    places = [x.name for x in _in_memory(spec)]
    for name in (x.name for x in spec.operands if x.taken and not x.role.part_of):
        arguments = f"operands + {places.index(index_of(name))}, operands + {places.index(name)}"
        yield f"if ((status = gg_check_index({arguments}))) return status;"
    yield "return gg_check_operands(operands, sizeof operands / sizeof *operands, v[GG_count]);"


def _described(spec: Spec, operand: Operand) -> dict[str, str | int]:
    """The members of an operand's gg_operand."""
    name = operand.name
    is_table, unit = operand.storage == "table", operand.unit_axis
    strides = [stride_member(spec, operand, axis) for axis in operand.axes]
    is_a_member = spec.has_segments and operand.is_of_a_factor
    columns = {
        x: "0" if operand.repeats_along(x) else _column(spec, x, is_a_member) for x in operand.axes
    }
    # The command line's --scaleC makes C an extra.
    may_be_c = operand.role.may_be_the_output or operand.role.place == Place.EXTRA
    described: dict[str, str | int] = {
        "address": f"args->{name}",
        "element": operand.dtype.size,
        "rank": len(operand.axes),
        "unit": operand.axes.index(unit) if unit else -1,
        "is_table": int(is_table),
        "is_ignored": ignored.is_ignored(spec, operand),
        "may_be_the_output": _is_placed_like_the_output(spec, operand) if may_be_c else 0,
        "is_output": int(operand.role.is_written),
        "members": "v + GG_members" * is_a_member,
        **rows_of(operand, spec.split),
    }
    if name == "b" and needs_half_n(spec):
        described["blocks"], columns["n"] = "", "args->half_n"
    if operand.taken:
        described["taken"] = 1 + operand.axes.index(operand.taken)
        described["picks"] = _size(spec, operand, operand.taken)
    if is_table:
        described |= {"offset": f"args->offset_{name}", "alignment": "args->alignment"}
    if is_table and spec.mode == "grouped":
        described |= {
            "length_alignment": "args->length_alignment",
            "is_grouped": 1,
            "reduced": operand.reduced and 1 + operand.axes.index(operand.reduced),
            "halved_columns": sum(
                _is_half_as_wide(spec, operand, axis) << i for i, axis in enumerate(operand.axes)
            ),
            "size_columns": _list(list(columns.values())),
            "stride_columns": _list([f"args->{x}" if x else "0" for x in strides]),
        }
    else:
        sizes = {
            x: "1" if operand.repeats_along(x) else _size(spec, operand, x) for x in operand.axes
        }
        sizes |= {operand.taken: f"args->rows_{whole_of(name)}"} if operand.taken else {}
        described["sizes"] = _list(list(sizes.values()))
        described["strides"] = _list([f"args->{x}" if x else "1" for x in strides])
    return described


def rows_of(operand: Operand, split: str = "") -> dict[str, str | int]:
    """The members of a gg_operand that say where its rows start and how long they are."""
    sides = [str(operand.block_along(x) or "GG_WHOLE") for x in operand.axes if operand.block]
    # The halves of a row of 4-bit elements may meet within a byte.
    is_cut = (split and operand.unit_axis == split) or (operand.has_halved_rows and operand.block)
    return {
        "is_halved": int(operand.has_halved_rows),
        "is_cut": int(bool(is_cut)),
        "blocks": _list(sides),
    }


def _is_placed_like_the_output(spec: Spec, operand: Operand) -> str | int:
    d = spec["d"]
    if d.reduced or (operand.axes, operand.taken) != (d.axes, d.taken):
        return 0
    if not d.taken:
        return 1
    indices = spec[index_of(operand.name)], spec[index_of(d.name)]
    if replace(indices[0], name=indices[1].name) != indices[1]:
        return 0
    members = [[x.name, *(stride_member(spec, x, axis) for axis in x.axes)] for x in indices]
    return " && ".join(f"args->{x} == args->{y}" for x, y in zip(*members, strict=True) if x)


def _is_half_as_wide(spec: Spec, operand: Operand, axis: str) -> bool:
    return spec.width(axis) > 1 and not operand.gate


def _size(spec: Spec, operand: Operand, axis: str) -> str:
    if axis in operand.batch_axes and spec.has_segments and operand.is_of_a_factor:
        return "args->product_count"
    if axis in operand.batch_axes:
        return f"args->{batch_member(spec, 'batch_count', axis)}"
    if spec.mode == "grouped":
        return str(_UNBOUNDED)
    return f"args->{axis}" + " / 2" * _is_half_as_wide(spec, operand, axis)


def _list(values: list[str]) -> str:
    return f"{{{', '.join(values)}}}" if values else ""
