"""Turns a line's flags into a checked Sketch."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast, get_args

import msgspec
from msgspec.structs import replace

from gemmgen.arrays.array import Layout
from gemmgen.calls.options import Settings, gate_of
from gemmgen.calls.overlap import check_own_elements
from gemmgen.cli import operand_flags
from gemmgen.cli.flags import Flags, Given
from gemmgen.cli.hipblaslt.block_formats import defaults_for
from gemmgen.cli.hipblaslt.gradients import factor_sums
from gemmgen.cli.hipblaslt.layout import Stored, stored
from gemmgen.cli.hipblaslt.operands import operands_of, with_epilogue
from gemmgen.cli.hipblaslt.types import compute_of, types_of
from gemmgen.cli.quantized_operands import with_checked_blocks
from gemmgen.cli.sizes import LineShape, shape_of
from gemmgen.cli.values import activation_of, one_of
from gemmgen.model.errors import ArgumentError
from gemmgen.model.quantization import product_type
from gemmgen.model.spec import Gate
from gemmgen.plans.planned import PlannedCall
from gemmgen.sketches.sketch import Matrices, Number, Sketch
from gemmgen.targets.heuristics.choose import Machine

_OUTRIGHT = ("array", "table", "number", "conjugate", "take", "epilogue", "extras", "summed_axes")
_IN_BOTH = """m n k batch_count mode compute_type activation gate config workspace name verify iters
cold_iters rotating initialization device print_kernel_info log_function_name lines yaml max_sms
batch_invariant"""


class Line(NamedTuple):
    """One problem, as its flags state it.

    `stored` has the BLAS view of A to E, if the line was in hipblaslt-bench's terms.

    A bias gradient of a factor is a second call, for its `sums`. `edited_ir` is for the first.
    """

    flags: Flags
    shape: LineShape
    sketch: Sketch
    stored: Mapping[str, Stored]
    sums: Sketch | None = None
    given: Mapping[str, Any] = {}
    edited_ir: str | None = None

    @property
    def calls(self) -> dict[str, Sketch]:
        """The line's calls, by the endings of their names in a bundle."""
        return {"": self.sketch} | ({"_bias": self.sums} if self.sums else {})

    def planned(self, machine: Machine) -> dict[str, PlannedCall]:
        return {
            ending: PlannedCall.of(x, machine, edited_ir=None if ending else self.edited_ir)
            for ending, x in self.calls.items()
        }


def identity_of(sketch: Sketch) -> bytes:
    """A key that is the same for calls which differ only in the values of their scalars."""
    operands = [(x.name, x.scalar.layout) if isinstance(x, Number) else x for x in sketch.operands]
    return msgspec.json.encode([replace(sketch, operands=()), operands])


def terms_of(given: Given) -> str:
    """Whether the flags state operands "outright", in "hipblaslt" terms, or not at all."""
    if any(name in given for name in _OUTRIGHT):
        return "outright"
    return "hipblaslt" if given.keys() - _IN_BOTH.split() else ""


def line_from(given: Given) -> Line:
    flags = Flags(**defaults_for(given) | given)
    shape = shape_of(flags)
    is_outright = terms_of(given) == "outright"
    for name in given.keys() - {*_OUTRIGHT, *_IN_BOTH.split()} if is_outright else ():
        raise ArgumentError(f"with --array or --table, the flag for {name} has no meaning")
    line = _outright(flags, shape) if is_outright else _in_hipblaslt_terms(flags, shape)
    spec = line.sketch.problem({}).spec
    for name, layout in line.sketch.layouts({}):
        if name in spec.written and isinstance(layout, Layout):
            check_own_elements(name, layout)
    return line._replace(given=given)


def _in_hipblaslt_terms(flags: Flags, shape: LineShape) -> Line:
    types, settings = types_of(flags), _settings(flags, "clamp")
    layouts = {letter: stored(flags, shape, letter, bool(settings.gate)) for letter in "abcde"}
    operands = operands_of(flags, shape, types, layouts)
    operands, settings = with_epilogue(flags, shape, operands, settings)
    conjugates = {f"conj_{x}": layouts[x].transpose == "C" for x in "ab"}
    settings = replace(settings, compute=compute_of(flags, types["product"]), **conjugates)
    sketch = Sketch.of(
        shape.mode, shape.sizes, with_checked_blocks(operands, shape.sizes), settings
    )
    return Line(flags, shape, sketch, layouts, factor_sums(flags, shape, sketch, types))


def _outright(flags: Flags, shape: LineShape) -> Line:
    operands = with_checked_blocks(operand_flags.operands_of(flags), shape.sizes)
    settings = operand_flags.with_epilogue(flags, _settings(flags))
    dtypes = {name: x.dtype for name, x in operands.items() if isinstance(x, Matrices)}
    if "a" in dtypes:
        settings = replace(settings, compute=compute_of(flags, product_type(dtypes)))
    return Line(flags, shape, Sketch.of(shape.mode, shape.sizes, operands, settings), {})


def _settings(flags: Flags, *other_activations: str) -> Settings:
    activation = activation_of(flags.activation, *other_activations)
    if flags.gate is not None:
        one_of("--gate", flags.gate, get_args(Gate))
    gate = gate_of(cast(Gate | None, flags.gate), activation, flags.epilogue or None)
    return Settings(
        activation,
        gate,
        config=flags.config,
        max_workspace=flags.workspace,
        max_sms=flags.max_sms,
        summed_axes=flags.summed_axes,
        batch_invariant=flags.batch_invariant,
    )
