"""A factor's quantized format: by its name, or by hipblaslt-bench's number for its scales."""

from typing import NamedTuple

from gemmgen.cli.flags import Flags, Given
from gemmgen.cli.values import TYPE_NAMES, one_of, type_of
from gemmgen.model.dtypes import FP8, DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import BLOCK_SIDES, BYTES, SCALES, WHOLE
from gemmgen.sketches.line import WHOLE_SIDE


class Format(NamedTuple):
    """How a factor is quantized.

    A block is a `group` along k, of so many `lines`: A's rows or B's columns.

    With no type, scales have the model's. Unsigned elements have one `zero` point for all blocks,
    or else one for each.
    """

    element: DType
    scales: DType | None
    group: int
    lines: int = 1
    zero: int | None = None


NAMED = {
    "block_fp8": Format(DType.E4M3, DType.FLOAT32, 128, lines=128),
    "group_fp8": Format(DType.E4M3, DType.FLOAT32, 128),
    "channel_fp8": Format(DType.E4M3, None, WHOLE),
    "channel_int8": Format(DType.INT8, None, WHOLE),
    "mxfp4": Format(DType.E2M1, DType.E8M0, 32),
    "mxfp8": Format(DType.E4M3, DType.E8M0, 32),
    "nvfp4": Format(DType.E2M1, DType.E4M3, 16),
    "int4": Format(DType.UINT4, None, 128, zero=8),
    "int4_zeros": Format(DType.UINT4, None, 128),
    "int8": Format(DType.UINT8, None, 128, zero=128),
    "int8_zeros": Format(DType.UINT8, None, 128),
}
_GROUPS = {str(x): x for x in BLOCK_SIDES} | {WHOLE_SIDE: WHOLE}

# These are values of hipBLASLt's hipblaslt_scaling_format.
_PLAIN_SCALES = 0, 1, 2
_OF_FLOATS = {3: (DType.E8M0, 32), 4: (DType.E8M0, 16), 5: (DType.E4M3, 32), 6: (DType.E4M3, 16)}
_OF_INT4 = {
    first + i: Format(DType.UINT4, None, group, zero=zero)
    for first, zero in ((1006, 8), (1009, None))
    for i, group in enumerate((32, 64, 128))
}
_REFUSED = {
    **dict.fromkeys((7, 8), "e5m3 scales are not supported"),
    1001: "that tiled layout of the scales is hipBLASLt's own; 3 is the same format, untiled",
}
_OFFSET_BINARY = "unsigned_bias8", "1"


def defaults_for(given: Given) -> Given:
    """The flags that a named format implies.

    It is as checkpoints store it: along k, and for NVFP4 with a second scale.
    """
    named = {x: str(given[f"{x}_format"]).lower() for x in "ab" if f"{x}_format" in given}
    defaults: Given = {f"scale_{x}": 1 for x, text in named.items() if text.startswith("nvfp4")}
    return defaults | ({"trans_a": "T"} if "a" in named else {})


def format_of(flags: Flags, factor: str) -> Format | None:
    name, kind = getattr(flags, f"{factor}_format"), getattr(flags, f"scale_{factor}")
    flag, own = f"--scale{factor.upper()}", getattr(flags, f"{factor}_type")
    type_flag = f"--{factor}_type" if own else "--precision"
    element = type_of(type_flag, own or flags.precision)
    if kind in _REFUSED:
        raise ArgumentError(f"{flag} is {kind}, but {_REFUSED[kind]}")
    one_of(flag, kind, (*_PLAIN_SCALES, *(() if name else (*_OF_FLOATS, *_OF_INT4))))
    if name:
        return _named(f"--{factor}_format", name, element if own else None, type_flag)
    shown = f"{type_flag} is {TYPE_NAMES[element][0]}"
    if kind in _PLAIN_SCALES:
        if element in (DType.E2M1, DType.UINT4, DType.UINT8):
            raise ArgumentError(f"{shown}, which needs block scales: {flag}, or --{factor}_format")
        return None
    if kind in _OF_FLOATS:
        if element not in (*BYTES, DType.E2M1):
            raise ArgumentError(f"{flag} is {kind}, which is for fp8 or f4_r, but {shown}")
        scales, group = _OF_FLOATS[kind]
        return Format(element, scales, _group(flags, factor, kind, group))
    if element != DType.UINT4:
        raise ArgumentError(f"{flag} is {kind}, which is for i4_r, but {shown}")
    if flags.int4_encoding not in _OFFSET_BINARY:
        raise ArgumentError(
            f"--int4_encoding is {flags.int4_encoding}; only {_OFFSET_BINARY[0]} is supported"
        )
    return _OF_INT4[kind]._replace(group=_group(flags, factor, kind, _OF_INT4[kind].group))


def _named(flag: str, text: str, element: DType | None, type_flag: str) -> Format:
    """The format that NAME[:GROUP][:SCALES] gives. An `element` may choose among the fp8 types."""
    name, *changes = text.lower().split(":")
    one_of(flag, name, NAMED)
    found, scale_types = NAMED[name], {y: x for x in SCALES for y in (*TYPE_NAMES[x], x.value)}
    for change in changes:
        if change in _GROUPS:
            group = _GROUPS[change]
            found = found._replace(group=group, lines=group if found.lines > 1 else 1)
        elif change in scale_types:
            found = found._replace(scales=scale_types[change])
        else:
            raise ArgumentError(
                f"{flag} is {text!r}; after the name may come a group's length, which is"
                f" {' or '.join(_GROUPS)}, and the scales' type, which is"
                f" {' or '.join(TYPE_NAMES[x][0] for x in SCALES)}"
            )
    if element not in (None, found.element) and not (element in FP8 and found.element in FP8):
        raise ArgumentError(
            f"{type_flag} is {TYPE_NAMES[element][0]}, but {flag} is {text},"
            f" whose elements are {TYPE_NAMES[found.element][0]}"
        )
    return found._replace(element=element or found.element)


def _group(flags: Flags, factor: str, kind: int, usual: int) -> int:
    """A block's length along k: the `usual` one, unless the flags for its sides give another.

    hipBLASLt's releases in which 3 was the only kind of block took its size from those two flags.
    They used their product, along k, and logged 0 for one that was not set.
    """
    rows, columns = (getattr(flags, f"block_{side}_{factor}") for side in ("rows", "columns"))
    if not (rows or columns):
        return usual
    defaults = (usual, 1) if factor == "a" else (1, usual)
    sides = sorted((rows or defaults[0], columns or defaults[1]))
    groups = BLOCK_SIDES[1:] if kind == min(_OF_FLOATS) else (usual,)
    if sides[0] != 1 or sides[1] not in groups:
        flag = f"--scale{factor.upper()}"
        raise ArgumentError(
            f"{flag}BlockRowSize and {flag}BlockColSize are {rows or defaults[0]} and"
            f" {columns or defaults[1]}; where {flag} is {kind}, one must be 1 and the other"
            f" {' or '.join(map(str, groups))}. For square blocks, give --{factor}_format block_fp8"
        )
    return int(sides[1])
