"""Writes a Sketch as a command line. `cli/operand_flags.py` reads it back."""

import shlex
from collections.abc import Iterator

from gemmgen.model.formula import Formula
from gemmgen.model.problem import WIDEST_ACCESS
from gemmgen.model.roles import role_of
from gemmgen.model.spec import BATCH_AXES
from gemmgen.sketches.extents import packed
from gemmgen.sketches.sketch import Matrices, Number, Sketch, Span

ACTIVATION_FLAGS = {"gelu_tanh": "gelu", "gelu": "gelu_erf", "silu": "swish"}
"""The activations that the command line names differently."""
WHOLE_SIDE = "all"


def line_of(sketch: Sketch) -> str:
    return " ".join(["gemmgen bench", *map(shlex.quote, _words(sketch))])


def _words(sketch: Sketch) -> Iterator[str]:
    settings = sketch.settings
    yield from ("--mode", sketch.mode)
    for letter in (x for x in "mnk" if x in sketch.sizes):
        given = sketch.sizes[letter]
        for size in given if isinstance(given, tuple) else (given,):
            yield from (f"-{letter}", _size(size))
    # Where groups are listed, the count would repeat each.
    is_listed = any(isinstance(x, tuple) for x in sketch.sizes.values())
    batch = [_size(sketch.sizes[x]) for x in BATCH_AXES if x in sketch.sizes]
    if batch[is_listed:]:
        batch[0] = "1" if is_listed else batch[0]
        yield from ("--batch_count", ",".join(batch))
    for operand in sketch.operands:
        if isinstance(operand, Number):
            yield from ("--number", f"{operand.name}={operand.text.strip('()')}")
            continue
        yield from (f"--{operand.storage}", _matrices(operand))
        if operand.picking and not role_of(operand.name).part_of:
            yield from ("--take", "{}={}:{}".format(operand.name, *operand.picking))
        if operand.conjugate != settings.conjugates(operand.name):
            yield from ("--conjugate", operand.name)
    options = {
        "--activation_type": ACTIVATION_FLAGS.get(settings.activation or "", settings.activation),
        "--gate": settings.gate,
        "--epilogue": settings.epilogue and _formula(settings.epilogue, settings.returns_tuple),
        "--extras": ",".join(settings.extras) or None,
        "--compute_type": "xf32_r" if settings.compute == "tf32" else None,
        "--config": settings.config,
        "--workspace": settings.max_workspace,
        "--max_sms": settings.max_sms or None,
        "--summed_axes": settings.summed_axes or None,
    }
    yield from ["--batch_invariant"] * settings.batch_invariant
    for flag, value in options.items():
        yield from () if value is None else (flag, str(value))


def _size(size: object) -> str:
    if isinstance(size, Span):
        return f"{size.first}:{size.last}" + f":{size.step}" * (size.step > 1)
    return str(size)


def _matrices(operand: Matrices) -> str:
    """An operand as NAME:TYPE[/BLOCK]:SHAPE[:STRIDES[:MAX_SHAPE]][@ALIGNMENT]."""
    block = "x".join(str(x or WHOLE_SIDE) for x in operand.block)
    parts = [operand.name, operand.dtype + f"/{block}" * bool(block), ",".join(operand.shape)]
    if operand.max_shape or operand.strides != packed(operand.shape, operand.block):
        parts.append(",".join(operand.strides))
    if operand.max_shape:
        parts.append(",".join(map(str, operand.max_shape)))
    return ":".join(parts) + f"@{operand.alignment}" * (operand.alignment < WIDEST_ACCESS)


def _formula(formula: Formula, returns_tuple: bool) -> str:
    """Steps such as argument=0/constant=2.0/multiply:0:1, and then return:2 or tuple:2:0.sum.n."""
    steps = [
        f"{x.function}={x.text.strip('()')}"
        if x.text
        else ":".join(map(str, (x.function, *x.inputs)))
        for x in formula.steps
    ]
    results = ["tuple" if returns_tuple else "return"]
    for number, place in enumerate(formula.results):
        results.append(".".join([str(place), *(formula.reduction(number) or ())]))
    return "/".join([*steps, ":".join(results)])
