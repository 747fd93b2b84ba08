"""Turns a line's flags into a checked Sketch."""

from collections.abc import Mapping
from typing import NamedTuple, cast, get_args

from gemmgen.arrays.array import Layout
from gemmgen.calls.overlap import check_own_elements
from gemmgen.calls.types import Arithmetic
from gemmgen.cli import blas_flags, operand_flags
from gemmgen.cli.blas_layout import Stored, stored
from gemmgen.cli.blas_types import compute_of, types_of
from gemmgen.cli.flags import Flags, Given
from gemmgen.cli.sizes import Shape, shape_of
from gemmgen.cli.values import activation_of, one_of
from gemmgen.model.errors import ArgumentError
from gemmgen.model.formula import Index
from gemmgen.model.spec import Gate, numbered, role
from gemmgen.sketches.sketch import Matrices, Number, Sketch
from gemmgen.tracing.activations import GATED

_OUTRIGHT = ("array", "table", "number", "conjugate", "epilogue", "extras")
_IN_BOTH = """m n k batch_count mode compute_type activation gate config workspace name verify iters
cold_iters rotating initialization device print_kernel_info log_function_name lines yaml"""
_KERNEL_ORDER = "a b offsets c bias alpha beta scale_a scale_b scale_d extra d"

Operands = Mapping[str, Matrices | Number]


class Line(NamedTuple):
    """`stored` has the BLAS view of A to E, if the line was in hipblaslt-bench's terms."""

    flags: Flags
    shape: Shape
    sketch: Sketch
    stored: Mapping[str, Stored]


def line_from(given: Given) -> Line:
    flags = Flags(**given)
    shape = shape_of(flags)
    is_outright = any(name in given for name in _OUTRIGHT)
    for name in given.keys() - {*_OUTRIGHT, *_IN_BOTH.split()} if is_outright else ():
        raise ArgumentError(f"with --array or --table, the flag for {name} has no meaning")
    line = _outright(flags, shape) if is_outright else _in_blas_terms(flags, shape)
    line.sketch.problem({})
    for name, layout in line.sketch.layouts({}):
        if role(name) == "d" and isinstance(layout, Layout):
            check_own_elements(name, layout)
    return line


def _in_blas_terms(flags: Flags, shape: Shape) -> Line:
    types, activation = types_of(flags), activation_of(flags.activation, "clamp")
    gate = _gate(flags, activation)
    layouts = {letter: stored(flags, shape, letter, bool(gate)) for letter in "abcde"}
    operands = blas_flags.operands_of(flags, shape, types, layouts)
    operands, formula = blas_flags.with_epilogue(flags, shape, operands, activation)
    arithmetic = Arithmetic(
        None if formula else activation,
        gate,
        formula,
        tuple(sorted(name for name in operands if role(name) == "extra")),
        (layouts["a"].transpose == "C", layouts["b"].transpose == "C"),
        compute_of(flags, types["a"]),
    )
    return Line(flags, shape, _sketch(flags, shape, operands, arithmetic, flags.use_e), layouts)


def _outright(flags: Flags, shape: Shape) -> Line:
    operands, activation = operand_flags.operands_of(flags), activation_of(flags.activation)
    gate, extras = _gate(flags, activation), tuple(flags.extras.split(",")) if flags.extras else ()
    formula, returns_tuple = None, False
    if flags.epilogue:
        products = 2 if gate and not activation else 1
        formula, returns_tuple = operand_flags.formula_of(flags.epilogue, products + len(extras))
    _check_complete(shape, operands, extras, len(formula.results) if formula else 0)
    a = cast(Matrices, operands["a"])
    arithmetic = Arithmetic(
        activation, gate, formula, extras, (False, False), compute_of(flags, a.dtype)
    )
    return Line(flags, shape, _sketch(flags, shape, operands, arithmetic, returns_tuple), {})


def _gate(flags: Flags, activation: str | None) -> Gate | None:
    if flags.gate is None:
        return "halves" if activation in GATED else None
    one_of("--gate", flags.gate, get_args(Gate))
    if activation not in GATED and (activation or not flags.epilogue):
        raise ArgumentError(
            f"--gate needs --activation_type {' or '.join(GATED)}, or an --epilogue"
        )
    return cast(Gate, flags.gate)


def _check_complete(
    shape: Shape, operands: Operands, extras: tuple[str, ...], results: int
) -> None:
    outputs = [numbered("d", i) for i in range(max(results, 1))]
    needed = ["a", "b", *outputs, *["offsets"] * (shape.mode == "ragged")]
    needed += [numbered("extra", i) for i, x in enumerate(extras) if x not in Index.__members__]
    optional = ["c", "bias", "alpha", "scale_a", "scale_b", *(f"scale_{x}" for x in outputs)]
    is_named = all(x in (numbered("extra", i), *Index.__members__) for i, x in enumerate(extras))
    if not is_named or (extras and not results):
        raise ArgumentError("--extras needs an --epilogue, and must be like extra,ROW,extra2")
    for name in (x for x in needed if x not in operands):
        raise ArgumentError(f"the operand {name} is missing")
    for name in operands.keys() - {*needed, *optional, *["beta"] * ("c" in operands)}:
        raise ArgumentError(f"the operand {name} has no part in this call")
    storage = "table" if shape.mode in ("array", "grouped") else "array"
    for name, x in operands.items():
        is_free = role(name) not in ("a", "b", "c", "d") and (
            storage == "table" or (name == "bias" and shape.split)
        )
        if isinstance(x, Matrices) and x.storage != storage and not is_free:
            raise ArgumentError(f"in the {shape.mode} mode, {name} must be given by --{storage}")


def _sketch(
    flags: Flags, shape: Shape, operands: Operands, arithmetic: Arithmetic, returns_tuple: bool
) -> Sketch:
    order = _KERNEL_ORDER.split()
    names = sorted(operands, key=lambda x: (order.index(role(x)), len(x), x))
    return Sketch(
        shape.mode,
        shape.sizes,
        tuple(operands[name] for name in names),
        arithmetic,
        returns_tuple,
        config=flags.config,
        max_workspace=flags.workspace,
    )
